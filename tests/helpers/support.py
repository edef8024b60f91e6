"""Small traces and runs for the tests."""

import csv
import sys
from dataclasses import replace
from pathlib import Path

import drip  # noqa: F401
import numpy as np

from wakman.admission_config import AdmissionConfig
from wakman.arrays import NONE, offsets_of
from wakman.cache.layout import FULL, Group, Layout, plan_layout
from wakman.engines.settings import make_engine
from wakman.engines.spec import ReplicaConfig, RunSpec
from wakman.experiments.evaluation import evaluate, make_agent
from wakman.extensions import load_extensions
from wakman.policies.registry import BUILT_IN_POLICIES, parse_arms
from wakman.traffic import Trace, Turns, Workload
from wakman.traffic.fleet import Fleet
from wakman.traffic.load import Load, Slo
from wakman.traffic.reading.chains import Prompts, chain_prompts
from wakman.traffic.reading.fields import parse_id
from wakman.traffic.timing import Timing

ROOT = Path(__file__).parents[2]
WAKMAN = Path(sys.executable).with_name("wakman")
EXAMPLES = ROOT / "docs" / "examples"
EXAMPLE_POLICY = EXAMPLES / "fewest_uses.py"
load_extensions([EXAMPLE_POLICY, EXAMPLES / "gdsf.py", EXAMPLES / "newest.py"])

COMPILED = list(BUILT_IN_POLICIES)
RIVALS = ["lhd", "workload_aware", "tlru", "cost_idle"]
POLICIES = [*COMPILED, "fewest_uses", "gdsf"]
ADMITTING = [
    f"lru+{name}"
    for name in ("fcfs", "cached_first", "least_work", "cap(limit=2)", "newest(patience=0.1)")
]
ADMITTING += ["arc+aimd(period=1)", "return_time+reserve(seconds=2,slo=0.1)"]
ADMITTING += ["lru+thunder_agent(seconds=1)", "lru+drip"]
PAPER = parse_arms("paper")
SERIAL, PACED = Timing("serial"), Timing("paced")

HYBRIDS = [Layout(1, 5, 64, dense=True), Layout(1, 5, 64), Layout(2, 1, 41)]
_FULL, _STATE, _SAVING = Group("full", 16), Group("state", 16), Group("state", 16, checkpoints=True)
PLANNED = {
    "states": plan_layout([_SAVING, _SAVING, _FULL]),
    "states that end chunks": plan_layout([_FULL, _STATE, _STATE]),
    "dense states": plan_layout([_SAVING, _FULL], dense=True),
    "states and a window": plan_layout([_SAVING, _FULL, Group("window", 16, 40)]),
    "states alone": plan_layout([_SAVING]),
    "smaller windows": plan_layout([*[Group("window", 8, 40)] * 2, _FULL]),
    "three windows": plan_layout(
        [Group("window", 8, 12), _FULL, Group("window", 2, 4), Group("window", 4, 40)]
    ),
    "dense small windows": plan_layout([Group("window", 4, 6), _FULL], dense=True),
    "a larger window": plan_layout([_FULL, Group("window", 32, 40)]),
    "two sizes of full": plan_layout([Group("full", 8), Group("window", 16, 20), _FULL]),
    "a window alone": plan_layout([Group("window", 16, 50)]),
    "chunks": plan_layout([*[Group("chunked", 16, 64)] * 2, _FULL]),
    "a drafter": plan_layout([_FULL, Group("draft_window", 16, 40)]),
}
"""Every kind of layout that a model may have, in blocks as small as those of `tangled_trace`."""
PRESETS = ("qwen3.5", "nemotron3", "kimi-k3", "gemma4", "gpt-oss", "deepseek-v4", "llama4")

SHORT = Workload(seconds=600, length_scale=0.1)
SHORT_POOL = 32_768


def build_trace(requests, block_size, replies):
    """From the time, two lengths and ids of each request, in order of time."""
    seconds, prompts, outputs, ids = zip(*requests, strict=True)
    starts = offsets_of(np.array([len(own) for own in ids]))[:-1]
    numbers = np.array([parse_id(id_) for own in ids for id_ in own], np.int64)
    logged = Prompts(np.array(prompts), np.array(outputs), starts, numbers)
    return chain_prompts(np.array(seconds, float) - seconds[0], logged, block_size, replies)


def trace_of(*prompts, block_size=4, extra_tokens=1, output_tokens=1, gap=1.0):
    """A prompt is a string, with a letter for each block."""
    requests = [
        (index * gap, len(ids) * block_size + extra_tokens, output_tokens, list(map(str, ids)))
        for index, ids in enumerate(prompts)
    ]
    return build_trace(requests, block_size, "rewritten")


def tangled_trace(seed, count=300, block_size=16, gap=0.5):
    """Prompts that repeat, extend and branch off earlier ones. Many end on a block's edge."""
    rng = np.random.default_rng(seed)
    prompts, requests, seconds = [[]], [], 0.0
    for _ in range(count):
        recent = prompts[-min(int(rng.geometric(0.08)), len(prompts))]
        kept = recent[: rng.integers(16)] if rng.random() < 0.5 else recent[:16]
        ids = kept + rng.integers(3, size=rng.integers(0 if kept else 1, 6)).tolist()
        prompts.append(ids)
        seconds += rng.exponential(gap) * (rng.random() < 0.8)
        tokens = len(ids) * block_size + rng.choice([0, 0, 1, block_size - 1])
        requests.append((seconds, tokens, rng.integers(5 * block_size), ids))
    return build_trace(requests, block_size, "intact")


def with_random_turns(trace, seed, pause=0.3):
    """Most requests follow one of the last few, so conversations fork, and some forks join."""
    rng, places = np.random.default_rng(seed), np.arange(len(trace))
    previous = (places - rng.geometric(0.3, len(trace))).clip(NONE)
    previous[rng.random(len(trace)) < 0.3] = NONE
    pauses = rng.exponential(pause, len(trace)) * rng.integers(2, size=len(trace))
    firsts = Turns(previous, pauses, previous).first_turns()
    later = (places + rng.geometric(0.3, len(trace))).clip(max=len(trace) - 1)
    awaited_by = np.where((firsts[later] == firsts) & (later > places), later, NONE)
    return replace(trace, turns=Turns(previous, pauses, awaited_by))


def renamed(trace, seed=0):
    distinct, numbers = np.unique(trace.hashes, return_inverse=True)
    names = np.random.default_rng(seed).integers(-(2**63), 2**63, len(distinct))
    lengths = (trace.prompt_tokens, trace.output_tokens)
    return Trace(trace.arrival, *lengths, names[numbers], trace.block_size)


def spec_of(cache_tokens, timing, layout=FULL, load=None, seed=0, max_hold=None, **more):
    """A `max_hold` gives the replica a gate. `more` has other fields of either config."""
    run = {name: more.pop(name, None) or kind() for name, kind in (("fleet", Fleet), ("slo", Slo))}
    if max_hold is not None:
        more |= {"admission": AdmissionConfig(max_hold=max_hold), "has_gate": True}
    replica = ReplicaConfig(cache_tokens, timing, layout, **more)
    return RunSpec(replica, load or Load(), seed=seed, **run)


def hits(agent, trace, cache_tokens, timing=SERIAL, engine=None, layout=FULL):
    """Hit tokens for each request."""
    engine = engine or make_engine()
    agent = make_agent(agent, PAPER) if isinstance(agent, str) else agent
    evaluate(agent, engine, trace, spec_of(cache_tokens, timing, layout))
    return engine.hit_tokens.copy()


def hit_rate(agent, trace, cache_tokens, timing=PACED, engine=None, layout=FULL):
    return (
        hits(agent, trace, cache_tokens, timing, engine, layout).sum() / trace.prompt_tokens.sum()
    )


def switch_at_random(
    engine,
    trace,
    cache_tokens,
    timing,
    seed,
    arms=None,
    step_seconds=3.0,
    layout=FULL,
    load=None,
    max_hold=None,
):
    """Yield the events of each step. One switch in five is cold."""
    rng, arms, now = np.random.default_rng(seed), arms or parse_arms(POLICIES), 0.0
    engine.reset(trace, spec_of(cache_tokens, timing, layout, load, max_hold=max_hold))
    while not engine.done:
        engine.switch(arms[rng.integers(len(arms))], warm=rng.random() < 0.8)
        now += step_seconds
        yield engine.advance(now)


def invocation_of(verb, arguments):
    from wakman.scripts.hydra_bridge.composition import compose_request
    from wakman.scripts.hydra_bridge.grammar import read_command

    return compose_request(read_command(verb, arguments)).invocation


def read_csv(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def outputs_of(engine, monkeypatch):
    """Collects what vLLM itself says of each finished request."""
    outputs, step = [], engine.vllm.step

    def collecting_step():
        finished = step()
        outputs.extend(finished)
        return finished

    monkeypatch.setattr(engine.vllm, "step", collecting_step)
    return outputs


def preset(name):
    return invocation_of("compare", [f"cache={name}"]).settings.cache.layout()
