"""Makes up token ids for a trace, so that a real engine finds the same prefixes in it."""

import numpy as np

from wakman.errors import WakmanError
from wakman.traffic.trace import Trace

VOCABULARY = 1000
"""Every id is below this."""


class TokenScript:
    """Each distinct hash gets a number, and its block spells that number in base 1,000."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        distinct, self._numbers = np.unique(trace.hashes, return_inverse=True)
        digits = (len(str(len(distinct))) + 2) // 3
        if digits > trace.block_size:
            raise WakmanError(f"for a real engine, this trace needs blocks of {digits} tokens")
        self._powers = VOCABULARY ** np.arange(digits)

    def request(self, index: int) -> tuple[list[int], list[int]]:
        """The prompt and the reply."""
        trace = self._trace
        numbers = self._numbers[trace.offsets[index] : trace.offsets[index + 1]]
        blocks = np.zeros((len(numbers) + 1, trace.block_size), np.int64)
        blocks[:-1, : len(self._powers)] = numbers[:, None] // self._powers % VOCABULARY
        prompt, tokens = trace.prompt_tokens[index], blocks.ravel()
        reply = tokens[prompt : prompt + trace.output_tokens[index]]
        return tokens[:prompt].tolist(), reply.tolist()
