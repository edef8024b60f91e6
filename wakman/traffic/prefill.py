"""The modelled seconds of prefill. Late tokens cost more, since each attends to all before it."""

from typing import NamedTuple

import numpy as np

from wakman.arrays import Int64s
from wakman.traffic.costs import Costs


class Prefill(NamedTuple):
    """Modelled prefill time. The fields are named as the columns of `results.csv` are."""

    prefill_seconds: float
    """The time to compute the prompt tokens that missed."""
    prefill_seconds_saved: float
    """The time that the prompt tokens which hit would have taken."""


def modelled_prefill(costs: Costs, prompt_tokens: Int64s, hit_tokens: Int64s) -> Prefill:
    """Sum the prefill time of some requests, without the terms that a step's requests share."""

    def seconds(start: Int64s | int, end: Int64s) -> float:
        # In floats, since the squares of long prompts could add up to more than 64 bits hold.
        tokens = (end - start).astype(np.float64)
        pairs = tokens * (end + start) / 2
        return float(costs.per_token * tokens.sum() + costs.per_pair * pairs.sum())

    return Prefill(seconds(hit_tokens, prompt_tokens), seconds(0, hit_tokens))
