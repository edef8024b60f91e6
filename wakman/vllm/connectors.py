"""What we can tell of an engine's KV connector."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from wakman.cache.layout import FULL, Layout, tier_obstacle
from wakman.vllm.contract import fault_in
from wakman.vllm.internals import CPU_TIER, tier_policy_of
from wakman.vllm.protocols import (
    VllmScheduler,
)

TIER_POLICY = {
    "eviction_policy": "TierPolicy",
    "cache_policy_module_path": "wakman.vllm.tier_policy",
}
"""The options that have `OffloadingConnector` load our policy."""

_ORDERED = ("UMBPStoreConnector", "HiSparseConnector")
_LAZY = ("lazy_offload", "lmcache.mp.lazy_offload")
_NEUTRAL = ("cpu_bytes_to_use", "async_init", "async_init_pin_pace")
_DEFAULTS = {
    "spec_name": "CPUOffloadingSpec",
    "eviction_policy": "lru",
    "blocks_per_chunk": 1,
    "offload_prompt_only": True,
}


def ordered_connector(name: str | None, extra: Mapping[str, Any]) -> str | None:
    """Return the name of a connector that relies on the order of vLLM's free list, if any."""
    if name in _ORDERED:
        return name
    if any(extra.get(key) for key in _LAZY):
        return f"{name} with lazy_offload"
    for inner in extra.get("connectors", ()):
        given = inner.get("kv_connector"), inner.get("kv_connector_extra_config", {})
        if found := ordered_connector(*given):
            return found
    return None


def unknown_connector(config: Any, layout: Layout | None) -> str:
    """Describe the connector of a `VllmConfig`, if it has one whose hits we cannot model."""
    if not (transfer := config.kv_transfer_config) or not (name := transfer.kv_connector):
        return ""
    if name != "OffloadingConnector":
        return str(name)
    if fault := fault_in(CPU_TIER):
        return f"{name} where {fault}"
    for key, value in transfer.kv_connector_extra_config.items():
        if key not in _NEUTRAL and value not in (_DEFAULTS.get(key), TIER_POLICY.get(key)):
            return f"{name} with its own {key}"
    obstacle = "a cache that it cannot describe" if layout is None else tier_obstacle(layout)
    return obstacle and f"{name} on {obstacle}"


def tier_blocks(scheduler: VllmScheduler) -> int:
    """Return the size of the CPU tier, where any connector is one that we model."""
    return 0 if scheduler.connector is None else int(tier_policy_of(scheduler).cache_capacity)


def keeps_lru(config: Any) -> bool:
    """Tell whether the operator has asked the tier for LRU by name."""
    return config.kv_transfer_config.kv_connector_extra_config.get("eviction_policy") == "lru"


@contextmanager
def our_tier_policy(config: Any) -> Iterator[None]:
    """Have a scheduler that is built meanwhile load `TierPolicy`, if we can model its tier."""
    if not config.kv_transfer_config or unknown_connector(config, FULL):
        yield
        return
    options = config.kv_transfer_config.kv_connector_extra_config
    given = dict(options)
    options |= TIER_POLICY
    try:
        yield
    finally:
        options.clear()
        options |= given


def doubt_about(connector: str) -> str:
    return f"cannot tell how much prefill it saves, since it has no model of {connector}"
