"""Turns a run inside out: its gate's questions come back to the caller, one at a time.

The gate asks in the middle of a step of compiled code, which cannot return and go on later. So the
run has a thread of its own, and only one of the two threads is ever awake.
"""

import math
from queue import SimpleQueue
from threading import Thread, current_thread
from typing import NamedTuple

import numpy as np

from wakman.admission.policies.steered import SLATE, Asking
from wakman.arrays import NONE, Bools, Float32s
from wakman.engines.base import Engine
from wakman.envs.steering import SteeredRun
from wakman.selection.control import LearnedControl


class Question(NamedTuple):
    now: float
    observation: Float32s
    mask: Bools
    rules_action: int


class _StoppedError(Exception):
    """The caller has no more use for the run."""


class Questions:
    """The questions of an engine that has just been reset. `current` waits for its `answer`."""

    def __init__(self, engine: Engine, controller: LearnedControl) -> None:
        assert engine.gate
        self._engine, self._controller, self.is_over = engine, controller, False
        self._asked: SimpleQueue[Question | BaseException] = SimpleQueue()
        self._answers: SimpleQueue[int | None] = SimpleQueue()
        self._callback = self._ask  # Compiled code knows it by its address alone.
        self._policy, self._run = (
            Asking(self._callback),
            SteeredRun(engine, controller.step_seconds),
        )
        engine.gate.switch(lambda: self._policy)
        self._thread = Thread(target=self._serve, name="wakman-admission", daemon=True)
        self._thread.start()
        self._wait()

    def answer(self, action: int) -> Question:
        """Return the next question, or once the run `is_over` one with an empty slate."""
        if not self.is_over:
            self._answers.put(action)
            self._wait()
        return self.current

    def stop(self) -> None:
        self._answers.put(None)
        if current_thread() is not self._thread:  # The collector may call from any thread.
            self._thread.join()

    def _wait(self) -> None:
        if isinstance(asked := self._asked.get(), BaseException):
            raise asked
        self.current = asked

    def _serve(self) -> None:
        try:
            self._run.finish(self._controller)
            self.is_over, end = True, self._engine.clients.end
            self._asked.put(self._question(0, True, end if end < math.inf else self._last_time()))
        except _StoppedError:
            pass
        except BaseException as error:
            self._asked.put(error)

    def _last_time(self) -> float:
        return math.nextafter(self._engine.clients.reached, math.inf)

    def _ask(self, rows: int, running: int, now: float) -> None:
        self._asked.put(question := self._question(rows, running > 0, now))
        if (action := self._answers.get()) is None:
            raise _StoppedError
        if question.mask[action]:
            self._policy.answered[0] = NONE if action == SLATE else self._policy.places[action]

    def _question(self, rows: int, may_hold: bool, now: float) -> Question:
        policy, mask = self._policy, np.arange(SLATE + 1) < rows
        policy.slate[rows:], mask[SLATE] = 0, may_hold
        chosen = policy.slate[:, 0].argmax()
        # An idle engine holds nothing, and starts its oldest request.
        rules_action = int(chosen) if policy.slate[chosen, 0] else SLATE * may_hold
        return Question(now, np.append(policy.slate, policy.engine), mask, rules_action)
