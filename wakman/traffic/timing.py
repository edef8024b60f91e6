"""How time passes in an engine, and so how long a request holds its blocks."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from wakman.arrays import Floats
from wakman.errors import WakmanError, require_positive, unknown, whole_number
from wakman.names import STEP_TOKENS
from wakman.traffic.costs import load_costs
from wakman.traffic.trace import Trace

TIMINGS = ("paced", "serial", "batched")
STEP_LIMITS = ("max_num_seqs", "max_num_batched_tokens", "long_prefill_token_threshold")


@dataclass(frozen=True)
class Timing:
    """How time passes in an engine.

    Raises:
        WakmanError: If a field is out of range, or needs another timing.
    """

    name: str = "paced"
    """`paced`: requests overlap and hold blocks while they decode.
    `serial`: one at a time in order of arrival, each with one output token, in no time.
    `batched`: vLLM's steps, which take the time that `costs` gives, and users wait for replies."""
    prefill_seconds: float = 0.2
    """In paced timing, how long a request holds its blocks before its first token."""
    seconds_per_token: float = 0.02
    """In paced timing, how much longer it holds them for each token of its reply."""
    costs: Any = "reference"
    """A preset's name, the path of a `costs.json`, or a `Costs`."""
    max_num_seqs: int = 256
    """In batched timing, the most requests that run at once."""
    max_num_batched_tokens: int = STEP_TOKENS
    """In batched timing, the most tokens that one step computes."""
    long_prefill_token_threshold: int = 0
    """In batched timing, the most of those for one request, unless it is alone. 0 sets no limit."""

    def __post_init__(self) -> None:
        if self.name not in TIMINGS:
            raise unknown("timing", self.name, TIMINGS)
        require_positive("timing.prefill_seconds", self.prefill_seconds, or_zero=True)
        require_positive("timing.seconds_per_token", self.seconds_per_token)
        for name in STEP_LIMITS:
            if not self.batched and getattr(self, name) != getattr(Timing, name):
                raise WakmanError(f"timing.{name} needs timing=batched")
        load_costs(self.costs)
        limits = (whole_number(f"timing.{key}", getattr(self, key)) for key in STEP_LIMITS)
        seqs, tokens, threshold = limits
        require_positive("timing.long_prefill_token_threshold", threshold, or_zero=True)
        if not 0 < seqs <= tokens < 2**31:
            raise WakmanError(
                "timing.max_num_seqs must be from 1 to timing.max_num_batched_tokens, and that "
                f"below {2**31:,}; they are {seqs} and {tokens}"
            )

    @property
    def batched(self) -> bool:
        return self.name == "batched"

    @property
    def serial(self) -> bool:
        return self.name == "serial"

    def pace(self, trace: Trace) -> tuple[float, Floats]:
        """Return the seconds that a prefill takes, and each request's seconds for a token."""
        if self.serial:
            return 0.0, np.zeros(len(trace))
        if trace.hold_seconds is not None:
            return 0.0, trace.hold_seconds / np.maximum(trace.output_tokens, 1)
        return float(self.prefill_seconds), np.full(len(trace), float(self.seconds_per_token))
