"""The scenarios of the serving benchmark: a frozen suite, and the draws that learners train on."""

from wakman.errors import WakmanError
from wakman.traffic.generating.workload import Workload
from wakman.traffic.load import Load
from wakman.traffic.scenario import Scenario
from wakman.traffic.serving.draws import draw_scenario
from wakman.traffic.serving.suite import serving_suite
from wakman.traffic.timing import Timing

_LISTED_DRAWS = 12


def scenarios_in(workload: Workload) -> list[Scenario]:
    """Return the scenarios that a comparison reports: for `serving-random`, the first few."""
    if workload.is_drawn:
        return [draw_scenario(seed) for seed in range(_LISTED_DRAWS)]
    if workload.suite:
        return serving_suite()
    return [Scenario(name, variant, mix) for name, (variant, mix) in workload.scenarios().items()]


def check_suite_run(name: str, timing: Timing, load: Load) -> None:
    """Refuse a timing or a load that a suite cannot take. Clients may still time out."""
    if not timing.batched:
        raise WakmanError(f"{name} needs timing=batched, in which users wait for replies")
    for key in ("users", "scale", "seconds", "warm_up_seconds"):
        if getattr(load, key) != getattr(Load, key):
            raise WakmanError(f"{name} has a load of its own; leave out load.{key}")
