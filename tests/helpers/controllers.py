"""Small crowds, and controllers that are made up or broken."""

from dataclasses import replace

import numpy as np

from wakman.admission.policies.steered import WEIGHTS
from wakman.selection.control import ACTIONS, ARMS, LearnedControl, the_rule
from wakman.selection.learned import Layer, Normalisation
from wakman.selection.pressure import LOAD_FEATURES
from wakman.traffic import Workload
from wakman.traffic.costs import REFERENCE
from wakman.traffic.generating.blends import Blend, Stream
from wakman.traffic.scenario import Scenario

AGENTS = Workload("coding-agents", length_scale=0.02, block_size=16)
CHATS = Workload("30-30-40", rate=0.6, length_scale=0.05)
SLOW = REFERENCE._replace(per_token=4e-3, step=0.05)
CROWD = Scenario(
    "crowd", Blend((Stream(AGENTS, 20), Stream(CHATS)), 480), None, None, 0, 16_384, SLOW
)


def drawn_controller(seed=0, scores=True):
    rng, width = np.random.default_rng(seed), len(LOAD_FEATURES)
    layers = tuple(
        Layer(*(rng.normal(0, 0.3, shape).astype(np.float32) for shape in (sizes, sizes[0])))
        for sizes in ((8, width), (len(ACTIONS), 8))
    )
    scaling = Normalisation(np.zeros(width, np.float32), np.ones(width, np.float32), 5.0)
    scorer = rng.normal(0, 0.4, len(WEIGHTS)) if scores else None
    return LearnedControl(ARMS, LOAD_FEATURES, scaling, layers, scorer=scorer)


def giving_nan():
    """Its numbers are all finite, but its first layer overflows, and its second gets inf - inf."""
    width, huge = len(LOAD_FEATURES), np.float32(3e38)
    first = Layer(np.full((2, width), huge), np.full(2, huge))
    second = Layer(
        np.tile(np.float32([1, -1]), (len(ACTIONS), 1)), np.zeros(len(ACTIONS), np.float32)
    )
    scaling = Normalisation(np.full(width, -9, np.float32), np.ones(width, np.float32), 5.0)
    return LearnedControl(ARMS, LOAD_FEATURES, scaling, (first, second), "relu")


def always_holding():
    weights = np.zeros(len(WEIGHTS))
    weights[[WEIGHTS.index("hold.constant.v1"), WEIGHTS.index("pace.constant.v1")]] = 1e6, -1e6
    return replace(the_rule(), scorer=weights)
