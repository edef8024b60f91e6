"""Settles the pool: its layout from a model, and its size from tokens, blocks or memory."""

from dataclasses import replace
from typing import Any

from wakman.cache.layout import Group, Layout, PlannedLayout, fields_of, is_alike
from wakman.cache.size import Shape
from wakman.conf.traffic_schema import SIZE_KEYS
from wakman.errors import WakmanError
from wakman.experiments.runs.invocation import Invocation
from wakman.inputs.telling import tell
from wakman.models.config import find_config, read_config
from wakman.models.plan import FORMAT, Plan
from wakman.rig.ask import plan_config

WAY_TO_GPUS = "the GPUs of a replica, as cache.tensor_parallel_size=N, even if that is 1"

_COUNTS = ("cache.full_groups", "cache.window_groups", "cache.window_tokens")
_OF_A_MODEL = (
    *("gib", "gib_per_gpu", "cpu_gib", "dtype", "tensor_parallel_size", "pipeline_parallel_size"),
)
_WITH_A_TIER = ("compare", "train", "plan")
_ADVISING = ("analyze", "plan")


def model_plan(invocation: Invocation[Any]) -> Plan | None:
    """Check the `cache` keys. Return the plan of the model's cache, if `model` names a config."""
    settings, cache, given = invocation.settings, invocation.settings.cache, invocation.given
    sizes = [f"cache.{key}" for key in SIZE_KEYS if getattr(cache, key) is not None]
    # A typed size goes before a preset's tokens.
    chosen = invocation.typed if invocation.typed.intersection(sizes) else given
    sizes = [key for key in sizes if key != "cache.tokens" or key in chosen]
    if len(sizes) > 1:
        raise WakmanError(f"give either {sizes[0]} or {sizes[1]}, not both")
    if (cache.cpu_tokens or cache.cpu_gib) and invocation.verb not in _WITH_A_TIER:
        raise WakmanError(f"{invocation.verb} takes no CPU tier; `wakman plan` and `compare` do")
    if cache.groups and (typed := invocation.typed.intersection(_COUNTS)):
        raise WakmanError(f"cache.groups has the whole layout; leave out {min(typed)}")
    if not (config := settings.model and find_config(settings.model)):
        if keys := [key for key in _OF_A_MODEL if getattr(cache, key) is not None]:
            raise WakmanError(
                f"cache.{keys[0]} and the like need model=PATH, of a model's config.json"
            )
        if settings.model and invocation.verb not in _ADVISING:
            raise WakmanError(f"model={settings.model} is no folder or file")
        return None
    gpus = cache.tensor_parallel_size or 1, cache.pipeline_parallel_size or 1
    plan = plan_config(config, cache.dtype, *gpus, warn=tell)
    if {group.kind for group in plan.groups} - {"full", "window"} and (
        typed := invocation.typed.intersection(_COUNTS)
    ):
        raise WakmanError(f"{min(typed)} cannot describe this model's groups; leave it out")
    if cache.gib_per_gpu and plan.gpus == 1 and not cache.tensor_parallel_size:
        if read_config(config).get("format") != FORMAT:
            raise WakmanError(f"cache.gib_per_gpu needs {WAY_TO_GPUS}")
        tell("The model is taken to be on one GPU; for more, give cache.tensor_parallel_size")
    if plan.reason and plan.groups:
        tell(f"Warning: a server would leave this model stock, because {plan.reason}")
    return plan


def is_pool_given(invocation: Invocation[Any]) -> bool:
    """Tell whether the user gave the pool's size. The size of `cache=paper` is nobody's own."""
    keys = invocation.typed if "cache=paper" in invocation.arguments else invocation.given
    cache = invocation.settings.cache
    return "cache.tokens" in keys or any(getattr(cache, key) for key in SIZE_KEYS[1:])


def settle_pool(
    invocation: Invocation[Any], plan: Plan | None, block_size: int, is_told: bool = False
) -> Invocation[Any]:
    """Return the call with its pool as `cache.tokens`, and with the model's layout.

    `block_size` is the traffic's. The layout stays as it is without a `plan`, and where it
    `is_told` by a recording or a server.
    """
    cache = invocation.settings.cache
    if plan and not (is_told or cache.window_groups or cache.groups):
        invocation = with_layout(invocation, plan.layout)
        cache = invocation.settings.cache
    elif plan and plan.groups and not is_alike(cache.layout(), plan.layout, plan.block_size):
        tell("Warning: the model has another layout than this pool, and gives only a token's bytes")
    layout, tokens = cache.layout(), None
    if cache.blocks:
        size = plan.block_size if plan and not is_told else block_size
        if cache.groups:  # They may make a plain layout, which has no size of its own.
            size = PlannedLayout(tuple(Group(**group) for group in cache.groups)).block_size
        tokens = Shape(cache.blocks, size, layout).cache_tokens
    elif plan and (gib := cache.gib or (cache.gib_per_gpu or 0) * plan.gpus):
        tokens = int(min(gib, 2**30) * 2**30 / plan.token_bytes)
    elif plan and layout.window_groups and "cache.tokens" in invocation.typed:
        tell(
            f"Warning: for this model, cache.tokens={cache.tokens} is "
            f"{cache.tokens * plan.token_bytes / 2**30:,.1f} GiB. The tokens in vLLM's log mean "
            "something else here, so give its GiB as cache.gib_per_gpu"
        )
    elif isinstance(layout, PlannedLayout) and "cache.tokens" in invocation.typed:
        tell("Warning: the tokens in vLLM's log are not cache.tokens here; cache.blocks is safer")
    if plan and cache.cpu_gib:
        if not (cpu_tokens := int(min(cache.cpu_gib, 2**30) * 2**30 / plan.cpu_token_bytes)):
            raise WakmanError("cache.cpu_gib is too small for a token of this model")
        invocation = invocation.with_values("cache", cpu_tokens=cpu_tokens, cpu_gib=None)
    if tokens is None:
        return invocation
    # The run's own config then has the pool in one form, which counts as typed.
    invocation = invocation.with_values("cache", **dict.fromkeys(SIZE_KEYS) | {"tokens": tokens})
    return replace(invocation, typed=invocation.typed | {"cache.tokens"})


def with_pool(invocation: Invocation[Any], tokens: int, layout: Layout) -> Invocation[Any]:
    """Return the call with this pool as the default of the `cache` keys."""
    return with_layout(invocation.with_defaults("cache", tokens=tokens), layout)


def with_layout(invocation: Invocation[Any], layout: Layout) -> Invocation[Any]:
    """Return the call with this default layout. Given counts of groups make it a plain one."""
    keys = {name: value for name, value in fields_of(layout).items() if value}
    if not invocation.given.isdisjoint(_COUNTS):
        keys.pop("groups", None)
    return invocation.with_defaults("cache", **keys)
