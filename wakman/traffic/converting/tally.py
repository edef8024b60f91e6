"""Counts what a conversion assumed, left out and found to differ, and says it in a few lines."""

from collections import Counter
from collections.abc import Iterator

_SHOWN = 3


class Tally:
    def __init__(self) -> None:
        self.remarks: Counter[str] = Counter()
        """The number of requests for which each assumption was made."""
        self._causes: Counter[str] = Counter()
        self._first_places: dict[str, str] = {}
        self._compared = self._short = self._long = 0
        self._widest: list[tuple[str, int, int]] = []

    def leave_out(self, place: str, cause: str) -> None:
        self._causes[cause] += 1
        self._first_places.setdefault(cause, place)

    def compare(self, place: str, stated: int | None, counted: int) -> None:
        if stated is None:
            return
        self._compared += 1
        self._short += counted < stated
        self._long += counted > stated
        if counted != stated:
            gaps = [*self._widest, (place, stated, counted)]
            self._widest = sorted(gaps, key=lambda gap: -abs(gap[1] - gap[2]))[:_SHOWN]

    def findings(self) -> Iterator[str]:
        for what, count in self.remarks.items():
            yield f"{count:,} of the requests {what}"
        if self._causes:
            yield f"Left out {self._causes.total():,} of the rows"
        for cause, count in self._causes.most_common(_SHOWN):
            yield f"  {count:,} like {self._first_places[cause]}: {cause}"
        if self._widest:
            yield (
                f"Warning: the log states the length of {self._compared:,} of the prompts, "
                f"of which {self._short:,} came out shorter and {self._long:,} longer. "
                "The log may lack a part of them, or the server had another model or template"
            )
        for place, stated, counted in self._widest:
            yield f"  {place}: the log states {stated:,} tokens, and convert counts {counted:,}"
