"""Puts a plan into the words and tables that the terminal and the page share."""

import math
import shlex
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from wakman.report.plain_text import printable
from wakman.report.tables import Table
from wakman.report.wording import duration, figure, size
from wakman.runs.capacity import ADMISSION, EVICTION, STOCK, Capacities, Setup, Sizing, Trial, beats
from wakman.runs.tables import rows_csv
from wakman.vllm.entry_points import SCHEDULER

NAMES = {STOCK: "stock vLLM", EVICTION: "wakman", ADMISSION: "wakman with admission"}

_ROUTER_POLICIES = {"sticky": "consistent_hash"}
_NEAR = 0.8
_WIDTH = 100


@dataclass(frozen=True)
class PlanText:
    found: Capacities
    slo_ttft: float
    percentile: int
    max_hold: float
    model: str = "MODEL"
    token_bytes: float | None = None
    obstacle: str = ""
    """This says why a server would leave the model stock, if it would."""
    assumptions: Sequence[str] = ()
    check: str = ""
    """This command runs the recommended set-up at its capacity."""
    cpu_token_bytes: float | None = None
    options: Sequence[str] = ()
    """These are vLLM's own, for each line that starts a server."""

    @property
    def way(self) -> str:
        """The way to run today's set-up."""
        ways = self.found.ways
        return self.found.best if beats(ways[self.found.best].load, ways[STOCK].load) else STOCK

    def memory(self) -> tuple[Setup, Sizing, Sizing] | None:
        """Return the least memory that does about all that any does for stock, if it pays.

        A CPU tier goes before a larger pool, which takes more GPUs.
        """
        pool, *tiers = self.found.memories
        stock = self.found.ways[STOCK].load
        most = max((sizing.load for _, sizing, _ in tiers), default=0.0)
        rows = [row for row in sorted(tiers) if not beats(most, row[1].load)]
        paying = [row for row in [*rows, pool] if beats(row[1].load, stock)]
        if self.way == STOCK:  # Then memory may pay with wakman alone.
            paying += [row for row in [*sorted(tiers), pool] if beats(row[2].load, stock)]
        return next(iter(paying), None)

    def router(self) -> tuple[Setup, Sizing, Sizing] | None:
        """Return the router that needs the fewest replicas, if that is clearly not today's."""

        def needed(row: tuple[Setup, Sizing, Sizing]) -> float:
            fewest = (row[1] if self.way == STOCK else row[2]).fewest
            return fewest.replicas if fewest else math.inf

        rows, today = self.found.routers, self.found.today.setup
        best = min(rows, key=needed, default=None)
        usual = next((needed(row) for row in rows if row[0] == today), 0)
        return best if best and needed(best) < math.inf and beats(usual, needed(best)) else None

    def answer(self) -> list[str]:
        """Return the paragraphs that a plan opens with."""
        return [self._verdict(), self._carried(), self._today()]

    def lines(self) -> list[tuple[str, str]]:
        """Return each command to paste, after what it is for."""
        today, lines = self.found.today.setup, []
        first = self._serve(today, self.way, self.found.ways[self.way])
        unknown = " (give model=PATH for the tier's size in GiB)" * (not self.cpu_token_bytes)
        lines.append((f"On today's memory{unknown * bool(today.cpu_tokens)}", first))
        if (row := self.memory()) and row[0].cache_tokens == today.cache_tokens:
            setup, stock, ours = row
            way, sizing = (
                (self.found.best, ours) if beats(ours.load, stock.load) else (STOCK, stock)
            )
            lines.append((f"With {self._change(setup)}{unknown}", self._serve(setup, way, sizing)))
        if self._is_fleet(self.found.ways[self.way]):
            policy = _ROUTER_POLICIES.get(self._router_name, self._router_name)
            lines.append(("The router", f"vllm-router --policy {policy} --worker-urls URL ..."))
        return lines + [("To run the first in the simulator, at its capacity", self.check)] * bool(
            self.check
        )

    def capacity(self) -> Table:
        rows = [
            [NAMES[way], *self._cells(sizing), *_at_capacity(sizing.most)]
            for way, sizing in self.found.ways.items()
        ]
        header = ["", "a replica carries", "replicas needed", "turns a minute", "hit rate"]
        return Table([*header, "slowest 1% wait"], rows, "Capacity on today's memory")

    def memories(self) -> Table:
        found = self.found
        today = (found.today.setup, found.ways[STOCK], found.ways[found.best])
        rows = [
            [self._change(setup), *self._both(self._cells(stock), self._cells(ours))]
            for setup, stock, ours in [today, *found.memories]
        ]
        header = self._both(["stock carries", "and needs"], ["wakman carries", "and needs"])
        return Table(["each replica has", *header], rows, "What other memory would change")

    def routers(self) -> Table:
        def cells(sizing: Sizing) -> list[str]:
            return [_count(sizing), f"{sizing.fewest.hit_rate:.0%}" if sizing.fewest else "-"]

        today = self.found.today
        mark = " (today's)" if today.replicas > 1 else " (assumed)"
        rows = [
            [setup.router + mark * (setup == today.setup), *self._both(cells(stock), cells(ours))]
            for setup, stock, ours in self.found.routers
        ]
        header = self._both(["stock needs", "and hits"], ["wakman needs", "and hits"])
        return Table(["router", *header], rows, "The replicas that each router needs")

    def tables(self) -> list[Table]:
        return [table for table in (self.capacity(), self.memories(), self.routers()) if table.rows]

    def notes(self) -> list[str]:
        found, today = self.found, self.found.today
        ranges = [
            f"{self._cells(slower)[0]} and {self.share(faster)} under {NAMES[way]}"
            for way, (slower, faster) in found.spreads.items()
        ]
        notes = [
            f"The model is {'not named' if self.model == 'MODEL' else printable(self.model)}, "
            f"and a replica's pool is {size(today.setup.cache_tokens, self.token_bytes)}.",
            *self.assumptions,
            f"With steps {found.cost_error:.0%} slower and faster, a replica carries "
            f"{', or '.join(ranges)}.",
            "The replicas needed are simulated as a fleet, which shares its bursts and loses some "
            "hits to its router. So they may differ from today's load over one replica's.",
        ]
        if today.rejected:
            share = figure(100 * today.rejected, 2)
            notes.append(f"{share}% of the requests are too large for the pool, and miss the SLO.")
        if found.best == ADMISSION:
            notes.append("Beside other memory and routers, wakman runs with admission.")
        return notes

    def share(self, sizing: Sizing) -> str:
        """Return what one replica carries."""
        if not sizing.most:
            return "no load"
        return "at least " * sizing.is_open + self._amount(sizing.load / sizing.most.replicas)

    def text(self) -> str:
        answer = [textwrap.fill(paragraph, _WIDTH) for paragraph in self.answer()]
        tables = [f"{table.title}\n{table.text()}" for table in self.tables()]
        notes = (
            textwrap.fill(f"- {note}", _WIDTH, subsequent_indent="  ") for note in self.notes()
        )
        lines = (f"{purpose}:\n    {command}" for purpose, command in self.lines())
        return "\n\n".join([*answer, *tables, "\n".join(["Assumptions", *notes]), "\n".join(lines)])

    def csv(self) -> str:
        unit = "load_users" if self.found.by_users else "load_scale"
        rows = []
        for trial in self.found.trials():
            setup, replicas, load, meets_slo, ttft, *_ = trial
            row: dict[str, Any] = {**setup._asdict(), "replicas": replicas, unit: load}
            row |= {"meets_slo": int(meets_slo), f"ttft_p{self.percentile}": ttft}
            rows.append(row | {name: getattr(trial, name) for name in Trial._fields[5:]})
        return rows_csv(rows)

    def _verdict(self) -> str:
        ways, row = self.found.ways, self.memory()
        stock, ours = ways[STOCK], ways[self.found.best]
        left = f"wakman leaves this model stock, because {self.obstacle}. " * bool(self.obstacle)
        if stock.is_open and self._is_too_short:
            return (
                f"{left}Stock vLLM carries today's load, and this trace is too short to tell how "
                "much more. Give a longer one, or today's load as load.users."
            )
        if stock.is_open:
            return (
                f"{left}Change nothing: stock vLLM carries all the load that this trace can show."
            )
        memory = ""
        if row:
            memory = f"With {self._change(row[0])}, stock vLLM carries {_gain(row[1], stock)}"
            if beats(row[2].load, row[1].load):
                memory += f", and wakman {_gain(row[2], stock, of='')}"
        if self.way == STOCK and row:
            verdict = "is not" if not beats(row[2].load, row[1].load) else "helps only with it"
            return f"{left}More memory is the answer, and wakman {verdict}. {memory}."
        if self.way == STOCK:
            return (
                f"{left}Neither wakman nor more memory adds much to what a replica carries here. "
                "For more load, add replicas or use faster GPUs."
            )
        run = f"Run {NAMES[self.way]}: on the same GPUs it carries {_gain(ours, stock)}."
        if self.way == ADMISSION and ours.most:
            run += (
                f" The slowest turns pay for that. A hundredth of them wait "
                f"{duration(ours.most.ttft_p99)} or more"
                + (f", against {duration(stock.most.ttft_p99)} under stock" if stock.most else "")
                + f", and a request may be held for {duration(self.max_hold)}."
            )
        if row and beats(row[1].load, ours.load):
            return f"More memory does more than wakman. {memory}. {run.replace('Run', 'Or run', 1)}"
        return f"{run} {memory}." if row else run

    def _carried(self) -> str:
        ways, best = self.found.ways, self.found.best
        carried = f"One replica carries {self.share(ways[STOCK])} under stock vLLM"
        needed = f"Today's load needs {_count(ways[STOCK], unit=True)} under stock"
        if best != STOCK:
            carried += f", and {self.share(ways[best])} under {NAMES[best]}"
            needed += f", and {_count(ways[best])} under {NAMES[best]}"
        needed += ", with none to spare."
        fewest, admitting = ways[best].fewest, ways[ADMISSION].fewest if ADMISSION in ways else None
        if fewest and admitting and beats(fewest.replicas, admitting.replicas):
            needed += f" With wakman's admission, {admitting.replicas} would do."
        if row := self.router():
            counts = f"{_count(row[1])} under stock"
            counts += f", and {_count(row[2])} under {NAMES[best]}" * (best != STOCK)
            needed += (
                f" That is behind the router {self.found.today.setup.router}. "
                f"Behind {row[0].router} it needs {counts}."
            )
        return (
            f"The SLO is that {self.percentile}% of turns get their first token within "
            f"{duration(self.slo_ttft)}. {carried}. {needed}"
        )

    @property
    def _is_too_short(self) -> bool:
        return self.found.today.load >= _NEAR * self.found.ways[STOCK].load

    @property
    def _router_name(self) -> str:
        row = self.router()
        return (row[0] if row else self.found.today.setup).router

    def _today(self) -> str:
        today, stock = self.found.today, self.found.ways[STOCK]
        fleet = "one replica" if today.replicas == 1 else f"{today.replicas} replicas"
        load = f"{today.load:,.0f} users" if self.found.by_users else "the trace's own rate"
        if not self.found.by_users and today.load != 1:
            load = f"{today.load:g} times {load}"
        start = f"Today's load is taken to be {load}, on {fleet}."
        waits = f"{100 - self.percentile}% of turns wait {duration(today.ttft)} or more"
        if not today.meets_slo:
            times = (
                f", at {figure(today.load / stock.load, 2)} times its capacity"
                if stock.load
                else ""
            )
            return f"{start} Stock vLLM is past the cliff{times}: {waits}.{self._relief()}"
        if stock.is_open and self._is_too_short:
            return f"{start} Stock vLLM meets the SLO: {waits}."
        share = today.load / max(stock.load, today.load)
        where = "near the cliff" if share >= _NEAR and not stock.is_open else "clear of the cliff"
        return (
            f"{start} Stock vLLM is {where}, at {share:.0%} of its capacity"
            f"{' at most' * stock.is_open}: {waits}."
        )

    def _relief(self) -> str:
        stock, ours = self.found.today, self.found.admitting
        if not (ours and beats(ours.goodput, stock.goodput)):
            return ""
        return (
            f" It answers {figure(stock.goodput, 2)} turns a minute within "
            f"{duration(self.slo_ttft)}, where wakman with admission would answer "
            f"{figure(ours.goodput, 2)}."
        )

    def _amount(self, load: float) -> str:
        if self.found.by_users:
            return f"{figure(load)} user{'s' * (load != 1)}"
        share = load / self.found.today.load
        return f"{figure(100 * share)}% of today's load"

    def _cells(self, sizing: Sizing) -> list[str]:
        return [self.share(sizing).removesuffix(" of today's load"), _count(sizing)]

    def _both(self, stock: list[str], ours: list[str]) -> list[str]:
        return stock + ours * (self.found.best != STOCK)

    def _change(self, setup: Setup) -> str:
        today = self.found.today.setup
        if setup.cache_tokens != today.cache_tokens:
            return "twice the GPU pool"
        if not setup.cpu_tokens:
            return "no CPU tier" + " (today)" * (setup == today)
        amount = f"{setup.cpu_tokens:,} tokens"
        if self.cpu_token_bytes:
            amount = f"{self._gib(setup)} GiB"
        return f"a CPU tier of {amount}" + " (today)" * (setup == today)

    def _gib(self, setup: Setup) -> str:
        each = self.cpu_token_bytes
        return figure(setup.cpu_tokens * each / 2**30) if each else "GIB"

    def _is_fleet(self, sizing: Sizing) -> bool:
        return self.found.today.replicas > 1 or bool(sizing.fewest and sizing.fewest.replicas > 1)

    def _serve(self, setup: Setup, way: str, sizing: Sizing) -> str:
        words = ["vllm", "serve", printable(self.model), *self.options]
        words += ["--scheduler-cls", SCHEDULER] * (way != STOCK)
        words += ["--kv-offloading-size", self._gib(setup).replace(",", "")] * bool(
            setup.cpu_tokens
        )
        if self._is_fleet(sizing) and self._router_name == "cache_aware":
            words.append("--enable-scale-out")
        variables = f"WAKMAN_ARMS=serving WAKMAN_MAX_HOLD={self.max_hold:g} " * (way == ADMISSION)
        return variables + shlex.join(words)


def _at_capacity(trial: Trial | None) -> list[str]:
    if trial is None:
        return ["-"] * 3
    turns = figure(trial.turns_a_minute / trial.replicas)
    return [turns, f"{trial.hit_rate:.0%}", duration(trial.ttft_p99)]


def _count(sizing: Sizing, unit: bool = False) -> str:
    if not (sizing.most or sizing.fewest or len({each.replicas for each in sizing.trials}) > 1):
        return "an unknown number of replicas" if unit else "-"
    count = (sizing.fewest or max(sizing.trials, key=lambda trial: trial.replicas)).replicas
    return "over " * (not sizing.fewest) + str(count) + f" replica{'s' * (count > 1)}" * unit


def _gain(sizing: Sizing, stock: Sizing, of: str = " what stock does today") -> str:
    if not stock.load:
        return "some load, where stock today carries none"
    return f"{'at least ' * sizing.is_open}{figure(sizing.load / stock.load, 2)} times{of}"
