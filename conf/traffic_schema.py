"""The settings that name traffic and a pool, which several verbs share."""

from dataclasses import dataclass, field

from wakman.cache.layout import Layout, make_layout
from wakman.cache.size import DEFAULT_CACHE_TOKENS
from wakman.traffic import Workload


@dataclass
class Cache:
    tokens: int = DEFAULT_CACHE_TOKENS
    """For each group."""
    full_groups: int = 1
    window_groups: int = 0
    window_tokens: int = 1024
    dense: bool = False

    def __post_init__(self) -> None:
        self.layout()

    def layout(self) -> Layout:
        return make_layout(self.full_groups, self.window_groups, self.window_tokens, self.dense)


@dataclass
class Output:
    out: str | None = None
    overwrite: bool = False


@dataclass
class Served(Output):
    workload: Workload = field(default_factory=Workload)
    trace: str | None = None
    block_size: int | None = None
    replies: str | None = None
    cache: Cache = field(default_factory=Cache)
