"""Times two things in turn, so that a machine whose speed wanders slows both alike."""

import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from wakman.arrays import Floats

Runner = Callable[[], float]
"""Sets up, runs, and returns the seconds of the part that counts."""


class Race(NamedTuple):
    ours: Floats
    """The speed in each round."""
    peer: Floats
    unit: str
    note: str


def in_turn(runners: Sequence[Runner], rounds: int, warm_up: bool = True) -> Floats:
    """Seconds by runner and round. A round to warm up also compiles, and is left out."""
    seconds = np.empty((len(runners), rounds + warm_up))
    for round_ in range(rounds + warm_up):
        for index in range(len(runners))[:: -1 if round_ % 2 else 1]:
            seconds[index, round_] = runners[index]()
    return seconds[:, -rounds:]


def seconds_of(function: Callable[..., Any], *arguments: Any) -> float:
    started = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - started
