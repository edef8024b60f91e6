"""Which set-ups of vLLM the plugin can manage."""

from typing import Any, NamedTuple

from wakman.cache.layout import Layout
from wakman.errors import WakmanError
from wakman.vllm.connectors import ordered_connector
from wakman.vllm.layouts import layout_of
from wakman.vllm.protocols import (
    CacheManager,
)


class Obstacle(NamedTuple):
    """A reason to leave eviction stock."""

    reason: str
    can_observe: bool = False


def config_obstacle(config: Any) -> Obstacle | None:
    """Return the obstacle that a `VllmConfig` shows, before any engine starts."""
    model = config.model_config
    if not config.cache_config.enable_prefix_caching:
        return Obstacle("prefix caching is off")
    if config.diffusion_config is not None:
        return Obstacle("the model is a diffusion model")
    if model.is_encoder_decoder:
        return Obstacle("the model has cross-attention")
    transfer = config.kv_transfer_config
    if transfer and (
        name := ordered_connector(transfer.kv_connector, transfer.kv_connector_extra_config)
    ):
        return Obstacle(f"{name} relies on the free list's order", can_observe=True)
    return None


def layout_obstacle(manager: CacheManager) -> Obstacle | None:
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
    is_partial = coordinator.enable_partial_hash_hits
    return hits_obstacle(layout, is_partial, coordinator.retention_interval)


def hits_obstacle(layout: Layout, is_partial: bool, interval: int | None) -> Obstacle | None:
    """Return the obstacle that lies in where a hit may end. `interval` is that of retention."""
    if is_partial:
        return Obstacle("a hit may end within a block, as with --prefix-match-unit")
    if layout.window_groups and interval:
        return Obstacle("prefix_cache_retention_interval is neither 0 nor None")
    return None


def find_obstacle(config: Any, manager: CacheManager) -> Obstacle | None:
    """Return the worst obstacle that either shows."""
    obstacle = config_obstacle(config)
    if obstacle is None or obstacle.can_observe:
        return layout_obstacle(manager) or obstacle
    return obstacle
