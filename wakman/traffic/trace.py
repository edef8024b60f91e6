"""Requests as flat arrays, with no text and no tokens."""

from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cached_property
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wakman.arrays import Bools, Floats, Int64s, offsets_of
from wakman.cache.ragged import copy_runs, gather
from wakman.errors import WakmanError, unknown, whole_number
from wakman.traffic.turns import Turns, checked_turns

REPLIES = ("intact", "rewritten")
"""Whether a later prompt carries a reply as it was generated, so that its blocks can be hit."""

_MAX_TOKENS = 2**40  # So that no sum of lengths overflows.
_DURATIONS = ("hold_seconds", "waited_seconds", "leaves_at")
_LABELS = ("sessions", "priorities", "tenants")
_OPTIONAL = (*_DURATIONS, *_LABELS)
_COLUMNS = ("arrival", "prompt_tokens", "output_tokens", *_OPTIONAL)


def check_replies(replies: str) -> None:
    if replies not in REPLIES:
        raise unknown("replies", replies, REPLIES)


@dataclass(frozen=True, eq=False)
class Trace:
    """Requests in order of arrival.

    `hashes` lays the requests' chains end to end. A chain has one hash for each full block of the
    prompt followed by the reply. Hashes are chained: within one trace, an equal hash means an equal
    prefix. Those of two traces have nothing to do with each other.

    Raises:
        WakmanError: If a column has the wrong length or kind, or a value that is out of range.
    """

    arrival: Floats
    """Seconds from the start. If the first is over a year, a run counts from that one."""
    prompt_tokens: Int64s
    output_tokens: Int64s
    hashes: Int64s
    block_size: int
    hold_seconds: Floats | None = None
    """How long each request held its blocks, where a recording tells. It overrides the pace."""
    turns: Turns | None = None
    """The conversations, for `timing=batched`. Where they are not given, it infers them."""
    waited_seconds: Floats | None = None
    """How long each request had waited by its `arrival`, which in a recording is its admission."""
    leaves_at: Floats | None = None
    """When each request's user leaves, in batched timing. A later turn that is due after that time
    is never sent."""
    sessions: Int64s | None = None
    """A number for the session id that each request's client sends, or -1 where it sends none."""
    priorities: Int64s | None = None
    """Each request's priority, where lower is more urgent. In batched timing, a trace whose
    priorities differ is served as under vLLM's `--scheduling-policy priority`."""
    tenants: Int64s | None = None
    """A number for each request's tenant, or -1 where it has none. Admission shares an overloaded
    engine among them."""
    tenant_names: Mapping[int, str] = field(default_factory=dict)
    """The name of each of those numbers. Without one, the number is the name."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "block_size", whole_number("block_size", self.block_size))
        if not 0 < self.block_size <= _MAX_TOKENS:
            raise WakmanError(f"block_size must be above 0 and fit a prompt, not {self.block_size}")
        for name in (*_COLUMNS, "hashes"):
            if name not in _OPTIONAL or getattr(self, name) is not None:
                object.__setattr__(self, name, _column(name, getattr(self, name)))
        for name in _DURATIONS:
            if (seconds := getattr(self, name)) is not None and not (
                seconds.shape == self.arrival.shape and np.all((seconds >= 0) & (seconds < np.inf))
            ):
                raise WakmanError(f"a trace's {name} must give each request 0 or more")
        for name in _LABELS:
            if (labels := getattr(self, name)) is not None and labels.shape != self.arrival.shape:
                raise WakmanError(f"a trace's {name} must give each request one number")
        if self.turns is not None:
            object.__setattr__(self, "turns", checked_turns(self.turns, len(self)))
        if not self.arrival.shape == self.prompt_tokens.shape == self.output_tokens.shape:
            raise WakmanError("a trace needs an arrival and two lengths for each request")
        if not np.all(np.isfinite(self.arrival)) or np.any(np.diff(self.arrival, prepend=0) < 0):
            raise WakmanError("a trace's arrivals must be finite, 0 or later, and in order")
        if np.any(self.prompt_tokens < 1) or np.any(self.output_tokens < 0):
            raise WakmanError("a prompt needs 1 token or more, and a reply 0 or more")
        if max(self.prompt_tokens.max(initial=0), self.output_tokens.max(initial=0)) > _MAX_TOKENS:
            raise WakmanError(f"a prompt or a reply can have {_MAX_TOKENS:,} tokens at most")
        if self.hashes.shape != (self.offsets[-1],):
            raise WakmanError(
                f"the trace's prompts and replies fill {self.offsets[-1]} blocks of "
                f"{self.block_size} tokens, but it has {self.hashes.size} hashes"
            )

    def __len__(self) -> int:
        return len(self.arrival)

    @cached_property
    def offsets(self) -> Int64s:
        """Request i has the chain `hashes[offsets[i]:offsets[i + 1]]`."""
        return offsets_of((self.prompt_tokens + self.output_tokens) // self.block_size)

    @property
    def has_priorities(self) -> bool:
        """Whether some request is more urgent than another."""
        return self.priorities is not None and bool(np.any(self.priorities != self.priorities[:1]))

    def snapshot(self) -> "Trace":
        """Check the trace again, since its arrays may have been edited, and return a private copy.

        The hashes are shared, as they are large and no edit to them can break a run.
        """
        arrays = {name: getattr(self, name) for name in _COLUMNS}
        return replace(self, **{name: copy(array) for name, array in arrays.items()})

    def outline(self) -> str:
        size = f"{len(self):,} requests and {self.prompt_tokens.sum():,} prompt tokens"
        return f"{size} over {self.arrival[-1]:,.0f} s"

    @property
    def ample_blocks(self) -> int:
        """A pool of this many never evicts: it has room for every block, partial ones included."""
        return len(self.hashes) + len(self) + 1

    def select(self, requests: Bools) -> "Trace":
        if requests.all():
            return self
        columns = {name: getattr(self, name) for name in _COLUMNS}
        return replace(
            self,
            hashes=self.hashes[np.repeat(requests, np.diff(self.offsets))],
            turns=None if self.turns is None else self.turns.select(requests),
            **{name: column[requests] for name, column in columns.items() if column is not None},
        )

    def fitting(self, max_tokens: int, serial: bool) -> tuple["Trace", Bools]:
        """Return the requests as an engine would serve them, and a mask of those that fit."""
        outputs = np.ones_like(self.output_tokens) if serial else np.maximum(self.output_tokens, 1)
        fits = self.prompt_tokens + outputs <= max_tokens
        return self.select(fits).with_outputs(outputs[fits]), fits

    def with_outputs(self, output_tokens: Int64s) -> "Trace":
        """Cut or extend the replies. A block that this adds gets a hash of its own."""
        if np.array_equal(output_tokens, self.output_tokens):
            return self
        counts = (self.prompt_tokens + output_tokens) // self.block_size
        kept = np.minimum(counts, np.diff(self.offsets))
        hashes = extend_chains(self.chains(np.arange(len(self)), kept)[1], kept, counts)
        return replace(self, output_tokens=output_tokens, hashes=hashes)

    def with_replies_rewritten(self) -> "Trace":
        """Return the trace with no later prompt carrying a reply's blocks."""
        return self.with_outputs(np.zeros_like(self.output_tokens)).with_outputs(self.output_tokens)

    def coarsened(self, stride: int) -> "Trace":
        """Make the blocks that many times as large."""
        return self.in_blocks_of(stride * self.block_size)

    def in_blocks_of(self, size: int) -> "Trace":
        """Make the blocks this large, which must be no smaller than they are.

        A chained hash stands for all before it, so each gets that of the last that ends within it.
        """
        if size == self.block_size:
            return self
        counts = (self.prompt_tokens + self.output_tokens) // size
        ends = np.arange(1, counts.sum() + 1) - np.repeat(offsets_of(counts)[:-1], counts)
        places = np.repeat(self.offsets[:-1], counts) + ends * size // self.block_size - 1
        return replace(self, hashes=self.hashes[places], block_size=size)

    def chains(self, requests: Int64s, counts: Int64s) -> tuple[Int64s, Int64s]:
        """Copy out the offsets and hashes of the first `counts` blocks of each request."""
        return gather(self.hashes, self.offsets[requests], counts)


def _column(name: str, values: Any) -> NDArray[Any]:
    array = np.asarray(values)
    is_exact = name in ("hashes", *_LABELS)
    if array.dtype.kind == "O" and not is_exact:  # A table's column of mixed numbers.
        array = array.astype(np.float64)
    is_whole = array.dtype.kind == "O" and all(isinstance(x, Integral) for x in array.flat)
    if array.ndim != 1 or not (is_whole or array.dtype.kind in "biuf"):
        raise WakmanError(f"a trace's {name} must be one row of numbers")
    if name in ("arrival", *_DURATIONS):
        return np.require(array, np.float64, ["C", "W"])
    if is_whole and not all(-(2**63) <= value < 2**63 for value in array):
        raise WakmanError(f"a trace's {name} must fit in 64 bits; give them as int64 or uint64")
    if array.dtype.kind == "f":
        is_small = np.abs(array) < 2.0 ** (np.finfo(array.dtype).nmant + 1)
        if is_exact and not np.all(is_small & (array == np.floor(array))):
            raise WakmanError(
                f"a trace's {name} must be integers: as floats, different ones may have become "
                "equal"
            )
        if not np.all(np.abs(array) < 2.0**62):
            raise WakmanError(f"a trace's {name} must be finite")
    return np.require(array, np.int64, ["C", "W"])


def extend_chains(hashes: Int64s, counts: Int64s, new_counts: Int64s) -> Int64s:
    """Lengthen chains with hashes that occur nowhere else."""
    offsets = offsets_of(new_counts)
    if hashes.max(initial=0) >= 2**62:  # Rename them, to make room above.
        hashes = np.unique(hashes, return_inverse=True)[1]
    extended = np.arange(offsets[-1]) + hashes.max(initial=0) + 1
    copy_runs(hashes, offsets_of(counts), counts, extended, offsets)
    return extended
