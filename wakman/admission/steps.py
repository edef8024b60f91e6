"""Learns what an engine's steps cost, from the times that the engine measures.

    a step that only decodes = plain + per_context * context
    a step with a prefill    = mixed + per_token * tokens + per_pair * pairs + per_context * context

The terms are fitted by least squares, with none below 0, over sums in which older steps count less.
"""

from typing import NamedTuple

import numpy as np

from wakman.jit import subroutine

_TERMS = 5
_PER_TOKEN, _PLAIN, _MIXED, _PER_PAIR, _PER_CONTEXT = range(_TERMS)
_KEPT = 0.5 ** (1 / 4096)  # A step's weight halves in this many later ones.
_SWEEPS = 4
_SETTLED = 64
_STALL = 4.0  # Once that many steps are known, one counts for at most this times its prediction.


class Step(NamedTuple):
    """One step of an engine."""

    seconds: float
    tokens: int
    """The tokens that it computed, or 0 if it only decoded."""
    pairs: float
    """The pairs of a prefilled token and a token that it attends to."""
    context: int
    """The tokens whose keys and values it read."""


class StepTimes:
    """The fit. It needs only the steps with a prefill, and the first that follows each of those."""

    def __init__(self, step_tokens: int) -> None:
        self.step_tokens = int(step_tokens)
        self.terms, self.inputs, self.targets = np.zeros((3, _TERMS))
        self.products = np.zeros((_TERMS, _TERMS))
        self.count = self.context = 0

    def per_token(self) -> float:
        """Return a token's time, with its part of the fixed time of a step that is full."""
        return self.terms[_PER_TOKEN] + self.terms[_MIXED] / self.step_tokens

    def per_pair(self) -> float:
        return self.terms[_PER_PAIR]

    def decode_seconds(self, context: float) -> float:
        """Return the time of a step that only decodes, for requests with this many tokens."""
        return self.terms[_PLAIN] + self.terms[_PER_CONTEXT] * context

    def part_of_step(self, context: int, share: float) -> float:
        """Return what one decode adds to a step, of whose fixed time it takes this share."""
        return share * self.terms[_PLAIN] + self.terms[_PER_CONTEXT] * context

    def prefill_seconds(self, cached: int, tokens: int) -> float:
        """Return the time to compute a prompt of these `tokens`, after its `cached` ones."""
        return (tokens - cached) * (self.per_token() + self.per_pair() * (tokens + cached) / 2)

    @subroutine
    def learn(self, step: Step) -> None:
        inputs, terms = self.inputs, self.terms
        inputs[_PER_TOKEN], inputs[_PER_PAIR] = step.tokens, step.pairs
        inputs[_PLAIN], inputs[_MIXED] = step.tokens == 0, step.tokens > 0
        inputs[_PER_CONTEXT] = self.context = step.context
        seconds, predicted = step.seconds, 0.0
        for term in range(_TERMS):
            predicted += terms[term] * inputs[term]
        if self.count >= _SETTLED and predicted > 0:  # A GPU may stall, as when it compiles.
            seconds = min(seconds, _STALL * predicted)
        if not seconds > 0:
            return
        self.count += 1
        for row in range(_TERMS):
            weighted = inputs[row] / seconds  # A longer step also varies more.
            self.targets[row] = _KEPT * self.targets[row] + weighted * seconds
            for column in range(_TERMS):
                kept = _KEPT * self.products[row, column]
                self.products[row, column] = kept + weighted * inputs[column]
        for _ in range(_SWEEPS if self.count > _SETTLED else _SETTLED):
            self._sweep()

    def _sweep(self) -> None:
        """Move each term in turn to its best value, given the others."""
        for row in range(_TERMS):
            if self.products[row, row] > 0:
                error = self.targets[row]
                for column in range(_TERMS):
                    error -= self.products[row, column] * self.terms[column]
                self.terms[row] = max(self.terms[row] + error / self.products[row, row], 0.0)
