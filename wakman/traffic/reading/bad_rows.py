"""Counts the rows that are left out, by the kind of their fault."""

import re
from collections import Counter

SKIP_HINT = "; skip_bad_rows=true leaves such rows out"

_MAX_KINDS = 5
_PARTICULARS = re.compile(r', not .*|, but: .*|".*|\d+')


class BadRows:
    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._firsts: dict[str, str] = {}
        """The place and the cause of the first row with each kind of fault."""

    def __len__(self) -> int:
        return self._counts.total()

    def add(self, place: str, cause: str) -> None:
        kind = _PARTICULARS.sub("", cause)
        if kind not in self._firsts and len(self._firsts) >= _MAX_KINDS:
            kind = ""
        self._counts[kind] += 1
        self._firsts.setdefault(kind, f"{place}: {cause}")

    def first(self) -> str:
        return next(iter(self._firsts.values()))

    def warnings(self, kept: int) -> list[str]:
        return [
            f"Warning: left out {count:,} of {kept + len(self):,} rows"
            f"{'' if kind else ' for other faults'}, first at {self._firsts[kind]}"
            for kind, count in self._counts.items()
        ]
