"""A table for a terminal, a page, CSV and Markdown, whose cells may be estimates."""

import math
import re
import textwrap
from collections.abc import Sequence
from typing import Any, NamedTuple

from tabulate import tabulate

from wakman.display.plain_text import printable
from wakman.display.rows import Row, rows_csv

_LEAST_GAIN = 0.005  # A smaller gain prints as zero points, and is half a percent of a score.


class Estimate(NamedTuple):
    mean: float
    margin: float
    """The margin is half the width of the 95% interval, or NaN."""

    @property
    def is_clear_gain(self) -> bool:
        """Tell whether the whole interval lies above zero. With no interval, nothing is clear."""
        return bool(self.mean > self.margin and self.mean >= _LEAST_GAIN)

    def __format__(self, style: str) -> str:
        """Format by `style`: a sign, a number of decimals other than 2, or both, as in `+.3`."""
        sign, _, digits = style.partition(".")
        margin = "" if math.isnan(self.margin) else f" ± {self.margin:.{digits or 2}f}"
        return f"{self.mean:{sign}z.{digits or 2}f}{margin}"


class Table(NamedTuple):
    """A table has names in its first column, and numbers, `Estimate`s, text or None elsewhere."""

    headers: Sequence[str]
    rows: Sequence[Sequence[Any]]
    title: str = ""

    def cells(self) -> list[list[str]]:
        return [[_shown(cell) for cell in row] for row in self.rows]

    def text(self, header_width: int | None = None) -> str:
        cells = [list(map(printable, row)) for row in self.cells()]
        headers = list(map(printable, self.headers))
        if header_width:
            wrapper = textwrap.TextWrapper(header_width, break_long_words=False)
            headers = list(map(wrapper.fill, headers))
        return self._tabulated(cells, headers, "simple")

    def markdown(self) -> str:
        cells = [list(map(markdown_text, row)) for row in self.cells()]
        return self._tabulated(cells, list(map(markdown_text, self.headers)), "pipe") + "\n"

    def csv(self) -> str:
        """Return the table as CSV. An estimate takes two columns, so that both stay numbers."""
        rows = []
        for row in self.rows:
            cells: Row = {}
            for header, cell in zip(self.headers, row, strict=True):
                parts = cell if isinstance(cell, Estimate) else [cell]
                cells |= dict(zip([header, f"{header} ±"], map(_rounded, parts), strict=False))
            rows.append(cells)
        return rows_csv(rows)

    def _tabulated(self, cells: list[list[str]], headers: list[str], style: str) -> str:
        alignment = ["left", *["right"] * (len(headers) - 1)]
        return tabulate(cells, headers, style, colalign=alignment, disable_numparse=True)


def markdown_text(text: str) -> str:
    """Escape text for Markdown. An underscore within a word is no mark-up, and is left alone."""
    return re.sub(r"[\\`*<>\[\]|&$~]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", printable(text))


def _rounded(cell: Any) -> Any:
    if isinstance(cell, float):
        return None if math.isnan(cell) else round(float(cell), 4)
    return cell


def _shown(cell: Any) -> str:
    if cell is None or (isinstance(cell, float) and math.isnan(cell)):
        return ""
    if isinstance(cell, Estimate):
        return f"{cell:+}"
    if isinstance(cell, str):
        return cell
    return f"{cell:,}" if isinstance(cell, int) else f"{cell:z.2f}"
