"""How long a request holds its blocks."""

from dataclasses import dataclass

from wakman.errors import require_positive, unknown

TIMINGS = ("paced", "serial")


@dataclass
class Timing:
    name: str = "paced"
    """`paced`: requests overlap and hold blocks while they decode.
    `serial`: one at a time in order of arrival, each with one output token, in no time."""
    prefill_seconds: float = 0.2
    seconds_per_token: float = 0.02

    def __post_init__(self) -> None:
        if self.name not in TIMINGS:
            raise unknown("timing", self.name, TIMINGS)
        require_positive("timing.prefill_seconds", self.prefill_seconds, or_zero=True)
        require_positive("timing.seconds_per_token", self.seconds_per_token)

    @property
    def serial(self) -> bool:
        return self.name == "serial"
