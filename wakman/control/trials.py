"""Trial runs on a made-up request, so that a server learns of a faulty part before it is ready."""

import numpy as np

from wakman.admission.calls import SERVER_OF_ONES, BoundAdmission, stock_admission
from wakman.admission.policy import WAITING, CompiledAdmissionPolicy
from wakman.cache.events import ADMIT, FINISH
from wakman.cache.size import Shape
from wakman.control.controller import OperatorCommand
from wakman.control.live import LiveControl
from wakman.control.log import describe
from wakman.control.registry import Registry
from wakman.control.samples import Sample, Visit
from wakman.errors import WakmanError
from wakman.extensions import describe_fault
from wakman.policies.registry import Arm
from wakman.selection.monitor import EngineModel

_MAX_TRIAL_SECONDS = 86_400  # A selector that chooses just once has a step with no end.


def try_admission(arm: Arm) -> None:
    """Ask a spare instance of its admission policy about a made-up request."""
    if arm.admission is None:
        return
    waiting, caller = np.ones(1, WAITING), stock_admission()
    caller.asked[:], server = waiting, SERVER_OF_ONES._replace(capacity=64)
    try:
        policy = arm.admission()
        if not isinstance(policy, CompiledAdmissionPolicy):  # That is checked as it is compiled.
            for method in BoundAdmission(policy, waiting, caller).methods:
                method(1, server)
    except Exception as error:
        raise WakmanError(f"{arm.name} failed in a trial run: {describe_fault(error)}") from None


def try_selectors(registry: Registry, block_size: int, model: EngineModel) -> None:
    """Run every selector for a step on a made-up request, which compiles it and tries it."""
    keys = np.arange(64)
    tokens, visit = len(keys) * block_size, Visit(0, 0, 0, 0, may_hit=True)
    samples = [
        Sample((0, kind, 0, tokens, 1, tokens, 0, 0), keys, visit, resets=1)
        for kind in (ADMIT, FINISH)
    ]
    for name, selector in registry.selectors.items():
        try:
            shape = Shape(2 * len(keys), block_size)
            control = LiveControl(shape, OperatorCommand(selector), 1, model=model)
            control.digest(samples, min(selector.step_seconds, _MAX_TRIAL_SECONDS))
            control.report()
        except Exception as error:
            raise WakmanError(f"{name} failed in a trial run: {describe(error)}") from None
