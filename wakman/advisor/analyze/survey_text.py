"""Puts into words and tables what holds of some traffic on any pool, and gives no verdict."""

import textwrap
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np

from wakman.advisor.analyze.findings import Survey
from wakman.display.rows import to_csv
from wakman.display.table import Table
from wakman.display.wording import duration, figure, size
from wakman.traffic.generating.workload import KINDS
from wakman.traffic.prefill import Prefill

MIN_SPAN_SECONDS = 600

_COLUMNS = (
    *("replies", "agent", "cache_tokens", "prompt_tokens", "hit_tokens", "hit_rate"),
    *("switches", "rejected", *Prefill._fields),
)
_WIDTH = 100
_MIN_RATE_SECONDS = 30  # A shorter log is a burst, and has no rate.
_NO_REUSE, _MUCH_LOST, _POINTS_LOST = 0.005, 0.2, 0.02

Found_co = TypeVar("Found_co", bound=Survey, covariant=True)


@dataclass(frozen=True)
class SurveyText(Generic[Found_co]):
    found: Found_co
    token_bytes: float | None = None
    costs: str = ""
    """These sentences say where the costs come from. With none, no time is modelled."""
    obstacle: str = ""
    """This says why a server would leave the model stock, if it would."""
    open_clock: str = ""
    """This says what the log's span rests on, if that is a guess. Then no rate is given."""

    def headline(self) -> str:
        """Return what must be said before any table, or nothing."""
        return ""

    def answer(self) -> list[str]:
        """Return the paragraphs that end the terminal's text and open the page."""
        ways = "cache.tokens=N or cache.blocks=N, or with model=PATH as cache.gib_per_gpu=X"
        ask = (
            "What to run depends on the pool, and none was given, so this is the curve over sizes. "
            f"For a verdict, give one replica's pool as {ways} and cache.tensor_parallel_size=N. "
            "A recording tells its own."
        )
        left = f"wakman leaves this model stock, because {self.obstacle}." * bool(self.obstacle)
        return list(filter(None, [ask, left, self.cause(), self._load_by_pool()]))

    def command(self) -> str | None:
        return None

    def details(self) -> list[str]:
        return []

    def tables(self) -> list[Table]:
        return [self.kinds(), self.curve()]

    def facts(self) -> dict[str, Any]:
        """Return what `run.json` says of the analysis."""
        found = self.found
        facts = {"recommended": None, "serve": self.command(), "cache_tokens": None}
        return facts | {"replies": found.replies, "block_size": found.block_size}

    def cause(self) -> str:
        """Return why no pool or policy can hit much, if the traffic or the layout is the cause."""
        found, reuse = self.found, self.found.reuse
        total, most = int(found.prompt_tokens.sum()), found.rate("infinite")
        shared, lost = reuse.tokens / total, reuse.tokens / total - most
        if shared < _NO_REUSE:
            return (
                f"The prompts share next to nothing: {shared:.1%} of their tokens repeat an "
                f"earlier prefix, as far as blocks of {reuse.block_size:,} tokens show. So no "
                "pool or policy can hit more."
            )
        if most >= _NO_REUSE and (lost < _POINTS_LOST or lost < _MUCH_LOST * shared):
            return ""
        limit = f"No pool or policy can hit more than {most:.1%}"
        of = f"In the log's blocks of {reuse.block_size:,}, {shared:.1%} of the tokens repeat."
        if (reuse.tokens - reuse.whole_block_tokens) / total < lost / 2:
            return (
                f"{limit}, because of the model's layout: a hit must end where its windows or "
                f"states were kept. {of}"
            )
        block, typical = f"{found.block_size:,}", f"{reuse.typical_tokens:,}"
        if reuse.typical_tokens < found.block_size:
            return (
                f"{limit}, because the {typical} shared tokens are under one block of {block}. {of}"
            )
        return (
            f"{limit}, because a hit is rounded down to whole blocks of {block} tokens, and a "
            f"typical shared prefix has {typical}. {of}"
        )

    def caveats(self) -> list[str]:
        found, lines = self.found, []
        if (turns := found.stated_turns) is not None:
            fewest, most = int(turns.min()), int(turns.max())
            each = f"{fewest:,} to " * (fewest < most) + f"{most:,} turn{'s' * (most > 1)}"
            lines.append(
                f"The log states {len(turns):,} conversation{'s' * (len(turns) > 1)} of {each}."
            )
        lines += self._own_caveats()
        if self.costs:
            lines.append(self.costs)
        if found.arrival.max() < MIN_SPAN_SECONDS:
            lines.append("The trace is short, so its cold start weighs on every figure.")
        if found.stride > 1:
            lines.append(
                f"For speed, every {found.stride} blocks were replayed as one, which lowers the "
                "hit rates a little. exact=true replays each."
            )
        if found.long_step:
            lines.append(
                f"The trace is sparse, so for speed auto chose only every "
                f"{duration(found.long_step)}. exact=true keeps its own pace."
            )
        return lines

    def kinds(self, *agents: str) -> Table:
        found, rows = self.found, []
        shares = found.drift()[1]
        for kind, name in enumerate(KINDS):
            among, seconds = found.kinds.kinds == kind, found.return_seconds(kind)
            tokens = found.prompt_tokens[among].sum() / found.prompt_tokens.sum()
            row = [name, f"{among.mean():.0%}"]
            row += [f"{shares[:, kind].min():.0%} to {shares[:, kind].max():.0%}", f"{tokens:.0%}"]
            for agent in agents:
                row.append(f"{found.rate_among(agent, among):.1%}" if among.any() else "-")
            for rank in (50, 90):
                row.append(duration(float(np.percentile(seconds, rank))) if len(seconds) else "-")
            rows.append(row)
        header = ["type", "requests", "over time", "tokens", *(f"{name} hits" for name in agents)]
        return Table([*header, "median return", "90% return by"], rows, "Types of traffic")

    def curve(self) -> Table:
        found, rows = self.found, []
        bounds = ["belady"] if ("belady", 1.0, found.replies) in found.outcomes else []
        for scale in found.scales:
            best = found.best_fixed(scale)
            lru, fixed, *others = (
                f"{found.rate(agent, scale):.1%}" for agent in ("lru", best, "auto", *bounds)
            )
            size = self.size(found.outcome("lru", scale).cache_tokens)
            rows.append([size, lru, f"{best} {fixed}", *others, f"{found.rate('infinite'):.1%}"])
        header = ["pool", "lru", "best fixed", "auto", *bounds, "infinite"]
        return Table(header, rows, "Hit rate against pool size")

    def size(self, tokens: int) -> str:
        return size(tokens, self.token_bytes)

    def text(self) -> str:
        """Return the text for a terminal. The answer comes last, where it stays in sight."""
        parts = [_filled([self.headline()])]
        parts += [f"{table.title}\n{table.text()}" for table in self.tables()]
        parts += map(_filled, [self.caveats(), *self._ending()])
        command = f"    {self.command()}" if self.command() else ""
        return "\n\n".join(filter(None, [*parts, command])) + "\n"

    def csv(self) -> str:
        found = self.found
        total: dict[str, Any] = {"prompt_tokens": int(found.prompt_tokens.sum())}
        total |= {} if self.costs else dict.fromkeys(Prefill._fields)
        rows = (
            {**case._asdict(), **outcome._asdict(), **outcome.prefill._asdict(), **total}
            | {"hit_rate": found.rate(*case)}
            for case, outcome in sorted(found.outcomes.items(), key=lambda item: item[0][::-1])
        )
        return to_csv(_COLUMNS, rows)

    def _ending(self) -> list[list[str]]:
        return [self.answer()]

    def _own_caveats(self) -> list[str]:
        found = self.found
        if len({case.replies for case in found.outcomes}) == 1:
            return []
        return [
            "The trace does not show whether replies return intact. The curve is for "
            f"replies={found.replies}, under which auto gains no more than under the other."
        ]

    def _load_by_pool(self) -> str:
        found = self.found
        if self.open_clock or (span := float(np.ptp(found.arrival))) < _MIN_RATE_SECONDS:
            return ""
        outcomes = [found.outcome("lru", scale) for scale in found.scales]
        if not self.costs:
            total = int(found.prompt_tokens.sum())
            most, least = (total - each.hit_tokens for each in (outcomes[0], outcomes[-1]))
            again = (found.outcome("infinite").hit_tokens - outcomes[0].hit_tokens) / most
            return (
                f"To keep up on the smallest of these pools, a replica under LRU must prefill "
                f"{figure(most / span)} tokens a second, of which {again:.0%} is recomputation, "
                f"and on the largest {figure(least / span)}. To learn whether it keeps up, and "
                "what admission would do, give the pool, and timing.costs or model=PATH with "
                "gpu=NAME."
            )
        if not (short := [each for each in outcomes if each.prefill.prefill_seconds > span]):
            return ""
        return (
            "One replica is overloaded with any of these pools up to "
            f"{self.size(short[-1].cache_tokens)}: there LRU needs "
            f"{figure(short[-1].prefill.prefill_seconds)} s of prefill, in a log of "
            f"{figure(span)} s. Give the pool to see what admission would do."
        )


def _filled(lines: Iterable[str]) -> str:
    return "\n".join(textwrap.fill(line, _WIDTH, break_on_hyphens=False) for line in lines if line)
