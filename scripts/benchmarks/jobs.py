"""A typical job for each verb and environment, on inputs of any size that nothing was tuned on."""

import json
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from wakman.advisor.calibrate.replay import Deployment, new_prompts
from wakman.cache.layout import FULL
from wakman.envs import Load
from wakman.rig.in_process import WEIGHTLESS_MODEL
from wakman.traffic import Workload, generate
from wakman.traffic.costs import REFERENCE
from wakman.traffic.timing import Timing

Keys = dict[str, Any]

_SEED, _HOUR = 4242, 3600
_SERVER = {"cache.tokens": 2**20, "timing.costs": "reference"}
_AGENTS = {"workload": "coding-agents", "timing": "batched", "arms": "serving", "load.users": 24}


def _lines(path: Path, rows: Iterable[Keys]) -> str:
    if not path.exists():
        with path.open("w") as file:
            file.writelines(json.dumps(row) + "\n" for row in rows)
    return str(path)


def _log(folder: Path, size: float, haste: int = 1) -> Keys:
    """Write about 12,000 requests for each unit of size, which come `haste` times as often."""
    seconds, rate = 5 * _HOUR * size / haste, 0.55 * haste
    workload = Workload("20-40-40", seconds=seconds, rate=rate, block_size=256)
    trace = generate(workload, _SEED)
    times, firsts = (1000 * trace.arrival).astype(int), trace.offsets[:-1]
    columns = np.array([times, trace.prompt_tokens, trace.output_tokens, firsts])
    rows = (
        {"timestamp": time, "input_length": prompt, "output_length": output}
        | {"hash_ids": trace.hashes[first : first + prompt // trace.block_size].tolist()}
        for time, prompt, output, first in columns.T.tolist()
    )
    return {"trace": _lines(folder / f"log-{haste}.jsonl", rows), "block_size": 256, **_SERVER}


def _latencies(folder: Path, size: float) -> str:
    rng, count = np.random.default_rng(_SEED), round(1000 * size)
    prompts, outputs = rng.integers(100, 6000, count), rng.integers(20, 400, count)
    trace = new_prompts(rng.exponential(0.6, count).cumsum(), prompts, outputs, None)
    times = Deployment(Timing("batched"), FULL, None).serve(trace, REFERENCE)
    names = ("queued_ts", "input_length", "output_length", "ttft", "tpot")
    rows = zip(*(c.tolist() for c in (trace.arrival, prompts, outputs, *times)), strict=True)
    return _lines(folder / "latencies.jsonl", (dict(zip(names, row, strict=True)) for row in rows))


def _chats(folder: Path, size: float) -> str:
    def chat(number: int) -> Keys:
        turns = (f"Turn {turn} of chat {number // 5}. " * 20 for turn in range(1 + number % 5))
        messages = [{"role": "user", "content": text} for text in turns]
        return {"timestamp": 1_700_000_000 + number, "messages": messages}

    return _lines(folder / "chats.jsonl", map(chat, range(round(2000 * size))))


def _fleet(_: Path, size: float) -> Keys:
    replicas = max(round(4 * size), 1)
    load = {"fleet.replicas": replicas, "load.users": 24 * replicas, "load.seconds": _HOUR}
    return _AGENTS | _SERVER | load | {"agents": ["auto"], "seeds": [_SEED]}


JOBS: dict[str, Callable[[Path, float], Keys]] = {
    "analyze": _log,
    "analyze overloaded": partial(_log, haste=10),
    "plan": _log,
    "calibrate": lambda folder, size: {"log": _latencies(folder, size)},
    "convert": lambda folder, size: (
        {"log": _chats(folder, size), "model": str(WEIGHTLESS_MODEL), "renderer": "transformers"}
    ),
    "compare": lambda _, size: {
        "workload": "20-40-40",
        "workload.seconds": _HOUR * size,
        "seeds": [_SEED],
    },
    "compare batched": lambda _, size: (
        _AGENTS
        | _SERVER
        | {"load.seconds": 2 * _HOUR * size, "agents": ["lru", "auto"], "seeds": [_SEED]}
    ),
    "compare fleet": _fleet,
    "report": lambda folder, _: {"runs": str(folder / "compare")},
    "train": lambda _, size: {"agent": "linucb", "steps": round(3000 * size), "judge_seeds": []},
    "export": lambda folder, _: {"run": str(folder / "train")},
}
"""By a name that begins with the verb: the keys, given a folder and a multiple of the usual size.
Each writes to its own name in that folder, where a later job may read it."""

ENVIRONMENTS = ("PolicySwitch-v0", "ServingControl-v0", "Admission-v0")


def play(name: str, size: float) -> None:
    """Play an episode of random actions, with an hour of traffic for each unit of size."""
    keys: Keys = {"traffic": Workload("20-40-40", seconds=_HOUR * size)}
    if name != ENVIRONMENTS[0]:
        load = Load(users=24, seconds=_HOUR * size)
        keys = {"traffic": Workload("coding-agents"), "load": load, "cache_tokens": 2**20}
    env = gymnasium.make(f"wakman.envs:{name}", **keys)
    env.reset(seed=_SEED)
    env.action_space.seed(_SEED)
    while not any(env.step(env.action_space.sample())[2:4]):
        pass
