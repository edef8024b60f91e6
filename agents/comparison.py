"""Runs several agents on the same traffic."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from joblib import Parallel, delayed

from wakman.agents.evaluation import Agent, arms_of, evaluate
from wakman.agents.service import patience_of, service_of
from wakman.cache.layout import FULL, Layout
from wakman.cache.tier import CpuTier
from wakman.envs.engine import Engine
from wakman.envs.engines import EngineSettings, make_engine
from wakman.extensions import load_extensions, registrations
from wakman.names import MAX_HOLD
from wakman.policies.registry import Arm
from wakman.report.timeline import timeline_rows
from wakman.runs.tables import Result, Row
from wakman.selection.features import ADDED_FEATURES
from wakman.selection.learned import LearnedSelector
from wakman.selection.monitor import Monitor
from wakman.traffic.costs import load_costs
from wakman.traffic.fleet import Fleet
from wakman.traffic.generating.workload import KINDS, Workload
from wakman.traffic.load import Load, Slo
from wakman.traffic.prefill import modelled_prefill
from wakman.traffic.scenario import Scenario
from wakman.traffic.timing import Timing

_OBSERVATIONS = 600  # A learned selector keeps about this many, over all of its runs.


class Job(NamedTuple):
    scenario: Scenario
    seed: int
    agent: str
    cache_tokens: int


class JobResult(NamedTuple):
    """This is what one job measured. All of it survives a round trip through JSON."""

    result: Row
    kinds: list[Row]
    timeline: list[Row]
    """Only the first seed has a timeline."""
    observations: list[list[float]]


@dataclass(frozen=True)
class Comparison:
    scenarios: Sequence[Scenario]
    seeds: Sequence[int]
    agents: Mapping[str, Agent]
    cache_tokens: int
    timing: Timing
    engine: EngineSettings
    extensions: Sequence[str] = ()
    layout: Layout = FULL
    warm_up: float = 0.0
    """This first share of each trace's requests is served, and not counted."""
    guard_seconds: float | None = None
    load: Load = field(default_factory=Load)
    slo: Slo = field(default_factory=Slo)
    max_hold: float = MAX_HOLD
    tier: CpuTier | None = None
    fleet: Fleet = field(default_factory=Fleet)
    parts: Sequence[Sequence[Scenario]] = ()
    """Where these are given, each seed has its own, which stand in for the `scenarios`."""

    def jobs(self) -> list[Job]:
        parts = self.parts or [self.scenarios] * len(self.seeds)
        return [
            Job(scenario, seed, agent, scenario.cache_tokens or self.cache_tokens)
            for forms in zip(*parts, strict=True)
            for seed, scenario in zip(self.seeds, forms, strict=True)
            for agent in self.agents
        ]

    def run(self, jobs: Sequence[Job], workers: int = 1) -> Iterator[JobResult]:
        """Yield the outcomes in order. Only the simulator uses more than one worker."""
        files = self._needed_files()
        if self.engine.name == "sim" and min(workers, len(jobs)) > 1 and None not in files:
            parallel = Parallel(
                min(workers, len(jobs)),
                return_as="generator",
                max_nbytes=None,  # Or large traces would arrive read-only and be compiled for anew.
                initializer=load_extensions,
                initargs=((*self.extensions, *files),),
            )
            light = replace(self, parts=())  # A job has its own part, and needs no other.
            yield from parallel(delayed(light._run)(job, make_engine()) for job in jobs)
        else:
            with closing(make_engine(self.engine)) as engine:
                yield from (self._run(job, engine) for job in jobs)

    def _needed_files(self) -> list[Path | None]:
        """Return the files that workers must load, with None for a name registered in no file."""
        arms = [arm for agent in self.agents.values() for arm in arms_of(agent)]
        arms += [self.tier.policy] if self.tier and isinstance(self.tier.policy, Arm) else []
        used = {arm.policy for arm in arms} | {
            arm.admission.policy for arm in arms if arm.admission
        }
        used |= {each.traffic.name for each in self.scenarios if isinstance(each.traffic, Workload)}
        used |= {name for name, _ in ADDED_FEATURES}
        return [each.file for each in registrations if each.name in used]

    def _run(self, job: Job, engine: Engine) -> JobResult:
        scenario, agent = job.scenario, self.agents[job.agent]
        _, trace, kinds, timing, load = scenario.draw(job.seed, self.timing, self.load)
        policies, observations = [(0.0, job.agent)], []

        def on_choice(now: float, arm: Arm, monitor: Monitor) -> None:
            policies.append((now, arm.name))
            if isinstance(agent, LearnedSelector):
                observations.append(agent.observation(monitor))

        setting = (job.cache_tokens, timing, self.layout, on_choice, self.guard_seconds)
        users = (load, job.seed, self.max_hold, self.slo)
        switches = evaluate(agent, engine, trace, *setting, *users, self.tier, self.fleet)
        trace, kinds = engine.trace, None if kinds is None else kinds[engine.sources]
        if engine.waiting:
            load = replace(load, scale=self.load.scale)
            counted, times = service_of(engine, load, self.slo, self.warm_up)
        else:
            first = max(int(self.warm_up * len(trace)), scenario.first_counted)
            counted, times = np.arange(len(trace)) >= first, _waits(engine)
        names = {"workload": scenario.name, "agent": job.agent, "seed": job.seed}

        def sums(requests: np.ndarray) -> Row:
            prompts, hits = trace.prompt_tokens[requests], engine.hit_tokens[requests]
            return names | {"prompt_tokens": int(prompts.sum()), "hit_tokens": int(hits.sum())}

        counts: Row = {"switches": switches, "requests": len(trace), "rejected": engine.rejected}
        result = Result(**sums(counted), **counts, cache_tokens=job.cache_tokens)
        loaded = engine.cpu_hit_tokens[counted]
        cached = engine.hit_tokens[counted] + loaded
        prefill = modelled_prefill(load_costs(timing.costs), trace.prompt_tokens[counted], cached)
        # The newer columns come last, so that the released ones keep their places.
        row = result.row() | times | prefill._asdict()
        if engine.waiting:
            row |= patience_of(engine, counted) | {"max_hold": self.max_hold}
        if self.tier:
            row |= {"cpu_hit_tokens": int(loaded.sum()), "cpu_tokens": self.tier.tokens}
        if self.fleet.replicas > 1:
            row["replicas"] = self.fleet.replicas
        by_kind = [
            names | {"kind": KINDS[kind]} | sums(counted & (kinds == kind))
            for kind in ([] if kinds is None else np.unique(kinds[counted]))
        ]
        timeline = []
        if job.seed == self.seeds[0]:
            requests = (engine.arrival, trace.prompt_tokens, kinds, engine.hit_tokens)
            timeline = [names | part for part in timeline_rows(*requests, policies)]
        kept = max(_OBSERVATIONS // (len(self.scenarios) * len(self.seeds)), 1)
        sample = np.random.default_rng(job.seed).permutation(np.array(observations, float))[:kept]
        return JobResult(row, by_kind, timeline, sample.round(4).tolist())


def _waits(engine: Engine) -> Row:
    seconds = engine.first_token_seconds
    if seconds is None or not len(seconds):
        return {}
    median, tail = np.percentile(seconds, [50, 99]).tolist()
    return {"ttft_mean": float(seconds.mean()), "ttft_p50": median, "ttft_p99": tail}
