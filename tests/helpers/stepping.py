"""Requests and timings whose steps in batched timing can be counted by hand."""

import numpy as np
from support import spec_of

from wakman.engines.sim_engine import SimEngine
from wakman.envs import Costs, Timing
from wakman.experiments.evaluation import evaluate, make_agent
from wakman.policies.registry import parse_arms
from wakman.traffic import Trace, Turns

SECOND_A_STEP = Timing("batched", costs=Costs(1, 0, 0, 0, 0))


SMALL = {"workload": "small", "cache": {"tokens": 2048}, "seeds": [0], "workers": 1}


SMALL |= {"agents": ["lru"], "arms": ["lru"], "report": False}


def strangers(arrival, prompts, outputs, previous=None, pause=None, awaited_by=None, size=4):
    """Requests that share no block."""
    count = len(arrival)
    hashes = np.arange(((np.array(prompts) + outputs) // size).sum())
    turns = Turns(previous or [-1] * count, pause or [0] * count, awaited_by or [-1] * count)
    return Trace(arrival, prompts, outputs, hashes, size, turns=turns)


def times(engine, name):
    return engine.waiting.progress[name].tolist()


def served(
    agent,
    trace,
    timing=SECOND_A_STEP,
    tokens=4096,
    arms="serving",
    on_choice=lambda *_: None,
    **more,
):
    engine = SimEngine()
    agent = make_agent(agent, parse_arms(arms)) if isinstance(agent, str) else agent
    evaluate(agent, engine, trace, spec_of(tokens, timing, **more), on_choice)
    return engine
