"""A feature: the share of requests whose prompt takes over a fiftieth of the pool."""

from wakman.selection import ADMIT, register_feature


@register_feature("long_share")
def long_share(records, pool_tokens):
    prompt_tokens = records["prompt_tokens"][records["kind"] == ADMIT]
    return (prompt_tokens > pool_tokens / 50).sum(), len(prompt_tokens)
