"""Settles the pool: its layout from a model, and its size from tokens, blocks or memory."""

from typing import Any

from wakman.cache.layout import Layout, PlannedLayout, fields_of
from wakman.cache.size import Shape
from wakman.conf.traffic_schema import SIZE_KEYS
from wakman.errors import WakmanError
from wakman.models.config import find_config
from wakman.models.plan import Plan
from wakman.rig.ask import plan_config
from wakman.runs.invocation import Invocation
from wakman.scripts.inputs.telling import tell

_COUNTS = ("cache.full_groups", "cache.window_groups", "cache.window_tokens")
_OF_A_MODEL = ("gib", "gib_per_gpu", "dtype", "tensor_parallel_size", "pipeline_parallel_size")


def model_plan(invocation: Invocation[Any]) -> Plan | None:
    """Check the `cache` keys. Return the plan of the model's cache, if `model` names a config."""
    settings, cache, given = invocation.settings, invocation.settings.cache, invocation.given
    sizes = [f"cache.{key}" for key in SIZE_KEYS if getattr(cache, key) is not None]
    if len(sizes) > 1 + ("cache.tokens" not in given):
        first, second = sizes[-2:] if "cache.tokens" not in given else sizes[:2]
        raise WakmanError(f"give either {first} or {second}, not both")
    if cache.groups and (typed := invocation.typed.intersection(_COUNTS)):
        raise WakmanError(f"cache.groups has the whole layout; leave out {min(typed)}")
    if not (config := settings.model and find_config(settings.model)):
        if keys := [key for key in _OF_A_MODEL if getattr(cache, key) is not None]:
            raise WakmanError(
                f"cache.{keys[0]} and the like need model=PATH, of a model's config.json"
            )
        if settings.model and invocation.verb != "analyze":
            raise WakmanError(f"model={settings.model} is no folder or file")
        return None
    gpus = cache.tensor_parallel_size or 1, cache.pipeline_parallel_size or 1
    plan = plan_config(config, cache.dtype, *gpus)
    if cache.gib_per_gpu and plan.gpus == 1 and not cache.tensor_parallel_size:
        tell("The model is taken to be on one GPU; for more, give cache.tensor_parallel_size")
    if plan.reason and plan.groups:
        tell(f"Warning: a server would leave this model stock, because {plan.reason}")
    return plan


def settle_pool(invocation: Invocation[Any], plan: Plan | None, block_size: int) -> bool:
    """Put the pool into `cache.tokens` and the layout's keys. Return whether its size was given.

    `block_size` is the traffic's. Without a `plan`, the layout stays as it is.
    """
    cache = invocation.settings.cache
    if plan and not cache.window_groups and not cache.groups:
        take_layout(invocation, plan.layout)
    layout, tokens = cache.layout(), None
    if cache.blocks:
        size = plan.block_size if plan else block_size
        size = layout.block_size if isinstance(layout, PlannedLayout) else size
        tokens = Shape(cache.blocks, size, layout).cache_tokens
    elif plan and (gib := cache.gib or (cache.gib_per_gpu or 0) * plan.gpus):
        tokens = int(min(gib, 2**30) * 2**30 / plan.token_bytes)
    elif plan and layout.window_groups and "cache.tokens" in invocation.typed:
        tell(
            f"Warning: for this model, cache.tokens={cache.tokens} is "
            f"{cache.tokens * plan.token_bytes / 2**30:,.1f} GiB. The tokens in vLLM's log mean "
            "something else here, so give its GiB as cache.gib_per_gpu"
        )
    if tokens is not None:  # The run's own config then has the pool in one form.
        for key in SIZE_KEYS:
            invocation.values["cache"][key] = None
        invocation.values["cache"]["tokens"] = cache.tokens = tokens
    return tokens is not None or "cache.tokens" in invocation.given


def take_pool(invocation: Invocation[Any], tokens: int, layout: Layout) -> None:
    """Make this pool the default of the `cache` keys."""
    invocation.set_default("cache.tokens", tokens)
    take_layout(invocation, layout)


def take_layout(invocation: Invocation[Any], layout: Layout) -> None:
    """Make this layout the default. Counts of groups that were given make it a plain one."""
    is_plain = not invocation.given.isdisjoint(_COUNTS)
    for name, value in fields_of(layout).items():
        if value and not (name == "groups" and is_plain):
            invocation.set_default(f"cache.{name}", value)
