"""Rows of named cells, and their form as CSV."""

import csv
import io
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

Row = dict[str, Any]


_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "'")


def rows_csv(rows: Sequence[Mapping[str, Any]]) -> str:
    rows = aligned(rows)
    return to_csv(list(rows[0]), rows)


def aligned(rows: Sequence[Mapping[str, Any]]) -> list[Row]:
    """Give each row the columns of all, in one order. Timings and scenarios differ in theirs."""
    blank = dict.fromkeys(column for row in rows for column in row)
    return [{**blank, **row} for row in rows]


def to_csv(columns: Sequence[str], rows: Iterable[Mapping[str, Any]]) -> str:
    """Return CSV, with an apostrophe before text that a spreadsheet would run as a formula."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(_as_text, columns))
    writer.writerows([_as_text(row[name]) for name in columns] for row in rows)
    return text.getvalue()


KIND_COLUMNS = ("single_turn_tokens", "multi_turn_tokens", "agentic_tokens")


def _as_text(cell: Any) -> Any:
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(_FORMULA_STARTS) else cell
