"""A comparison's tables, for a terminal, a page, CSV and Markdown."""

import math
import re
import textwrap
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from tabulate import tabulate

from wakman.report.plain_text import printable
from wakman.report.summary import Estimate, Summary
from wakman.runs.tables import Row, rows_csv

PREFILL_SAVED = "modelled prefill saved, s"
CPU_HITS = "in the CPU tier"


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


def ranking(summary: Summary) -> Table:
    headers = ["agent", "hit rate", f"gain on {summary.reference}", "mean regret", "worst regret"]
    rows: list[list[Any]] = []
    extras: dict[str, list[float]] = defaultdict(list)
    for agent in summary.ranked:
        regrets, trained = summary.regrets(agent), summary.by_training_seed(agent)
        rows.append([agent, summary.rates[agent].mean(), summary.gain(agent)])
        rows[-1] += [summary.regret(agent), regrets.mean(1).max()]
        extras[CPU_HITS].append(summary.mean(agent, "cpu_hit_rate"))
        extras["switches"].append(summary.mean(agent, "switches"))
        extras["first token, ms"].append(1000 * summary.mean(agent, "ttft_mean"))
        spread = max(trained) - min(trained) if len(trained) > 1 else math.nan
        extras["range of training seeds"].append(spread)
    for header, values in extras.items():
        if not all(map(math.isnan, values)):
            headers.append(header)
            rows = [[*row, value] for row, value in zip(rows, values, strict=True)]
    if summary.has_prefill:
        headers.insert(2, PREFILL_SAVED)
        for agent, row in zip(summary.ranked, rows, strict=True):
            row.insert(2, summary.mean(agent, "prefill_seconds_saved"))
    return Table(headers, rows)


def hit_rates(summary: Summary) -> Table:
    rows = [
        [workload, *(summary.rates[agent][index].mean() for agent in summary.agents)]
        for index, workload in enumerate(summary.workloads)
    ]
    return Table(["workload", *summary.agents], rows)


def hit_rates_by(column: str, rows: Sequence[Row], agents: Sequence[str], pooled: bool) -> Table:
    """Tabulate hit rates by a column. Rows weigh alike, or by their prompt tokens if `pooled`."""
    sums: dict[Any, dict[str, list[float]]] = defaultdict(lambda: defaultdict(lambda: [0.0, 0.0]))
    for row in rows:
        weight = 1 if pooled else 1 / row["prompt_tokens"]
        total = sums[row[column]][row["agent"]]
        total[0] += 100 * weight * row["hit_tokens"]
        total[1] += weight * row["prompt_tokens"]
    cells = [
        [
            key,
            *(
                hits / prompts if prompts else math.nan
                for hits, prompts in map(found.__getitem__, agents)
            ),
        ]
        for key, found in sums.items()
    ]
    return Table([column, *agents], cells)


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
