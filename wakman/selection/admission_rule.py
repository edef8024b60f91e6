"""The rule by which `auto` picks an admission policy, from the load on the engine.

It admits as stock vLLM does unless the pool is crowded or requests queue. It then reserves room
further ahead the more a miss costs, since keeping a prefix for t seconds pays if recomputing it
would take longer.
"""

import math
from collections.abc import Sequence

from wakman.admission.registry import Admission
from wakman.selection.features import HALF_LIVES
from wakman.selection.pressure import Pressure

_CROWDED_DEMAND, _CROWDED_WAIT = 0.8, 0.5
_HORIZON = 0.9  # A share of the time in which the engine could compute a whole pool.
_ORDER_ALONE = 3.0  # With a shorter horizon, a policy only reorders and holds next to nothing.
_FIRST_HORIZON, _HYSTERESIS = 30.0, 0.15
_OTHER, _STOCK = 50.0, 100.0  # These distances exceed any between two horizons.


class AdmissionRule:
    """The rule, over some `choices`. None stands for stock's order."""

    def __init__(self, choices: Sequence[Admission | None]) -> None:
        self.choices = tuple(choices)
        self._horizons = {choice: _horizon_of(choice) for choice in choices}
        self._in_order = [self._horizons[choice] for choice in choices]

    def best(self, pressure: Pressure, current: Admission | None) -> tuple[Admission | None, str]:
        distances, reason = self.distances(pressure, current)
        return self.choices[distances.index(min(distances))], reason

    def distances(self, pressure: Pressure, current: Admission | None) -> tuple[list[float], str]:
        """Return how far each choice is from what the load calls for, and that load in words."""
        demand = max(map(pressure.demand, HALF_LIVES))
        wait = max(map(pressure.wait_seconds, HALF_LIVES))
        refill = pressure.refill_seconds("slow")
        # With no evidence yet, assume a crowd. That is safe, since an empty pool holds nothing.
        is_crowded = demand > _CROWDED_DEMAND or wait > _CROWDED_WAIT or not refill
        wanted = horizon_for(pressure)
        held = self._horizons.get(current)

        def distance_of(choice: Admission | None, horizon: float | None) -> float:
            if not (is_crowded and horizon):
                return _OTHER if choice else _STOCK * is_crowded
            distance = abs(math.log(max(wanted, _ORDER_ALONE) / horizon))
            return distance - _HYSTERESIS * (horizon == held)

        reason = (
            f"requests need {demand:.0%} of the pool and wait {wait:.1f} s, "
            f"and to compute all of the pool takes {refill:.3g} s"
            if refill
            else "no load has been measured yet, and an empty pool holds no request back"
        )
        return list(map(distance_of, self.choices, self._in_order)), reason


def horizon_for(pressure: Pressure) -> float:
    """Return the seconds ahead for which the load makes it pay to keep room."""
    refill = pressure.refill_seconds("slow")
    pays_anyway = pressure.pause_seconds("slow") < refill  # Even the shortest horizon then pays.
    return max(_HORIZON * refill or _FIRST_HORIZON, 3 * _ORDER_ALONE * pays_anyway)


def _horizon_of(admission: Admission | None) -> float | None:
    """Return how far ahead a policy keeps room, or None if it is of another kind."""
    if admission and admission.policy in ("least_work", "reserve"):
        return max(admission().seconds, _ORDER_ALONE)
    return None
