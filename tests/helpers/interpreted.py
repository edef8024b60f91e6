"""Runs compiled policies as plain Python, where they can be watched."""

from functools import partial
from types import SimpleNamespace

from wakman.jit import kernel
from wakman.jit.structs import Struct
from wakman.policies import Arm
from wakman.predictor.hazard import HazardModel

METHODS = ("score", "train_step", "shift", "chance_within")


def compiled_model(model):
    """The network works in vector registers, so it alone has to stay compiled."""
    struct = Struct(model)
    methods = {name: kernel(getattr(HazardModel, name)) for name in METHODS}
    return SimpleNamespace(**{name: partial(call, struct) for name, call in methods.items()})


def interpreted(name, table):
    policy = Arm(name)(table)
    if name == "return_time":
        policy.listener.model = compiled_model(policy.listener.model)
    return policy


def hooks_of(policy, table):
    """Stand in for the pool's compiled hooks, which tell a listener first."""

    def call(name, *arguments):
        if hasattr(policy, "listener") and name in ("on_release", "on_hit", "on_store"):
            getattr(policy.listener, name)(table, *arguments)
        getattr(policy, name)(table, *arguments)

    names = ("on_release", "on_claim", "on_hit", "on_store", "on_discard", "evict")
    return SimpleNamespace(**{name: partial(call, name) for name in names})
