"""Runs several agents on the same traffic."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from joblib import Parallel, delayed

from wakman.agents.evaluation import Agent, evaluate
from wakman.cache.layout import FULL, Layout
from wakman.cache.timing import Timing
from wakman.envs.engine import Engine
from wakman.envs.engines import EngineSettings, make_engine
from wakman.extensions import load_extensions
from wakman.report.results import Result
from wakman.traffic import Trace, Workload, generate


class Scenario(NamedTuple):
    """Traffic that gets its own row: a trace, or a workload on one mix or none."""

    name: str
    traffic: Trace | Workload
    mix: str | None = None


class _Job(NamedTuple):
    scenario: Scenario
    seed: int
    name: str
    agent: Agent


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
    """The share of each trace's requests that are served first, and not counted."""

    def __len__(self) -> int:
        return len(self.scenarios) * len(self.seeds) * len(self.agents)

    def run(self, workers: int = 1) -> Iterator[Result]:
        """Yield the results in order. Only the simulator uses more than one worker."""
        jobs = [
            _Job(scenario, seed, name, agent)
            for scenario in self.scenarios
            for seed in self.seeds
            for name, agent in self.agents.items()
        ]
        if self.engine.name == "sim" and workers > 1 and len(jobs) > 1:
            # Without max_nbytes, large traces would arrive read-only and be compiled for anew.
            parallel = Parallel(min(workers, len(jobs)), return_as="generator", max_nbytes=None)
            yield from parallel(delayed(self._run_in_worker)(job) for job in jobs)
        else:
            with closing(make_engine(self.engine)) as engine:
                yield from (self._run(job, engine) for job in jobs)

    def _run_in_worker(self, job: _Job) -> Result:
        load_extensions(self.extensions)
        return self._run(job, make_engine(self.engine))

    def _run(self, job: _Job, engine: Engine) -> Result:
        trace = job.scenario.traffic
        if isinstance(trace, Workload):
            trace = generate(trace, job.seed, job.scenario.mix, self.timing)
        switches = evaluate(job.agent, engine, trace, self.cache_tokens, self.timing, self.layout)
        first = int(self.warm_up * len(trace))
        result = Result(
            workload=job.scenario.name,
            agent=job.name,
            seed=job.seed,
            cache_tokens=self.cache_tokens,
            prompt_tokens=int(trace.prompt_tokens[first:].sum()),
            hit_tokens=int(engine.hit_tokens[first:].sum()),
            switches=switches,
            requests=len(trace),
            rejected=engine.rejected,
        )
        seconds = engine.first_token_seconds
        if seconds is None or not len(seconds):
            return result
        median, tail = np.percentile(seconds, [50, 99]).tolist()
        return result._replace(ttft_mean=float(seconds.mean()), ttft_p50=median, ttft_p99=tail)
