"""The content-free features of a segment: its conversation's turn, gaps, lengths and sharing.

A change here needs a new version of the predictor file.
"""

import math
from typing import Any

import numpy as np

from wakman.arrays import NONE, Bools, Float32s
from wakman.cache.policy import Request
from wakman.errors import unknown
from wakman.jit import jitable, subroutine
from wakman.predictor.segments import KINDS, MISSING, SHARED, Lineage, octaves_of

(
    _KIND,
    _USES,
    _TURN,
    _LENGTH,
    _SHARED_GAP,
    _GAP,
    _MEAN_GAP,
    _NEW_TOKENS,
    _OUTPUT,
    _MEAN_OUTPUT,
    _OPENING,
    FEATURES,
) = range(12)

FEATURE_GROUPS = {
    "replies": (),
    "sharing": (_USES, _SHARED_GAP, _OPENING),
    "turns": (_TURN,),
    "gaps": (_GAP, _MEAN_GAP),
    "lengths": (_LENGTH, _NEW_TOKENS, _OUTPUT, _MEAN_OUTPUT),
}
"""What `without` can hide. Without `replies`, generated blocks count as the rest of a chain."""

_ROWS_A_FEATURE = 64
ROWS = KINDS * FEATURES * _ROWS_A_FEATURE
"""The rows of the model's embeddings. The kinds of segment differ too much to share any."""


def shown(without: str) -> Bools:
    if without and without not in FEATURE_GROUPS:
        raise unknown("group of return_time's features", without, FEATURE_GROUPS)
    return ~np.isin(np.arange(FEATURES), FEATURE_GROUPS.get(without, ()))


@subroutine
def measure(
    segment: Any, block_size: int, request: Request, lineage: Lineage, out: Float32s
) -> None:
    """Write a segment's features. Their scales set the model's resolution; below 0 is missing."""
    for feature in range(FEATURES):
        out[feature] = MISSING
    is_popular = segment["uses"] >= 2 * (lineage.turn + 1)  # One request says little of it.
    out[_KIND] = is_popular
    if segment["kind"] == SHARED:
        out[_USES] = 2 * math.log2(segment["uses"])
    if is_popular and segment["shared_gap"] >= 0:
        out[_SHARED_GAP] = 1.33 * octaves_of(segment["shared_gap"])
    if not is_popular:
        measure_turn(segment["end"] * block_size, block_size, request, lineage, out)


@jitable
def measure_turn(
    tokens: int, block_size: int, request: Request, lineage: Lineage, out: Float32s
) -> None:
    """Write the features of a chain of this length that one conversation has to itself."""
    turn = lineage.turn
    out[_TURN] = turn if turn < 16 else 16 + 2 * math.log2(turn / 16)
    out[_LENGTH] = math.log2(tokens)
    if request.number != NONE:
        known_tokens = lineage.known * block_size
        out[_GAP], out[_MEAN_GAP] = lineage.gap, lineage.mean_gap
        out[_NEW_TOKENS] = 1.5 * math.log2(max(request.prompt_tokens - known_tokens, 1))
        out[_OUTPUT] = 1.5 * math.log2(request.generated_tokens + 1)
        out[_MEAN_OUTPUT] = 1.5 * lineage.mean_output
        out[_OPENING] = 0 if turn else 1 + math.log2(1 + known_tokens / 256)


@jitable
def place(kind: int, is_shown: Bools, features: Float32s) -> None:
    """Turn each value into its place among the model's rows."""
    for index in range(FEATURES):
        first = (kind * FEATURES + index) * _ROWS_A_FEATURE
        row = first + min(features[index], _ROWS_A_FEATURE - 2)
        features[index] = row if features[index] >= 0 and is_shown[index] else MISSING
