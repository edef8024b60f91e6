"""Tells when a server is overloaded, and whether admission could relieve it.

A server is overloaded while its requests queue. It thrashes if it also computes again much that it
had cached, which is the work that admission spares.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from wakman.arrays import Floats
from wakman.cache.events import ADMIT
from wakman.control.samples import Sample
from wakman.selection.features import HALF_LIVES, Totals, ratio

_RECOMPUTED, _WAIT_SECONDS = 1 / 3, 5.0
_MIN_REQUESTS = 2.0  # With fewer in the window, the means are of an overload that is long over.


def recomputes_much(share: float) -> bool:
    """Tell whether recomputing this share of the prompt tokens makes an overload a thrashing."""
    return share > _RECOMPUTED


class Overload:
    """The detector needs only events, so it works under any policy, and while wakman observes."""

    def __init__(self) -> None:
        self._now, self._sums = 0.0, np.zeros(4)
        """Fading sums of requests, their waits, their prompt tokens and those that were loaded."""

    def follow(self, samples: Sequence[Sample], now: float) -> None:
        """Take in the requests that these samples show starting."""
        self._sums *= 0.5 ** (max(now - self._now, 0) / HALF_LIVES["fast"])
        self._now = now
        started = [
            (1, each.visit.admitted - each.visit.arrived, each.record[3], each.visit.cpu_hit_tokens)
            for each in samples
            if each.record[1] == ADMIT
        ]
        self._sums += np.sum(started, axis=0)

    def report(self, totals: Totals, waits: Floats) -> dict[str, Any]:
        """Return the status's `load`, from the monitor's fast window and the queue's waits."""
        requests, waited, prompt_tokens, loaded_tokens = self._sums.tolist()
        known = totals.continuing_tokens + totals.shared_tokens
        lost = ratio(known - totals.hit_tokens, totals.prompt_tokens)
        recomputed = max(lost - ratio(loaded_tokens, prompt_tokens), 0.0)
        new = max(ratio(totals.prompt_tokens - known, totals.prompt_tokens), 0.0)
        wait = waited / requests if requests >= _MIN_REQUESTS else 0.0
        # The requests that start may all be prompt, while those that are held starve.
        wait = max(wait, float(waits.mean()) if len(waits) else 0.0)
        return {
            "overloaded": wait > _WAIT_SECONDS,
            "thrashing": bool(recomputes_much(recomputed) and wait > _WAIT_SECONDS),
            "recomputed_share": round(recomputed, 4),
            "recomputed_prefill_share": round(ratio(recomputed, recomputed + new), 4),
            "wait_seconds": round(wait, 3),
        }


def advice_on(load: dict[str, Any], way_to_admit: str) -> str:
    """Say what admission would do about a `load` that is overloaded, or else return "".

    `way_to_admit` tells the operator how to turn admission on. It is empty if admission is on.
    """
    if not load["overloaded"]:
        return ""
    found = (
        f"the server is overloaded: requests wait {load['wait_seconds']:.0f} s to start, and "
        f"{load['recomputed_prefill_share']:.0%} of the prefill is of tokens that had been cached"
    )
    if not way_to_admit:
        remedy = "Raise max_hold, or add capacity"
        return f"{found}. Admission is on. {remedy if load['thrashing'] else 'Add capacity'}"
    if not load["thrashing"]:
        return f"{found}. Admission has little of that to spare, so add capacity"
    return (
        f"{found}. Admission could spare up to that share, by holding some requests back so that "
        f"the others keep their blocks; the held ones would wait longer. {way_to_admit}"
    )
