"""Counts the failed turns on the servers of `harm`, if their clients time out and do not stream."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from wakman.display.rows import Row
from wakman.display.table import Table
from wakman.experiments.evaluation import make_agent
from wakman.policies.registry import parse_arms
from wakman.scripts.research.studies import harm
from wakman.traffic.serving.random_servers import draw_server

JOBS = harm.JOBS
TIMEOUTS = (30, 60, 120, 300, 600)

_REPEATS = 5


def race(seed: int, repeat: int, timeout: int) -> list[int]:
    """Return the turns that failed and those that were sent, under stock and then under `auto`."""
    server, counts = draw_server(seed, repeat), []
    server = server._replace(load=replace(server.load, timeout=timeout, stream=False))
    for name in ("lru", "auto"):
        engine = harm.run_on(server, make_agent(name, parse_arms("serving")))
        assert engine.waiting
        progress, end = engine.waiting.progress, min(engine.clients.end, engine.now)
        failed = progress["has_failed"] & (progress["finished"] <= end)
        counts += [int(failed.sum()), int(np.count_nonzero(progress["sent"] <= end))]
    return counts


def excess(row: Row) -> float:
    """Return our failed share of the turns less stock's."""
    return float(row["failed"] / row["sent"] - row["stock_failed"] / row["stock_sent"])


def run(seed: int) -> Row:
    """Compare on one server. If more turns fail than under stock, add more of its traffic."""
    timeout = int(np.random.default_rng([seed, 4]).choice(TIMEOUTS))
    races = [race(seed, 0, timeout)]

    def summed() -> Row:
        names = ("stock_failed", "stock_sent", "failed", "sent")
        return dict(zip(names, np.sum(races, axis=0).tolist(), strict=True))

    if excess(summed()) > 0:
        races += [race(seed, repeat, timeout) for repeat in range(1, _REPEATS)]
    return {"seed": seed, "timeout": timeout, "runs": len(races), **summed()}


def tables(rows: Sequence[Row]) -> Iterator[str]:
    table = []
    for timeout in TIMEOUTS:
        own = [row for row in rows if row["timeout"] == timeout]
        shares = [
            np.mean([100 * r[f"{who}failed"] / r[f"{who}sent"] for r in own])
            for who in ("stock_", "")
        ]
        table.append([timeout, len(own), *shares, sum(excess(row) > 0 for row in own)])
    headers = [
        "timeout, s",
        "servers",
        "stock's failed turns, %",
        "auto's",
        "servers where more fail",
    ]
    yield Table(headers, table).markdown()
    worse, rerun = [row for row in rows if excess(row) > 0], sum(row["runs"] > 1 for row in rows)
    yield (
        f"Clients do not stream, and retry twice. On {rerun} of these {len(rows)} servers, a "
        "larger share failed than under stock in the first run, and their counts are sums over "
        f"five runs. On {len(worse)}, the share is still larger{':' if worse else '.'}"
    )
    if worse:
        keys = ("seed", "timeout", "stock_failed", "stock_sent", "failed", "sent")
        yield Table(list(keys), [[row[key] for key in keys] for row in worse]).markdown()
