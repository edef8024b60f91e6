"""Infers a log's block size, time unit and chaining. Each comes with the reason for it."""

from typing import NamedTuple

import numpy as np

from wakman.arrays import Bools, Floats, Int64s
from wakman.cache.ragged import gather
from wakman.errors import WakmanError
from wakman.traffic.reading import limits
from wakman.traffic.reading.chains import Prompts, chain_prompts, continuations
from wakman.traffic.reading.fields import epoch_unit
from wakman.traffic.reading.formats import LOG_FORMATS
from wakman.traffic.reading.logs import Blocks, Log
from wakman.traffic.trace import Trace

_BLOCK_SIZES = [2**power for power in range(17)]
_BAILIAN_BLOCK_SIZE = 16
_SPREADSHEET_DAYS = (44_000, 55_000)  # These are the years 2020 to 2050.
_SAMPLE_BLOCKS = 500_000

# A turn cannot follow before the reply has been generated, which bounds the unit.
_MAX_DECODE_SPEED, _MIN_DECODE_SPEED = 1000, 0.25  # Tokens a second, counting the pause.
_FASTEST_PREFILL = 5e6
_IDLE_SECONDS = 60
_MIN_REPLY_TOKENS, _MIN_EVIDENCE = 16, 20


class TimeUnit(NamedTuple):
    name: str
    source: str
    is_open: bool = False
    """Whether another unit would fit the log too."""


def choose_blocks(log: Log, given: int | None) -> tuple[Blocks, str]:
    """Return what most rows' ids stand for. They vote, so that a broken one does not hide it."""
    size, source = (given, "as given") if given else (log.agreed.get("block_size"), "as stated")
    # Some tools write Vidur's columns with ids for the prompt alone.
    covers = [True, False] if LOG_FORMATS[log.agreed["format"]].covers_replies else [False]
    choices = (
        Blocks(each, cover) for cover in covers for each in ([size] if size else _BLOCK_SIZES)
    )
    votes = {blocks: np.count_nonzero(fitting(log, blocks)) for blocks in choices}
    best = max(votes, key=votes.__getitem__)
    if votes[alone := best._replace(cover_replies=False)] == votes[best] > 0:
        best = alone
    if size:
        return best, source
    sizes = [each for each in _BLOCK_SIZES if votes[best._replace(size=each)] == votes[best]]
    if log.agreed["format"] == "bailian" and _BAILIAN_BLOCK_SIZE in sizes:
        sizes = [_BAILIAN_BLOCK_SIZE]
    if not best.cover_replies:  # Mooncake's own rule decides a tie: a partial block has an id.
        tokens = log.prompts().prompt_tokens
        sizes = [size for size in sizes if np.all(log.id_counts * size >= tokens)] or sizes
    if len(sizes) > 1 and votes[best] == len(log):
        raise WakmanError(
            f"{log.place(0)}: blocks of {sizes[0]} and of {sizes[1]} tokens fit alike; "
            "set block_size"
        )
    return best._replace(size=sizes[0]), "from the lengths"


def fitting(log: Log, blocks: Blocks) -> Bools:
    prompts = log.prompts()
    return blocks.fit(log.id_counts, prompts.prompt_tokens, prompts.output_tokens)


def first_part(prompts: Prompts, order: Int64s, block_size: int) -> Int64s:
    """Return enough of the earliest rows to infer from."""
    blocks = np.cumsum(prompts.prompt_tokens[order] // block_size + 1)
    return order[: np.searchsorted(blocks, _SAMPLE_BLOCKS) + 1]


def infer_time_unit(log: Log, prompts: Prompts, rows: Int64s, block_size: int) -> TimeUnit:
    if "time_unit" in log.agreed:
        return TimeUnit(log.agreed["time_unit"], "as stated")
    format, times = log.agreed["format"], log.times[rows] - log.times[rows[0]]
    has_fractions = bool(np.any(log.times % 1))
    unit, source = LOG_FORMATS[format].time_unit, f"as {format} has them"
    if since_epoch := epoch_unit(float(np.median(log.times))):
        # Milliseconds since a boot some weeks ago look like seconds since the epoch.
        could_be_uptime = (unit, since_epoch) == ("ms", "s") and not has_fractions
        unit, source = since_epoch, "since the epoch"
        if not could_be_uptime:
            return TimeUnit(unit, source)
    is_of_our_days = _SPREADSHEET_DAYS[0] < log.times.min() < _SPREADSHEET_DAYS[1]
    if has_fractions and is_of_our_days and np.ptp(log.times) < 10:
        raise WakmanError(
            f"{log.place(0)}: the times could be a spreadsheet's count of days; save them as dates "
            "in ISO 8601, or set time_unit"
        )
    if log.delays or not np.all(np.isfinite(times)):
        return TimeUnit(unit, source)
    span = log.times.max() - log.times.min()
    # Many tools write Mooncake's fields, and some of them in seconds.
    is_open = unit == "ms" and span > 0
    if unit == "ms" and has_fractions:
        unit, source = "s", "since they have fractions"
    speed = _decode_speed(
        chained_sample(prompts, rows, block_size), times, prompts.output_tokens[rows]
    )
    if speed is not None and speed < _MIN_DECODE_SPEED:
        return TimeUnit(
            "ms", source if unit == "ms" else "since turns would otherwise be hours apart"
        )
    if speed is not None and 1000 * speed > _MAX_DECODE_SPEED:
        why = "since turns would otherwise come before their replies"
        return TimeUnit("s", source if unit == "s" else why)
    if not is_open:
        return TimeUnit(unit, source)
    if span > limits.MAX_SECONDS:
        return TimeUnit("ms", source if unit == "ms" else "since the log would outlast a year")
    if speed is not None:
        return TimeUnit(unit, source, is_open=True)
    return _unit_by_load(TimeUnit(unit, source), times, int(prompts.prompt_tokens[rows].sum()))


def _unit_by_load(usual: TimeUnit, times: Floats, prompt_tokens: int) -> TimeUnit:
    """Choose between s and ms by how busy each would make the server."""
    gaps = np.diff(np.unique(times))
    is_enough = len(gaps) + 1 >= _MIN_EVIDENCE
    if is_enough and _FASTEST_PREFILL * times[-1] < 1000 * prompt_tokens:
        why = "since no server could otherwise keep up"
        return usual if usual.name == "s" else TimeUnit("s", why)
    if len(gaps) and np.median(gaps) > _IDLE_SECONDS:
        if usual.name == "ms":
            return usual
        if is_enough:  # A server can be that quiet, so the question stays open.
            return TimeUnit("ms", "since requests would otherwise be minutes apart", is_open=True)
    return usual._replace(is_open=True)


def first_unchained(prompts: Prompts, rows: Int64s, block_size: int) -> int | None:
    """Return the first of these rows in which an id follows another prefix than it did before."""
    hashes = chained_sample(prompts, rows, block_size).hashes
    counts = prompts.prompt_tokens[rows] // block_size
    offsets, ids = gather(prompts.ids, prompts.starts[rows], counts)
    _, firsts, numbers = np.unique(ids, return_index=True, return_inverse=True)
    differs = hashes != hashes[firsts][numbers]
    if not differs.any():
        return None
    return int(rows[np.searchsorted(offsets, np.argmax(differs), "right") - 1])


def chained_sample(prompts: Prompts, rows: Int64s, block_size: int) -> Trace:
    """Return a trace of these rows' prompts, with no times and no replies."""
    alone = prompts.take(rows)._replace(output_tokens=np.zeros_like(rows))
    return chain_prompts(np.zeros(len(rows)), alone, block_size, "rewritten")


def _decode_speed(trace: Trace, times: Floats, output_tokens: Int64s) -> float | None:
    """Return the tokens decoded per unit of time, as the quicker conversations imply it."""
    earlier, later = continuations(trace)
    gaps, replies = times[later] - times[earlier], output_tokens[earlier]
    telling = (gaps > 0) & (replies >= _MIN_REPLY_TOKENS)
    if np.count_nonzero(telling) < _MIN_EVIDENCE:
        return None
    return float(np.percentile(replies[telling] / gaps[telling].clip(1e-9), 75))
