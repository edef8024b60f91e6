"""Puts a plan into the tables, notes and commands that the terminal and the page share."""

from collections.abc import Sequence
from dataclasses import dataclass

from wakman.advisor.plan.answer import Answer
from wakman.advisor.plan.capacity import Setup, Sizing, Trial, best_released
from wakman.advisor.plan.terms import printed, replicas_of
from wakman.advisor.serve_line import serve_line
from wakman.advisor.terms import ADMISSION, NAMES, STOCK
from wakman.display.plain_text import printable
from wakman.display.table import Table
from wakman.display.wording import duration, figure, size
from wakman.traffic.fleet import FIXED_TIES, SPREAD_TIES

_ROUTER_POLICIES = {"sticky": "consistent_hash", FIXED_TIES: "cache_aware"}


@dataclass(frozen=True)
class PlanText(Answer):
    model: str = "MODEL"
    assumptions: Sequence[str] = ()
    check: str = ""
    """This command runs the recommended set-up at its capacity."""
    options: Sequence[str] = ()
    """These are vLLM's own, for each line that starts a server."""

    def text(self) -> str:
        return printed(self.paragraphs(), self.tables(), self.notes(), self.lines())

    def tables(self) -> list[Table]:
        tables = self._capacity(), self._at_today(), self._memories(), self._routers()
        return [table for table in (*tables, self._doubts()) if table.rows]

    def lines(self) -> list[tuple[str, str]]:
        """Return each command to paste, after what it is for."""
        found, base = self.found, self.found.base
        unknown = " (give model=PATH for the tier's size in GiB)" * (not self.terms.cpu_token_bytes)
        first = base._replace(way=found.way)
        lines = [(f"On today's memory{unknown * bool(base.cpu_tokens)}", self._serve(first))]
        memory = found.memory
        if memory and found.is_advised(memory) and memory.cache_tokens == base.cache_tokens:
            if found.sizings[ours := memory._replace(way=found.best)].pays(found.sizings[memory]):
                memory = ours
            lines.append((f"With {self.terms.memory(memory, base)}{unknown}", self._serve(memory)))
        if self._is_fleet(first):
            purpose, policy = "The router", _ROUTER_POLICIES.get(self._router, self._router)
            if found.routers[self._router].replicas != found.stock.replicas:
                purpose += f", behind which stock needs {replicas_of(found.routers[self._router])}"
            if policy in ("consistent_hash", "sticky_least_loaded"):
                purpose += ", if each request has its conversation's id as x-session-id"
            lines.append((purpose, f"vllm-router --policy {policy} --worker-urls URL ..."))
        if self.check:
            lines.append(("To run the first in the simulator, at its capacity", self.check))
        return lines

    def notes(self) -> list[str]:
        found, today = self.found, self.found.today
        notes = [
            f"The model is {'not named' if self.model == 'MODEL' else printable(self.model)}, "
            f"and a replica's pool is {size(today.setup.cache_tokens, self.terms.token_bytes)}.",
            *self.assumptions,
        ]
        if found.routers:
            notes.append(
                f"{SPREAD_TIES} spreads new prompts over replicas that are equally busy. That "
                f"policy of vllm-router 0.1.17 does not, and is {FIXED_TIES} here."
            )
        if today.rejected:
            share = figure(100 * today.rejected, 2)
            notes.append(f"{share}% of the requests are too large for the pool, and miss the SLO.")
        if found.best == ADMISSION:
            notes.append("Beside other memory and what is not known, wakman runs with admission.")
        return notes

    def _capacity(self) -> Table:
        rows = [
            [NAMES[way], *self._cells(sizing), *_at_capacity(sizing.most)]
            for way, sizing in self.found.ways.items()
        ]
        header = ["", "a replica carries", "replicas needed", "turns a minute", "hit rate"]
        return Table([*header, "slowest 1% wait"], rows, "Capacity on today's memory")

    def _at_today(self) -> Table:
        rows = [
            [
                *(NAMES[way], figure(trial.turns_a_minute), figure(trial.goodput)),
                *(duration(trial.ttft), duration(trial.ttft_p99)),
            ]
            for way, (*_, trial) in self.found.curves.items()
        ]
        header = ["", "turns a minute", f"within {duration(self.terms.slo_ttft)}"]
        header += [f"slowest {100 - self.terms.percentile}% wait", "slowest 1% wait"]
        count = self.found.today.replicas
        fleet = f"{count} replicas" if count > 1 else "one replica"
        return Table(header, rows, f"Under all of today's load, on {fleet}")

    def _memories(self) -> Table:
        found = self.found
        ways = dict.fromkeys((STOCK, found.best))
        rows = [
            [self.terms.memory(setup, found.base)]
            + [cell for way in ways for cell in self._cells(found.sizings[setup._replace(way=way)])]
            for setup in [found.base, *found.memories]
        ]
        header = ["stock carries", "and needs", "wakman carries", "and needs"][: 2 * len(ways)]
        return Table(["each replica has", *header], rows, "What other memory would change")

    def _routers(self) -> Table:
        today = self.found.today.setup.router if self.knows_router else None
        rows = [
            [
                *(name + " (today's)" * (name == today), replicas_of(sizing)),
                f"{sizing.fewest.hit_rate:.0%}" if sizing.fewest else "-",
            ]
            for name, sizing in self.found.routers.items()
        ]
        return Table(["router", "stock needs", "and hits"], rows, "The replicas for each router")

    def _doubts(self) -> Table:
        found = self.found
        setups = [found.base, *found.contenders()]
        header = [
            NAMES[setup.way].partition(" ")[0]
            + f", with {self.terms.memory(setup, found.base)}" * (setup[1:] != found.base[1:])
            for setup in setups
        ]
        cases = {self.terms.unknown(doubt).case: each for doubt, each in found.doubts.items()}
        rows = [
            [case, *(self.terms.share(sizings[setup], True) for setup in setups)]
            for case, sizings in ({"all as above": found.sizings} | cases if cases else {}).items()
        ]
        return Table(["with", *header], rows, "What a replica carries, within what is not known")

    def _cells(self, sizing: Sizing) -> list[str]:
        return [self.terms.share(sizing, True), replicas_of(sizing)]

    @property
    def _router(self) -> str:
        """The router to paste. vllm-router 0.1.17 has no `cache_aware` that spreads its ties."""
        name = self.found.base.router
        return best_released(self.found.routers) if name == SPREAD_TIES else name

    def _is_fleet(self, setup: Setup) -> bool:
        needs_more = self.found.today.replicas > 1 or self.found.sizings[setup].replicas > 1
        return bool(self.found.routers) and needs_more

    def _serve(self, setup: Setup) -> str:
        words = list(self.options)
        if setup.cpu_tokens:
            words += ["--kv-offloading-size", self.terms.gib(setup).replace(",", "")]
        if self._is_fleet(setup) and self.found.base.router in (SPREAD_TIES, FIXED_TIES):
            words.append("--enable-scale-out")
        return serve_line(self.model, words, setup.way, max_hold=self.terms.max_hold)


def _at_capacity(trial: Trial | None) -> list[str]:
    if trial is None:
        return ["-"] * 3
    turns = figure(trial.turns_a_minute / trial.replicas)
    return [turns, f"{trial.hit_rate:.0%}", duration(trial.ttft_p99)]
