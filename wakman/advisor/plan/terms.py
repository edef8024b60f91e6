"""The words in which a plan names its ways, loads, memories and doubts."""

import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from wakman.advisor.plan.capacity import Doubt, Setup, Sizing, Trial
from wakman.advisor.terms import (
    CALIBRATE,
    UNKNOWNS,
    Unknown,
)
from wakman.display.rows import rows_csv
from wakman.display.table import Table
from wakman.display.wording import duration, figure

_WIDTH = 100


@dataclass(frozen=True)
class Terms:
    """These are what the user asked, and what is known of the model."""

    slo_ttft: float
    percentile: int
    max_hold: float | str
    load: float
    """This is today's: a number of users, or else a `load.scale`."""
    by_users: bool
    token_bytes: float | None = None
    cpu_token_bytes: float | None = None

    def slo(self) -> str:
        return (
            f"The SLO is that {self.percentile}% of turns get their first token within "
            f"{duration(self.slo_ttft)}."
        )

    def share(self, sizing: Sizing, is_short: bool = False) -> str:
        """Return what one replica carries."""
        if not sizing.most:
            return "no load"
        load, least = sizing.load / sizing.most.replicas, "at least " * sizing.is_open
        if self.by_users:
            return f"{least}{figure(load)} user{'s' * (load != 1)}"
        return f"{least}{figure(100 * load / self.load)}%" + " of today's load" * (not is_short)

    def memory(self, setup: Setup, today: Setup) -> str:
        if setup.cache_tokens != today.cache_tokens:
            return "twice the GPU pool"
        mark = " (today)" * (setup.cpu_tokens == today.cpu_tokens)
        if not setup.cpu_tokens:
            return f"no CPU tier{mark}"
        amount = (
            f"{self.gib(setup)} GiB" if self.cpu_token_bytes else f"{setup.cpu_tokens:,} tokens"
        )
        return f"a CPU tier of {amount}{mark}"

    def gib(self, setup: Setup) -> str:
        each = self.cpu_token_bytes
        return figure(setup.cpu_tokens * each / 2**30) if each else "GIB"

    def unknown(self, doubt: Doubt) -> Unknown:
        if doubt.name:
            return UNKNOWNS[doubt.name]
        side = "slower" if doubt.slowdown > 1 else "faster"
        case = f"steps {max(doubt.slowdown, 1 / doubt.slowdown) - 1:.0%} {side}"
        return Unknown("costs that are an estimate", case, CALIBRATE)

    def csv(self, trials: Iterable[Trial]) -> str:
        unit, rows = "load_users" if self.by_users else "load_scale", []
        for trial in trials:
            setup, replicas, load, meets_slo, ttft, *_ = trial
            row: dict[str, Any] = {**setup._asdict(), "replicas": replicas, unit: load}
            if not setup.doubt:
                del row["doubt"]
            row |= {"meets_slo": int(meets_slo), f"ttft_p{self.percentile}": ttft}
            rows.append(row | {name: getattr(trial, name) for name in Trial._fields[5:]})
        return rows_csv(rows)


def replicas_of(sizing: Sizing, unit: bool = False) -> str:
    if not (sizing.most or sizing.fewest or len({each.replicas for each in sizing.trials}) > 1):
        return "an unknown number of replicas" if unit else "-"
    count = (sizing.fewest or max(sizing.trials, key=lambda trial: trial.replicas)).replicas
    return "over " * (not sizing.fewest) + str(count) + f" replica{'s' * (count > 1)}" * unit


def printed(
    answer: Sequence[str],
    tables: Sequence[Table],
    notes: Sequence[str],
    lines: Sequence[tuple[str, str]] = (),
) -> str:
    """Lay a plan out for the terminal."""
    bullets = (textwrap.fill(f"- {note}", _WIDTH, subsequent_indent="  ") for note in notes)
    parts = [textwrap.fill(paragraph, _WIDTH) for paragraph in answer]
    parts += [f"{table.title}\n{table.text()}" for table in tables]
    parts.append("\n".join(["Notes", *bullets]))
    pasted = (f"{textwrap.fill(purpose, _WIDTH)}:\n    {command}" for purpose, command in lines)
    return "\n\n".join(filter(None, [*parts, "\n".join(pasted)]))
