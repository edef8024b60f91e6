"""Which versions and set-ups of vLLM the plugin can manage."""

import inspect
from collections.abc import Sequence
from importlib import import_module
from typing import Any, NamedTuple

from wakman.cache.layout import Layout
from wakman.control.log import logger
from wakman.errors import WakmanError
from wakman.vllm.connectors import ordered_connector
from wakman.vllm.layouts import layout_of

SUPPORTED = "0.30 to 0.35"
_NEWEST = (0, 36)

# What the hooks wrap or call, by module and class, with the leading parameters that they read.
_INTERNALS: dict[tuple[str, str], dict[str, tuple[str, ...]]] = {
    ("kv_cache_manager", "KVCacheManager"): {
        "allocate_slots": ("request", "num_new_tokens", "num_new_computed_tokens"),
        "free": ("request",),
        "pop_blocks_for_free": ("request",),
        "reset_prefix_cache": (),
    },
    ("block_pool", "BlockPool"): {
        "cache_full_blocks": (
            *("request", "blocks", "num_cached_blocks", "num_full_blocks"),
            *("block_size", "kv_cache_group_id"),
        ),
        "evict_blocks": ("block_ids",),
        "free_blocks": ("ordered_blocks",),
        "get_num_free_blocks": (),
        "reset_prefix_cache": (),
        "touch": ("blocks",),
    },
    ("kv_cache_utils", "FreeKVCacheBlockQueue"): {"popleft_n": ("n",), "remove": ("block",)},
}
_NOT_IN_EVERY_VERSION = ("pop_blocks_for_free",)


class Obstacle(NamedTuple):
    """A reason to leave eviction stock."""

    reason: str
    can_observe: bool = False


def check_internals() -> None:
    """Refuse a vLLM that lacks a method which we wrap, or whose method takes other parameters.

    A further parameter may be optional. The hooks fall back if vLLM ever gives it.
    """
    import vllm

    for (module, owner), methods in _INTERNALS.items():
        try:
            found = getattr(import_module(f"vllm.v1.core.{module}"), owner, None)
        except ImportError:
            found = None
        for name, expected in methods.items():
            if not hasattr(found, name):
                fault = "" if name in _NOT_IN_EVERY_VERSION else f"has no {owner}.{name}"
            elif not _takes(method := getattr(found, name), expected):
                names = ", ".join(list(inspect.signature(method).parameters)[1:])
                fault = f"has {owner}.{name}({names}), which is not as we know it"
            else:
                fault = ""
            if fault:
                raise WakmanError(f"vLLM {vllm.__version__} {fault}; wakman needs {SUPPORTED}")
    if vllm.__version_tuple__[:2] > _NEWEST:
        logger.warning(
            "wakman is tested with vLLM %s, and this is %s.", SUPPORTED, vllm.__version__
        )


def _takes(method: Any, expected: Sequence[str]) -> bool:
    signature = inspect.signature(method)
    try:
        bound = signature.bind("self", *expected).arguments
    except TypeError:
        return False
    # A tracer's wrapper may take them all as *args, and then it has no names to compare.
    return all(bound[name] == name for name in list(bound)[1:] if isinstance(bound[name], str))


def config_obstacle(config: Any) -> Obstacle | None:
    """Return the obstacle that a `VllmConfig` shows, before any engine starts."""
    model = config.model_config
    if not config.cache_config.enable_prefix_caching:
        return Obstacle("prefix caching is off")
    if getattr(config, "diffusion_config", None) is not None:
        return Obstacle("the model is a diffusion model")
    if model.is_encoder_decoder:
        return Obstacle("the model has cross-attention")
    transfer = config.kv_transfer_config
    if transfer and (
        name := ordered_connector(transfer.kv_connector, transfer.kv_connector_extra_config)
    ):
        return Obstacle(f"{name} relies on the free list's order", can_observe=True)
    return None


def layout_obstacle(manager: Any) -> Obstacle | None:
    """Return the obstacle that an engine's `KVCacheManager` shows."""
    coordinator, groups = manager.coordinator, manager.coordinator.single_type_managers
    if not groups:
        return Obstacle("the model keeps no KV cache")
    try:
        layout, numbers = layout_of(manager)
    except WakmanError as error:
        return Obstacle(str(error))
    if None in numbers:
        return Obstacle("the model has layers whose blocks vLLM never caches")
    is_partial = getattr(coordinator, "enable_partial_hash_hits", False)
    return hits_obstacle(layout, is_partial, coordinator.retention_interval)


def hits_obstacle(layout: Layout, is_partial: bool, interval: int | None) -> Obstacle | None:
    """Return the obstacle that lies in where a hit may end. `interval` is that of retention."""
    if is_partial:
        return Obstacle("a hit may end within a block, as with --prefix-match-unit")
    if layout.window_groups and interval:
        return Obstacle("prefix_cache_retention_interval is neither 0 nor None")
    return None


def find_obstacle(config: Any, manager: Any) -> Obstacle | None:
    """Return the worst obstacle that either shows."""
    obstacle = config_obstacle(config)
    if obstacle is None or obstacle.can_observe:
        return layout_obstacle(manager) or obstacle
    return obstacle
