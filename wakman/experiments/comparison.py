"""Runs several agents on the same traffic, as one job for each scenario, seed and agent."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import chain, groupby
from pathlib import Path
from typing import NamedTuple

import joblib
import numpy as np
from filelock import FileLock
from joblib import Parallel, delayed

from wakman.admission_config import AUTO
from wakman.display.rows import Row
from wakman.display.timeline import timeline_rows
from wakman.engines.base import Engine
from wakman.engines.first_run import compile_for
from wakman.engines.settings import EngineSettings, make_engine
from wakman.engines.spec import RunSpec
from wakman.engines.speed import speed_of
from wakman.experiments.evaluation import Agent, arms_of, evaluate
from wakman.experiments.runs.tables import Result
from wakman.experiments.service import patience_of, service_of, tenants_served
from wakman.extensions import load_extensions, registrations
from wakman.files import write_atomically
from wakman.jit.ahead import wait_for_all
from wakman.policies.registry import Arm
from wakman.selection.features import ADDED_FEATURES
from wakman.selection.learned import LearnedSelector
from wakman.selection.monitor import Monitor
from wakman.traffic.costs import load_costs
from wakman.traffic.generating.workload import KINDS, Workload
from wakman.traffic.prefill import modelled_prefill
from wakman.traffic.scenario import Drawn, Scenario

SHARED_RUNS, SHARED_RUNS_VARIABLE = ".shared", "_WAKMAN_SHARED_RUNS"
"""While a sweep runs, it has this folder for the fixed arms' results, and names it to its jobs."""

_OBSERVATIONS = 600  # A learned selector keeps about this many, over all of its runs.
_GROUPS_A_WORKER = 4  # With fewer, one worker would idle for long at the end.


class Job(NamedTuple):
    scenario: Scenario
    seed: int
    agent: str
    cache_tokens: int


class JobResult(NamedTuple):
    """The measurements of one job, all of which survive a round trip through JSON."""

    result: Row
    kinds: list[Row]
    timeline: list[Row]
    """Only the first seed has a timeline."""
    observations: list[list[float]]
    tenants: Sequence[Row] = ()


@dataclass(frozen=True)
class Comparison:
    scenarios: Sequence[Scenario]
    seeds: Sequence[int]
    agents: Mapping[str, Agent]
    spec: RunSpec
    engine: EngineSettings = field(default_factory=EngineSettings)
    extensions: Sequence[str] = ()
    warm_up: float = 0.0
    """The leading share of each trace's requests that is served but not counted."""
    parts: Sequence[Sequence[Scenario]] = ()
    """Each seed's own scenarios. If given, they replace `scenarios`."""
    shared: Path | None = None
    """A folder in which other comparisons may have left the results of fixed arms."""

    def jobs(self) -> list[Job]:
        parts = self.parts or [self.scenarios] * len(self.seeds)
        return [
            Job(scenario, seed, agent, scenario.cache_tokens or self.spec.replica.cache_tokens)
            for forms in zip(*parts, strict=True)
            for seed, scenario in zip(self.seeds, forms, strict=True)
            for agent in self.agents
        ]

    def run(self, jobs: Sequence[Job], workers: int = 1) -> Iterator[JobResult]:
        """Yield the outcomes in order. Only the simulator uses more than one worker."""
        files = self._needed_files()
        # The jobs of a group share one draw of their traffic.
        groups = [list(group) for _, group in groupby(jobs, lambda x: (id(x.scenario), x.seed))]
        if self.engine.name == "sim" and min(workers, len(jobs)) > 1 and None not in files:
            replica = self.spec.replica
            compile_for(self._arms(), replica.timing.name, has_tier=bool(replica.tier))
            wait_for_all()
            parallel = Parallel(
                min(workers, len(jobs)),
                return_as="generator",
                max_nbytes=None,  # Shared traces would be read-only, and numba would recompile.
                initializer=load_extensions,
                initargs=((*self.extensions, *files),),
            )
            light = replace(self, parts=())  # A job has its own part, and needs no other.
            if len(groups) < _GROUPS_A_WORKER * workers:
                groups = [[job] for job in jobs]
            tasks = [delayed(light._run_together)(group) for group in groups]
            yield from chain.from_iterable(parallel(tasks))
        else:
            with closing(make_engine(self.engine)) as engine:
                digests: dict[int, str] = {}
                for group in groups:
                    draw = cache(partial(self._draw, group[0]))
                    yield from (self._run_once(job, engine, draw, digests) for job in group)

    def _arms(self) -> list[Arm]:
        return [arm for agent in self.agents.values() for arm in arms_of(agent)]

    def _draw(self, job: Job) -> Drawn:
        return job.scenario.draw(job.seed, self.spec.replica.timing, self.spec.load)

    def _run_together(self, jobs: Sequence[Job]) -> list[JobResult]:
        drawn = self._draw(jobs[0])
        return [self._run(job, make_engine(), drawn) for job in jobs]

    def _run_once(
        self, job: Job, engine: Engine, draw: Callable[[], Drawn], digests: dict[int, str]
    ) -> JobResult:
        """Run a job, unless it is a fixed arm's and another comparison has shared its result."""
        if not (self.shared and isinstance(arm := self.agents[job.agent], Arm)):
            return self._run(job, engine, draw())
        if id(job.scenario) not in digests:  # A trace is slow to digest.
            digests[id(job.scenario)] = joblib.hash(job.scenario)
        facts = (
            self.spec.with_replica(guard_seconds=None),
            self.engine,
            self.extensions,
            self.warm_up,
        )
        key = digests[id(job.scenario)], job[1:], arm.name, facts, job.seed == self.seeds[0]
        path = self.shared / joblib.hash(repr(key))
        with FileLock(path.with_suffix(".lock")):
            if not path.exists():
                write_atomically(path, json.dumps(self._run(job, engine, draw())))
            return JobResult(*json.loads(path.read_bytes()))

    def _needed_files(self) -> list[Path | None]:
        """Return the files that workers must load, with None for a name registered in no file."""
        arms, tier = self._arms(), self.spec.replica.tier
        arms += [tier.policy] if tier and isinstance(tier.policy, Arm) else []
        used = {arm.policy for arm in arms} | {
            arm.admission.policy for arm in arms if arm.admission
        }
        used |= {each.traffic.name for each in self.scenarios if isinstance(each.traffic, Workload)}
        used |= {name for name, _ in ADDED_FEATURES}
        return [each.file for each in registrations if each.name in used]

    def _run(self, job: Job, engine: Engine, drawn: Drawn) -> JobResult:
        scenario, agent = job.scenario, self.agents[job.agent]
        sized = scenario._replace(cache_tokens=job.cache_tokens)
        spec = self.spec.for_scenario(sized, drawn, job.seed)
        (_, trace, kinds, timing, load), replica = drawn, spec.replica
        policies, observations = [(0.0, job.agent)], []

        def on_choice(now: float, arm: Arm, monitor: Monitor) -> None:
            policies.append((now, arm.name))
            if isinstance(agent, LearnedSelector) and agent.features:
                observations.append(agent.observation(monitor))

        switches = evaluate(agent, engine, trace, spec, on_choice)
        trace, kinds = engine.trace, None if kinds is None else kinds[engine.clients.sources]
        if engine.waiting:
            load = replace(load, scale=self.spec.load.scale)
            counted, times = service_of(engine, load, spec.slo, self.warm_up)
        else:
            first = max(int(self.warm_up * len(trace)), scenario.first_counted)
            counted, times = np.arange(len(trace)) >= first, _waits(engine)
        names = {"workload": scenario.name, "agent": job.agent, "seed": job.seed}

        def sums(requests: np.ndarray) -> Row:
            prompts, hits = trace.prompt_tokens[requests], engine.hit_tokens[requests]
            return names | {"prompt_tokens": int(prompts.sum()), "hit_tokens": int(hits.sum())}

        counts: Row = {
            "switches": switches,
            "requests": len(trace),
            "rejected": engine.clients.rejected,
        }
        result = Result(**sums(counted), **counts, cache_tokens=job.cache_tokens)
        loaded = engine.cpu_hit_tokens[counted]
        cached = engine.hit_tokens[counted] + loaded
        prefill = modelled_prefill(load_costs(timing.costs), trace.prompt_tokens[counted], cached)
        # The newer columns come last, so that the released ones keep their places.
        row = result.row() | times | prefill._asdict()
        if engine.waiting:
            max_hold = None if replica.admission.max_hold == AUTO else replica.admission.max_hold
            row |= patience_of(engine, counted) | {"max_hold": max_hold}
        if replica.tier:
            row |= {"cpu_hit_tokens": int(loaded.sum()), "cpu_tokens": replica.tier.tokens}
        if spec.fleet.replicas > 1:
            row["replicas"] = spec.fleet.replicas
        if engine.waiting and load.stream is False:
            row["refusals"] = int(engine.waiting.progress["refusals"][counted].sum())
        if engine.waiting and not self.engine.keeps_own_time:
            row["speed"] = speed_of(engine)
        by_kind = [
            names | {"kind": KINDS[kind]} | sums(counted & (kinds == kind))
            for kind in ([] if kinds is None else np.unique(kinds[counted]))
        ]
        by_tenant = [
            names | {"tenant": name} | sums(own) | service
            for name, own, service in tenants_served(engine, counted, spec.slo)
        ]
        timeline = []
        if job.seed == self.seeds[0]:
            arrival, prompts = engine.clients.arrival, trace.prompt_tokens
            bins = timeline_rows(arrival, prompts, kinds, engine.hit_tokens, policies)
            timeline = [names | part for part in bins]
        kept = max(_OBSERVATIONS // (len(self.scenarios) * len(self.seeds)), 1)
        sample = np.random.default_rng(job.seed).permutation(np.array(observations, float))[:kept]
        return JobResult(row, by_kind, timeline, sample.round(4).tolist(), by_tenant)


def _waits(engine: Engine) -> Row:
    seconds = engine.first_token_seconds
    if seconds is None or not len(seconds):
        return {}
    median, tail = np.percentile(seconds, [50, 99]).tolist()
    return {"ttft_mean": float(seconds.mean()), "ttft_p50": median, "ttft_p99": tail}
