"""Makes up token ids for a trace, so that a real engine finds the same prefixes in it."""

from collections.abc import Sequence

import numpy as np

from wakman.arrays import Int32s
from wakman.errors import WakmanError
from wakman.traffic.trace import Trace

VOCABULARY = 1000
"""The bound on the token ids that are made up."""


class TokenScript:
    """The token ids of a trace, in which each block spells the number of its hash in base 1,000.

    A request's partial last block gets a number too, since an engine with smaller blocks could
    hit it.
    """

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        distinct, self._numbers = np.unique(trace.hashes, return_inverse=True)
        self._first_tail = len(distinct)
        digits = (len(str(len(distinct) + len(trace))) + 2) // 3
        if digits > trace.block_size:
            raise WakmanError(f"for a real engine, this trace needs blocks of {digits} tokens")
        self._powers = VOCABULARY ** np.arange(digits)
        self._prompted = np.zeros(len(distinct), np.bool_)
        self._adopted: dict[int, Int32s] = {}

    def request(self, index: int) -> tuple[list[int], list[int]]:
        """Return the token ids of a request's prompt and of its reply."""
        trace, tokens = self._trace, self._blocks(index).ravel()
        prompt = trace.prompt_tokens[index]
        self._prompted[self._chain(index)[: prompt // trace.block_size]] = True
        reply = tokens[prompt : prompt + trace.output_tokens[index]]
        return tokens[:prompt].tolist(), reply.tolist()

    def adopt(self, index: int, reply: Sequence[int]) -> None:
        """Take an engine's own reply, so that later prompts carry that one."""
        trace, blocks = self._trace, self._blocks(index)
        prompt, reply = trace.prompt_tokens[index], reply[: trace.output_tokens[index]]
        blocks.ravel()[prompt : prompt + len(reply)] = reply
        first = prompt // trace.block_size
        for number, block in zip(self._chain(index)[first:].tolist(), blocks[first:], strict=False):
            if not self._prompted[number]:
                self._adopted.setdefault(number, block.copy())

    def _chain(self, index: int) -> np.ndarray:
        return self._numbers[self._trace.offsets[index] : self._trace.offsets[index + 1]]

    def _blocks(self, index: int) -> Int32s:
        numbers = np.append(self._chain(index), self._first_tail + index)
        blocks = np.zeros((len(numbers), self._trace.block_size), np.int32)
        blocks[:, : len(self._powers)] = (numbers[:, None] + 1) // self._powers % VOCABULARY
        if self._adopted:
            for place, number in enumerate(numbers.tolist()):
                if number in self._adopted:
                    blocks[place] = self._adopted[number]
        return blocks
