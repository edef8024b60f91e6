"""The scenarios of the serving benchmark: a frozen suite, and the draws that learners train on."""

from collections.abc import Sequence

from wakman.errors import WakmanError, unknown
from wakman.traffic.generating.workload import SERVING_SUITE, SERVING_TRACES, Workload
from wakman.traffic.load import Load
from wakman.traffic.scenario import Scenario
from wakman.traffic.serving.draws import DRAW_PREFIX, draw_scenario
from wakman.traffic.serving.real import REAL_SCENARIOS, real_scenarios
from wakman.traffic.serving.suite import serving_suite
from wakman.traffic.timing import Timing

_LISTED_DRAWS = 12


def scenarios_in(workload: Workload, names: Sequence[str] | None = None) -> list[Scenario]:
    """Return the named scenarios, or else those that a comparison reports.

    `serving-random` reports its first few, and has any other by name. `serving` has the real traces
    by name.
    """
    if names is not None:
        return [_named(workload, name) for name in names]
    if workload.is_drawn:
        return [draw_scenario(seed) for seed in range(_LISTED_DRAWS)]
    if workload.suite:
        return real_scenarios() if workload.suite == SERVING_TRACES else serving_suite()
    return [Scenario(name, variant, mix) for name, (variant, mix) in workload.scenarios().items()]


def _named(workload: Workload, name: str) -> Scenario:
    if workload.is_drawn and (number := name.removeprefix(DRAW_PREFIX)).isdecimal():
        return draw_scenario(int(number))
    real = REAL_SCENARIOS if workload.suite in (SERVING_SUITE, SERVING_TRACES) else {}
    if name in real:
        return real_scenarios([name])[0]
    listed = [] if workload.suite == SERVING_TRACES else scenarios_in(workload)
    for scenario in listed:
        if scenario.name == name:
            return scenario
    raise unknown("scenario", name, [*(each.name for each in listed), *real])


def check_suite_run(name: str, timing: Timing, load: Load) -> None:
    """Refuse a timing or a load that a suite cannot take. Clients may still time out."""
    if not timing.batched:
        raise WakmanError(f"{name} needs timing=batched, in which users wait for replies")
    for key in ("users", "scale", "seconds", "warm_up_seconds"):
        if getattr(load, key) != getattr(Load, key):
            raise WakmanError(f"{name} has a load of its own; leave out load.{key}")
