"""The one module that knows vLLM's private names."""

import inspect
from typing import Any


def plan_pool(config: Any, stages: list[Any], memory: list[int], groups: list[Any]) -> Any:
    """Return the `KVCacheConfig` that vLLM would give its scheduler."""
    from vllm.v1.core import kv_cache_planning as planning
    from vllm.v1.core import kv_cache_utils

    if hasattr(planning, "plan_kv_cache"):
        return planning.plan_kv_cache(config, stages, memory, groups)[0]
    pools = planning.get_kv_cache_configs(config, stages, memory, groups)
    return kv_cache_utils.generate_scheduler_kv_cache_config(pools)


def online_renderer(config: Any, renderer: Any) -> Any:
    """Return vLLM's renderer of requests, with the model's own chat template."""
    from vllm.renderers.online_renderer import OnlineRenderer

    template = {"chat_template": None, "chat_template_content_format": "auto"}
    if "chat_template" not in inspect.signature(OnlineRenderer).parameters:
        template = {}
    return OnlineRenderer(config, renderer, request_logger=None, enable_auto_tools=True, **template)
