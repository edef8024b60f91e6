"""Draws steps from the simulator's schedules at the README's load, for `time_steps.py` to time.

Run it as `python -m wakman.scripts.research.sample_steps TRACE OUT.csv`. A step is written as the
tokens that each of its requests has computed and computes, so the table holds nothing of a prompt.
"""

import csv
import json
import math
from argparse import ArgumentParser
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from wakman.arrays import Records
from wakman.cache.events import Events, no_events
from wakman.engines.base import Engine
from wakman.engines.sim_engine import SimEngine
from wakman.engines.spec import ReplicaConfig, RunSpec
from wakman.errors import WakmanError
from wakman.experiments.evaluation import evaluate, make_agent
from wakman.experiments.service import service_of
from wakman.policies.registry import parse_arms
from wakman.scripts.research.fit_steps import SAMPLED_KINDS, SampledStep
from wakman.traffic import read_trace
from wakman.traffic.conversations import with_turns
from wakman.traffic.costs import REFERENCE
from wakman.traffic.load import Load, Slo
from wakman.traffic.timing import Timing
from wakman.traffic.trace import Trace

LOAD, CACHE_TOKENS = Load(users=24, seconds=7200, warm_up_seconds=1200), 1_048_576
STEPS_OF_A_KIND = 40


class WatchedEngine(SimEngine):
    """A simulator that takes one step at a time, and notes those that start after a warm-up."""

    serve = Engine.serve  # type: ignore[assignment]

    def __init__(self, warm_up_seconds: float) -> None:
        super().__init__()
        self.warm_up_seconds = warm_up_seconds
        self.steps: list[SampledStep] = []

    def _advance(self, until: float) -> Events:
        assert self.waiting
        simulator, logs = self._simulator, list[Records]()
        scheduled = self.waiting.progress["scheduled_tokens"]
        computed = simulator.requests.records["computed_tokens"]
        while (start := simulator.next_time) < until:
            before = scheduled.copy()
            logs.append(simulator.advance(math.nextafter(start, math.inf))[0].copy())
            ids = np.flatnonzero(scheduled != before)
            if len(ids) and start >= self.warm_up_seconds:
                tokens = scheduled[ids] - before[ids]
                requests = zip((computed[ids] - tokens).tolist(), tokens.tolist(), strict=True)
                # As in vLLM's batch, the decodes come first.
                ordered = tuple(sorted(requests, key=lambda request: request[1]))
                self.steps.append(SampledStep(ordered, self.now - start))
        return self.events_of(0, np.concatenate(logs)) if logs else no_events()


def schedule_of(
    agent: str, trace: Trace, cache_tokens: int, load: Load
) -> tuple[list[SampledStep], int]:
    """Return the steps of an agent's run under `reference`, and the turns that it serves."""
    engine, timing = WatchedEngine(load.warm_up_seconds), Timing("batched", costs=REFERENCE)
    chosen = make_agent(agent, parse_arms("serving"))
    evaluate(chosen, engine, trace, RunSpec(ReplicaConfig(cache_tokens, timing), load))
    return engine.steps, service_of(engine, load, Slo()).columns["turns"]


def sample(steps: Sequence[SampledStep], count: int) -> Iterator[SampledStep]:
    """Yield up to `count` steps of each kind, each with the share of all time that it stands for.

    The steps are sampled at even intervals of the kind's time, so long ones come more often.
    """
    total = sum(step.seconds for step in steps)
    for kind in SAMPLED_KINDS:
        if own := [step for step in steps if step.kind == kind]:
            ends = np.cumsum([step.seconds for step in own])
            moments = (np.arange(count) + 0.5) * ends[-1] / count
            for place, hits in Counter(ends.searchsorted(moments).tolist()).items():
                yield own[place]._replace(share=hits * ends[-1] / count / total)


def rows_of(agent: str, steps: Sequence[SampledStep], turns: int) -> Iterator[list[object]]:
    for step in sample(steps, STEPS_OF_A_KIND):
        yield [agent, turns, f"{step.share:.6g}", json.dumps(step.requests, separators=(",", ":"))]


def main(arguments: Sequence[str] | None = None) -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path, help="the conversations")
    parser.add_argument("out", type=Path, help="the CSV to write")
    parser.add_argument("--agents", nargs="+", default=["lru", "auto"], help="whose schedules")
    options = parser.parse_args(arguments)
    rows: list[list[object]] = [["agent", "turns", "share", "requests"]]
    try:
        trace = with_turns(read_trace(options.trace, replies="rewritten"))
        for agent in options.agents:
            rows += rows_of(agent, *schedule_of(agent, trace, CACHE_TOKENS, LOAD))
    except WakmanError as error:
        parser.error(str(error))
    options.out.parent.mkdir(parents=True, exist_ok=True)
    with options.out.open("w", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows(rows)
    print(f"Sampled {len(rows) - 1} steps into {options.out}")


if __name__ == "__main__":
    main()
