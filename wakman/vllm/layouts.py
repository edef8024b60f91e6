"""Translates between vLLM's cache managers and our groups."""

from typing import Any

from wakman.cache.layout import Group, Layout, numbering, plan_layout
from wakman.errors import WakmanError
from wakman.models.plan import Manager
from wakman.vllm.protocols import (
    CacheManager,
    GroupManager,
)

_KINDS = {
    "FullAttentionManager": "full",
    "SlidingWindowManager": "window",
    "ChunkedLocalAttentionManager": "chunked",
    "DFlashSlidingWindowManager": "draft_window",
    "MambaManager": "state",
}
_LENGTHS = {"chunked": "attention_chunk_size"} | dict.fromkeys(
    ("window", "draft_window"), "sliding_window"
)


def layout_of(manager: CacheManager) -> tuple[Layout, list[int | None]]:
    """Return a `KVCacheManager`'s layout, and our number for each of its groups that it caches."""
    found = list(map(group_of, manager.coordinator.single_type_managers))
    groups = tuple(filter(None, found))
    layout = plan_layout(groups, dense=manager.coordinator.retention_interval is None)
    numbers = map(numbering(groups).index, range(len(groups)))
    return layout, [next(numbers) if group else None for group in found]


def group_of(manager: GroupManager) -> Group | None:
    """Describe one group's manager, unless it caches nothing."""
    name, config = type(manager).__name__, manager.manager_config
    if not manager.prefix_cacheable(config):
        return None
    if (kind := _KINDS.get(name)) is None:
        raise WakmanError(f"the model's cache has a group that we do not manage: {name}")
    window_tokens = getattr(config.params, _LENGTHS[kind]) if kind in _LENGTHS else 0
    checkpoints = kind == "state" and config.params.num_prefill_checkpoint_blocks > 0
    return Group(kind, manager.block_size, window_tokens, checkpoints)


def manager_for(group: Group) -> Manager:
    params: dict[str, Any] = {}
    if group.kind in _LENGTHS:
        params[_LENGTHS[group.kind]] = group.window_tokens
    if group.kind == "state":
        params["enable_prefix_caching"] = True
    if group.checkpoints:
        params |= {"num_prefill_checkpoint_blocks": 1, "prefill_checkpoint_alignment": 1}
    name = next(name for name, kind in _KINDS.items() if kind == group.kind)
    return Manager(name, group.block_size, params)
