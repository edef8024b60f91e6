"""The class that vLLM's `OffloadingConnector` loads as its CPU tier's eviction policy.

It is vLLM's own LRU, which keeps its books throughout. While it has `hooks`, those hear of each
request and pick the victims. vLLM catches no error from here, so the hooks must raise none.
"""

from collections.abc import Iterable
from typing import Any

from vllm.v1.kv_offload.cpu.policies.lru import LRUCachePolicy


class TierPolicy(LRUCachePolicy):
    hooks: Any = None
    resets = 0

    def on_request_access(self, keys: Iterable[Any], req_context: Any) -> None:
        super().on_request_access(keys := list(keys), req_context)
        if self.hooks:
            self.hooks.accessed(keys, req_context)

    def insert(self, key: Any, chunk: Any, req_context: Any) -> None:
        super().insert(key, chunk, req_context)
        if self.hooks:
            self.hooks.inserted(key)

    def evict(self, n: int, protected: set[Any]) -> list[tuple[Any, Any]] | None:
        ours = self.hooks.victims(n, protected) if self.hooks else []
        others = super().evict(n - len(ours), protected.union(ours) if ours else protected)
        if others is None:
            return None
        evicted = [*((key, self.chunks[key]) for key in ours), *others]
        for key in ours:
            self.remove(key)
        if self.hooks:
            self.hooks.evicted([key for key, _ in evicted])
        return evicted

    def clear(self) -> None:
        super().clear()
        self.resets += 1
        if self.hooks:
            self.hooks.cleared()
