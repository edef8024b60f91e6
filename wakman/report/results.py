"""The rows of a comparison, and tables as CSV."""

import csv
import io
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "'")


class Result(NamedTuple):
    """One agent on one trace."""

    workload: str
    agent: str
    seed: int
    cache_tokens: int
    prompt_tokens: int
    hit_tokens: int
    switches: int
    requests: int
    rejected: int
    """Requests too large for the pool or the model. Their prompts count as misses."""
    ttft_mean: float | None = None
    """Seconds to the first token, which a server alone gives."""
    ttft_p50: float | None = None
    ttft_p99: float | None = None

    @property
    def hit_rate(self) -> float:
        return self.hit_tokens / self.prompt_tokens


def results_csv(results: Iterable[Result]) -> str:
    columns = list(Result._fields)
    columns.insert(columns.index("switches"), "hit_rate")
    return to_csv(columns, ({name: getattr(row, name) for name in columns} for row in results))


def to_csv(columns: Sequence[str], rows: Iterable[Mapping[str, Any]]) -> str:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(columns)
    writer.writerows([_as_text(row[name]) for name in columns] for row in rows)
    return text.getvalue()


def _as_text(cell: Any) -> Any:
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(_FORMULA_STARTS) else cell
