"""Holds what an analysis measured and decided, for a report to put into words."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from wakman.arrays import NONE, Bools, Floats, Int64s
from wakman.traffic.generating.workload import KINDS
from wakman.traffic.kinds import Kinds
from wakman.traffic.prefill import Prefill
from wakman.traffic.reading.reader import Labels

MIN_GROUP_REQUESTS = 20
_MAX_PARTS, _MIN_PART_REQUESTS = 12, 40


class Case(NamedTuple):
    agent: str
    scale: float
    """The pool is this many times the user's, or with none given, the smallest on the curve."""
    replies: str


class CaseResult(NamedTuple):
    """This is the result of one case, over all replicas together."""

    cache_tokens: int
    hit_tokens: int
    switches: int
    rejected: int
    hits: Int64s
    """These are each request's hit tokens at the user's own pool. At any other it is empty."""
    prefill: Prefill
    learned: "Learned | None" = None
    """This is kept for `return_time` at the user's own pool."""


class Learned(NamedTuple):
    scores: dict[str, Any]
    """These are the log loss and calibration of the forecasts, over all replicas."""
    predictor: bytes
    """This is the predictor file of the busiest replica."""


class Subset(NamedTuple):
    """A group is the requests that have one label."""

    field: str
    name: str
    requests: int
    lru_rate: float
    rate: float


class Reuse(NamedTuple):
    """Reuse is what the prompts share in the log's own blocks, whatever the pool and the layout."""

    tokens: int
    whole_block_tokens: int
    """This much is left once each shared prefix is rounded down to the model's blocks."""
    typical_tokens: int
    """This is the median of the prefixes that are shared."""
    block_size: int


class OtherGain(NamedTuple):
    """The contender has this gain under another value of something that nobody gave."""

    setting: str
    gain: float
    remedy: str
    """These words tell the user how to settle it."""
    overturns: bool
    """This tells whether the advice would be another under that value."""


@dataclass(frozen=True)
class Survey:
    """A survey has what holds on any pool. Its arrays go by request, one replica after another."""

    arrival: Floats
    prompt_tokens: Int64s
    kinds: Kinds
    stated_turns: Int64s | None
    """These are the turns of each conversation, if the log states its conversations."""
    reuse: Reuse
    outcomes: Mapping[Case, CaseResult]
    replies: str
    """The gain on LRU is least when replies return in this way."""
    fixed: list[str]
    scales: list[float]
    block_size: int
    stride: int
    """This many of the trace's blocks were replayed as one."""
    long_step: float | None
    """`auto` chose once in this many seconds, if its choices were made rarer for speed."""

    def outcome(self, agent: str, scale: float = 1.0, replies: str | None = None) -> CaseResult:
        return self.outcomes[Case(agent, scale, replies or self.replies)]

    def rate(self, agent: str, scale: float = 1.0, replies: str | None = None) -> float:
        return self.outcome(agent, scale, replies).hit_tokens / int(self.prompt_tokens.sum())

    def rate_among(self, agent: str, requests: Bools) -> float:
        return float(self.outcome(agent).hits[requests].sum() / self.prompt_tokens[requests].sum())

    def best_fixed(self, scale: float) -> str:
        return max(self.fixed, key=lambda agent: self.outcome(agent, scale).hit_tokens)

    def drift(self) -> tuple[Floats, Floats]:
        """Return the edges in time of parts with equally many requests, and their kinds' shares."""
        count = np.clip(len(self.arrival) // _MIN_PART_REQUESTS, 1, _MAX_PARTS)
        parts = np.array_split(np.argsort(self.arrival, kind="stable"), count)
        edges = np.append([self.arrival[part[0]] for part in parts], self.arrival.max())
        counts = [np.bincount(self.kinds.kinds[part], minlength=len(KINDS)) for part in parts]
        return edges, np.array([each / each.sum() for each in counts])

    def return_seconds(self, kind: int) -> Floats:
        seconds = self.kinds.return_seconds[self.kinds.kinds == kind]
        return seconds[~np.isnan(seconds)]


@dataclass(frozen=True)
class Analysis(Survey):
    """An analysis adds to a survey which eviction to run on the user's pool."""

    labels: Mapping[str, Labels]
    regrets: Mapping[str, float]
    contender: str
    """The contender is the choice other than LRU with the best worst case."""
    recommended: str | None
    """The recommendation is the contender or `lru`, or None if a doubt overturns it."""
    is_worthwhile: bool
    """This tells whether the contender gains enough on LRU, whatever its worst case."""
    doubts: list[OtherGain]
    matching_scale: float | None
    """LRU needs this many times the pool to match the contender. It is None if none is enough."""
    median_wait: float
    """In paced timing, half of the requests wait this long for blocks."""
    replicas: int
    live_hit_tokens: int | None

    def learned(self) -> Learned:
        learned = self.outcome("return_time").learned
        assert learned is not None
        return learned

    def gain(self, replies: str | None = None) -> float:
        return self.rate(self.contender, replies=replies) - self.rate("lru", replies=replies)

    def saved_tokens(self) -> int:
        return self.outcome(self.contender).hit_tokens - self.outcome("lru").hit_tokens

    def groups(self) -> dict[str, list[Subset]]:
        """Return the groups of each field that tells some apart, by their gain on LRU.

        Those with too few requests to judge come last.
        """
        groups = {}
        for field, (names, codes) in self.labels.items():
            labelled = codes != NONE
            requests, prompts, lru, ours = (
                np.bincount(codes[labelled], amounts[labelled], len(names))
                for amounts in (
                    np.ones(len(codes)),
                    self.prompt_tokens,
                    self.outcome("lru").hits,
                    self.outcome(self.contender).hits,
                )
            )
            if len(names) > 1:
                is_small = requests < MIN_GROUP_REQUESTS
                order = np.lexsort(((ours - lru) / prompts, is_small)).tolist()
                columns = requests.astype(int), lru / prompts, ours / prompts
                groups[field] = [
                    Subset(field, names[place], *(column[place].item() for column in columns))
                    for place in order
                ]
        return groups
