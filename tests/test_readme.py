"""The README's table of results has the figures of the tables in `results/`."""

import re

import pytest
from support import ROOT

RESULTS = (ROOT / "results" / "README.md").read_text()


def first_table(text, heading):
    section = text.partition(f"\n## {heading}\n")[2]
    lines = re.search(r"(^\|.*\n)+", section, re.M)[0].splitlines()
    names, _, *rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]
    return [dict(zip(names, row, strict=True)) for row in rows]


def figures(*cells):
    return re.findall(r"\d+(?:\.\d+)?", " ".join(cells).replace(",", ""))


def stored_rows():
    """Yield the cells of `results/` that each row of the README rounds."""
    loads = first_table(RESULTS, "Admission at any load, against its rivals")
    for users in ("16", "24", "48", "96"):
        stock, rival, ours, _, fitted_rival, fitted = (x for x in loads if x["users"] == users)
        yield (
            *(ours["over stock's"], ours["by seed"], rival["over stock's"]),
            *(row[name] for name in ("TTFT p99", "ms a token") for row in (stock, ours)),
            *(fitted["over stock's"], fitted_rival["over stock's"]),
        )
    rows = {row["agent"]: row for row in first_table(RESULTS, "Deployment: the 20 mixes")}
    lru, auto, arc = (rows[agent]["hit rate"] for agent in ("lru", "auto", "arc"))
    yield lru, auto, rows["auto"]["gain on lru"], arc
    suite, real = (
        {row["agent"]: row for row in first_table(RESULTS, f"The serving benchmark{part}")}
        for part in ("", ", on real traffic")
    )
    for agent in ("learned", "ppo-control", "auto", "linucb", "wakman", "lru"):
        yield suite[agent]["over tuned's"], real[agent]["over tuned's"], suite[agent]["TTFT p99, s"]


def test_each_figure_is_a_stored_result():
    readme = (ROOT / "README.md").read_text()
    second = re.sub(r"\| Users.*?\n\n", "", readme, flags=re.S)
    third = re.sub(r"\| Measure.*?\n\n", "", second, flags=re.S)
    table = [row for text in (readme, second, third) for row in first_table(text, "Results")]
    for row, stored in zip(table, stored_rows(), strict=True):
        measure, *cells = row.values()
        for told, exact in zip(figures(*cells), figures(*stored), strict=True):
            rounding = 0.501 * 10 ** -len(told.partition(".")[2])
            assert float(told) == pytest.approx(float(exact), abs=rounding), measure
