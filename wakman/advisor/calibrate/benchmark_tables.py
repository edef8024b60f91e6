"""Reads a table of benchmarks, each of which kept a fixed number of requests in flight."""

import re
import unicodedata
from collections.abc import Iterable
from statistics import median
from typing import NamedTuple

from wakman.advisor.calibrate.columns import SETUP_FIELDS, Fields
from wakman.advisor.calibrate.request_logs import SLOWEST_TOKEN_SECONDS
from wakman.errors import WakmanError, require_positive, unknown
from wakman.traffic.reading.fields import TIME_UNITS, parse_length, parse_number

MAX_CONCURRENCY, MAX_CONTEXT = 2**14, 2**21
_DEGREES = ("tp", "pp", "ep", "dp")


class Setting(NamedTuple):
    isl: int
    osl: int
    concurrency: int

    def __str__(self) -> str:
        return f"isl={self.isl} osl={self.osl} concurrency={self.concurrency}"


class Benchmark(NamedTuple):
    setting: Setting
    ttft: float
    tpot: float


def is_benchmark(row: Fields) -> bool:
    """A request has an arrival. A benchmark may have a date, but then its TTFT is a mean."""
    cells = row.cells.keys()
    if "concurrency" in cells or "batch_size" in cells:
        is_mean = "ttft" in cells and re.search("mean|avg|silicon", row.cells["ttft"].name, re.I)
        return "arrival" not in cells or bool(is_mean)
    return "arrival" not in cells and {"ttft", "tpot"} <= cells


def read_benchmarks(rows: Iterable[Fields], time_unit: str | None) -> dict[str, list[Benchmark]]:
    """Return the benchmarks of each setup, which is a model on some GPUs, by a name for it."""
    setups: dict[tuple[str, ...], list[Benchmark]] = {}
    for row in rows:
        try:
            benchmark = _benchmark(row, time_unit)
            setups.setdefault(_setup(row), []).append(benchmark)
        except WakmanError as error:
            raise WakmanError(f"{row.place}: {error}") from None
    tpot = median(each.tpot for benchmarks in setups.values() for each in benchmarks)
    if tpot > SLOWEST_TOKEN_SECONDS and not (time_unit or row.cells["tpot"].unit):
        raise WakmanError(f"{row.place}: a token would take {tpot:,.1f} s; set time_unit")
    named: dict[str, list[Benchmark]] = {}
    for setup in sorted(setups):
        name = _name(setup)
        named[f"{name}-{len(named) + 1}" if name in named else name] = setups[setup]
    return named


def choose_setup(names: list[str], wanted: str | None) -> str:
    """Return the one name that is `wanted`, or that has all of its words."""
    name = _name((_plain(wanted),)) if wanted else ""
    words = set(name.split("-")) - {""}
    matches = [name] if name in names else [n for n in names if words <= set(n.split("-"))]
    if not matches:
        raise unknown("setup", wanted, names)
    if len(matches) > 1:
        raise WakmanError(
            f"the table has {len(matches)} {'such ' if wanted else ''}setups; name one as "
            f"setup=NAME, from: {', '.join(matches)}"
        )
    return matches[0]


def _benchmark(row: Fields, time_unit: str | None) -> Benchmark:
    def count(field: str, least: int) -> int:
        return parse_length(*row.cells[row.require(field)][:2], least, row.separator)

    def seconds(field: str) -> float:
        name, value, unit = row.cells[row.require(field)]
        require_positive(name, number := parse_number(name, value, row.separator))
        return number / TIME_UNITS[unit or time_unit or "s"]

    users = count(field := row.require("concurrency", "batch_size"), 1)
    if field == "batch_size" and "dp" in row.cells:  # Each rank has a batch, and all step together.
        users *= count("dp", 1)
    setting = Setting(count("input_length", 1), count("output_length", 2), users)
    if users > MAX_CONCURRENCY or setting.isl + setting.osl > MAX_CONTEXT:
        raise WakmanError(
            f"{setting} is over the limit of {MAX_CONCURRENCY:,} users or {MAX_CONTEXT:,} tokens"
        )
    return Benchmark(setting, seconds("ttft"), seconds("tpot"))


def _setup(row: Fields) -> tuple[str, ...]:
    """Return the words that tell it from other setups. Versions of the engine do not."""
    words = []
    for field in filter(row.cells.__contains__, SETUP_FIELDS):
        name, value, _ = row.cells[field]
        if field not in _DEGREES:
            words.append(_plain(str(value)))
        elif (degree := parse_length(name, value, 0, row.separator)) > 1 or field == "tp":
            words.append(f"{field}{degree}")
    return tuple(dict.fromkeys(words))


def _plain(text: str) -> str:
    return unicodedata.normalize("NFKC", text).strip().lower()


def _name(setup: tuple[str, ...]) -> str:
    text = "-".join(word.rstrip("/").rpartition("/")[2] for word in setup)
    return re.sub(r"[^\w.]+|_", "-", text).strip("-") or "unnamed"
