"""Finds which features drive a learned selector, by permutation importance (Breiman, 2001)."""

import re
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from wakman.selection.learned import LearnedSelector


def changed_shares(selector: LearnedSelector, seen: Sequence[Sequence[float]]) -> dict[str, float]:
    """Return for each feature the share of choices that change when it is shuffled.

    A feature's windows are shuffled together, and so are the flags of the current arm.
    """
    observations, rng = np.array(seen, np.float32), np.random.default_rng(0)
    groups = defaultdict(list)
    for column, name in enumerate(selector.features):
        stem = re.sub(r"(\.fast|\.slow)?\.v\d+$", "", name)
        groups["current arm" if stem.startswith("on[") else stem].append(column)
    shares = {}
    for name, columns in groups.items():
        shuffled = observations.copy()
        shuffled[:, columns] = rng.permutation(observations[:, columns])
        shares[name] = float(np.mean(list(map(selector.differs, observations, shuffled))))
    return shares
