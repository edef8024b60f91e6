"""What the users of a run in batched timing got: turns, tokens and latencies."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from wakman.arrays import Bools, Floats
from wakman.display.rows import Row
from wakman.engines.base import Engine
from wakman.errors import WakmanError
from wakman.traffic.load import Load, Slo


class Service(NamedTuple):
    counted: Bools
    """The requests that finished, or were rejected, after the warm-up and before the end."""
    columns: Row
    """docs/formats.md describes these."""


def service_of(engine: Engine, load: Load, slo: Slo, warm_up: float = 0.0) -> Service:
    """Measure a finished run, after a warm-up that also covers the first `warm_up` of requests.

    A request that the end cuts short, or whose client gave up, counts only toward the waits, with
    its wait so far.
    """
    assert engine.waiting
    progress, trace = engine.waiting.progress, engine.trace
    sent, first_token, finished = (progress[name] for name in ("sent", "first_token", "finished"))
    end = engine.clients.end if engine.clients.end < math.inf else float(finished.max(initial=0))
    first = int(warm_up * np.isfinite(sent).sum())
    start = max(load.warm_up_seconds, float(np.sort(sent)[first]) if first else 0.0)
    is_late = finished >= start
    counted = is_late & (finished <= end)
    turns = counted & engine.waiting.served()
    waiting = is_late & (sent <= end) & engine.waiting.fits
    if not (counted & engine.waiting.fits).any():
        raise WakmanError(
            f"no turn finished between {start:g} and {end:g} s; "
            + (
                "raise load.seconds, or lower load.warm_up_seconds"
                if engine.waiting.fits.any()
                else "no request fits the pool and the model, so raise cache.tokens"
            )
        )

    def seconds_until(moments: Floats, requests: Bools) -> Floats:
        return np.minimum(np.minimum(moments, finished)[requests], end) - sent[requests]

    ttfts, outputs = seconds_until(first_token, waiting), trace.output_tokens
    queued = float(seconds_until(progress["admitted"], waiting).mean())
    decoded = turns & (outputs > 1)
    tpots = (finished[decoded] - first_token[decoded]) / (outputs[decoded] - 1)
    by_user = np.bincount(progress["user"][turns], minlength=load.users or 0)
    percentiles = np.percentile(ttfts, [50, 90, 99, 100]).tolist()
    columns = {
        "requests": int(np.count_nonzero(counted)),
        "rejected": int(np.count_nonzero(counted & ~engine.waiting.fits)),
        "ttft_mean": float(ttfts.mean()),
        **dict(zip(("ttft_p50", "ttft_p90", "ttft_p99", "ttft_max"), percentiles, strict=True)),
        "tpot_mean": float(tpots.mean()) if len(tpots) else None,
        "turns": int(np.count_nonzero(turns)),
        "good_turns": int(np.count_nonzero(seconds_until(first_token, turns) <= slo.ttft)),
        "fewest_turns": int(by_user.min()) if load.users else None,
        "prefill_tokens": int(
            progress["scheduled_tokens"][counted].sum() - (outputs - 1)[turns].sum()
        ),
        "output_tokens": int(outputs[turns].sum()),
        "cpu_hit_tokens": int(engine.cpu_hit_tokens[counted].sum()),
        "seconds": end - start,
        "queue_mean": queued,
        "overloaded": int(queued > slo.ttft),
        "slo_ttft": slo.ttft,
        "load_users": load.users,
        "load_scale": load.scale,
        "longest_tokens": longest_sent(engine),
    }
    return Service(counted, columns)


def patience_of(engine: Engine, counted: Bools) -> Row:
    """Return how often clients gave up on the counted requests."""
    assert engine.waiting
    load = engine.waiting
    return {
        "timeouts": int(load.progress["timeouts"][counted].sum()),
        "failed_turns": int(np.count_nonzero(counted & load.fits & ~load.served())),
    }


def tenants_served(engine: Engine, counted: Bools, slo: Slo) -> Iterator[tuple[str, Bools, Row]]:
    """Yield each tenant's name, counted requests and service, if a run has several tenants."""
    load, names = engine.waiting, engine.clients.tenant_names
    if not load or len(names) < 2:
        return
    progress, served = load.progress, load.served()
    for tenant in np.unique(progress["tenant"][progress["sent"] < math.inf]).tolist():
        own = counted & (progress["tenant"] == tenant)
        ttfts = progress["first_token"][own & served] - progress["sent"][own & served]
        service = {"turns": len(ttfts), "good_turns": int(np.count_nonzero(ttfts <= slo.ttft))}
        longest = float(ttfts.max()) if len(ttfts) else None
        yield names[tenant], own, service | {"ttft_max": longest} | patience_of(engine, own)


def longest_sent(engine: Engine) -> int:
    """Return the tokens of the longest request that users have sent, with its reply."""
    if not engine.waiting:
        return 0
    sent = engine.waiting.fits & (engine.waiting.progress["sent"] < math.inf)
    return int((engine.trace.prompt_tokens + engine.trace.output_tokens)[sent].max(initial=0))
