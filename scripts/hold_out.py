"""Keeps the last part of a trace from training, and judges the selector on it."""

from dataclasses import dataclass

import numpy as np
from tabulate import tabulate

from wakman.agents.evaluation import Agent, evaluate
from wakman.conf.schema import Train
from wakman.envs.sim_engine import SimEngine
from wakman.errors import WakmanError
from wakman.policies.registry import Arm
from wakman.report.plain_text import printable
from wakman.report.results import Result, results_csv
from wakman.scripts.invocation import Invocation
from wakman.scripts.run_folder import RunFolder
from wakman.scripts.traffic import chosen_traffic, tell
from wakman.selection.auto import Auto
from wakman.selection.base import Selector
from wakman.traffic import Trace, Workload
from wakman.traffic.replicas import Replica, in_sequence

HELD_OUT = "held_out.csv"
_TRAINED = "trained"
_CLEAR_LEAD = 0.002


@dataclass(frozen=True)
class HeldOut:
    settings: Train
    replicas: list[Replica]
    firsts: list[int]
    """For each replica, the first request that training did not see."""

    def judge(self, selector: Selector, folder: RunFolder) -> None:
        """The earlier part is served too, to fill the pool, and is not counted."""
        rivals: dict[str, Agent] = {"lru": Arm("lru"), **{arm.name: arm for arm in selector.arms}}
        rivals["auto"] = Auto(selector.arms)
        results = {
            name: [self._run(name, agent, index) for index in range(len(self.replicas))]
            for name, agent in {_TRAINED: selector, **rivals}.items()
        }
        folder.write(HELD_OUT, results_csv(row for rows in results.values() for row in rows))
        rates = {
            name: sum(row.hit_tokens for row in rows) / sum(row.prompt_tokens for row in rows)
            for name, rows in results.items()
        }
        requests = sum(row.requests for row in results[_TRAINED])
        print(f"In the simulator, on the {requests:,} later requests that training did not see:")
        table = [(name, 100 * rate, 100 * (rate - rates["lru"])) for name, rate in rates.items()]
        print(tabulate(table, ["agent", "hit rate", "gain on LRU"], floatfmt=("", ".2f", "+.2f")))
        best = max(rivals, key=rates.__getitem__)
        lead = rates[_TRAINED] - rates[best]
        if lead > _CLEAR_LEAD:
            print(f"The selector leads the next best, {best}, by {100 * lead:.2f} points.")
        else:
            print(f"The selector is no better than {best}, which needs no training.")

    def _run(self, name: str, agent: Agent, index: int) -> Result:
        settings, replica, first = self.settings, self.replicas[index], self.firsts[index]
        engine, trace, tokens = SimEngine(), replica.trace, settings.cache.tokens
        switches = evaluate(agent, engine, trace, tokens, settings.timing, settings.cache.layout())
        return Result(
            workload=printable(replica.name),
            agent=name,
            seed=settings.seed,
            cache_tokens=tokens,
            prompt_tokens=int(trace.prompt_tokens[first:].sum()),
            hit_tokens=int(engine.hit_tokens[first:].sum()),
            switches=switches,
            requests=len(trace) - first,
            rejected=engine.rejected,
        )


def split_traffic(invocation: Invocation) -> tuple[Trace | Workload, HeldOut | None]:
    """What to train on, and what to judge on. A workload draws new traffic for each episode."""
    settings: Train = invocation.settings
    traffic = chosen_traffic(invocation)
    if isinstance(traffic, Workload):
        if invocation.gave("hold_out"):
            raise WakmanError("hold_out applies to a trace; judge on a workload with `compare`")
        return traffic, None
    if not settings.hold_out:
        return in_sequence(traffic.replicas), None

    # One moment parts all replicas, so that no training request is later than one that is judged.
    origin = min(replica.started for replica in traffic.replicas)
    times = [replica.trace.arrival + (replica.started - origin) for replica in traffic.replicas]
    order = np.argsort(np.concatenate(times), kind="stable")
    seen = round((1 - settings.hold_out) * len(order))
    if not 0 < seen < len(order):
        raise WakmanError(f"{settings.trace} is too short to hold a part out; set hold_out=0")
    owners = np.repeat(np.arange(len(times)), list(map(len, times)))
    firsts = np.bincount(owners[order[:seen]], minlength=len(times)).tolist()
    tell(f"Training on the first {seen:,} requests, and judging on the last {len(order) - seen:,}")
    earlier, judged, judged_from = [], [], []
    for replica, first in zip(traffic.replicas, firsts, strict=True):
        trace = replica.trace
        if first:
            earlier.append(replica._replace(trace=trace.select(np.arange(len(trace)) < first)))
        if first < len(trace):
            judged.append(replica)
            judged_from.append(first)
    return in_sequence(earlier), HeldOut(settings, judged, judged_from)
