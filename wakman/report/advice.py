"""Puts an analysis into the words and tables that the terminal and the page share."""

import shlex
import textwrap
from dataclasses import dataclass

import numpy as np

from wakman.report.plain_text import printable
from wakman.report.tables import PREFILL_SAVED, Table
from wakman.report.wording import duration, figure, size
from wakman.runs.analysis import Analysis, Subset
from wakman.runs.tables import to_csv
from wakman.traffic.generating.workload import KINDS
from wakman.traffic.prefill import Prefill
from wakman.traffic.trace import REPLIES

_COLUMNS = (
    *("replies", "agent", "cache_tokens", "prompt_tokens", "hit_tokens", "hit_rate"),
    *("switches", "rejected", *Prefill._fields),
)
_HOUR, _DAY = 3600, 86_400
_MIN_SPAN_SECONDS = 600
_LONG_WAIT = 5.0
_MAX_LABEL_LENGTH, _MAX_GROUPS = 60, 12
_WIDTH = 100
_PLAN = "For capacity at an SLO, a CPU tier or a fleet, run `wakman plan` on this trace."


@dataclass(frozen=True)
class AnalysisText:
    analysis: Analysis
    model: str = "MODEL"
    token_bytes: float | None = None
    prefill_rate: float | None = None
    """One GPU prefills this many tokens a second."""
    pool_is_assumed: bool = False
    costs: str | None = None
    """In batched timing, this names the costs that gave the times."""
    obstacle: str = ""
    """This says why a server would leave the model stock, if it would."""
    has_clock: bool = True
    """Without one, the trace's span is made up, so no figure is given against it."""

    def overload(self) -> str:
        """Return what must be said first of a batching engine that cannot keep up, or nothing."""
        if not (self.costs and self.analysis.median_wait > _LONG_WAIT):
            return ""
        return (
            f"Overloaded: under LRU, half the requests wait {duration(self.analysis.median_wait)} "
            "to be admitted, for blocks or for compute. These are a saturated server's hit rates."
        )

    def verdict(self) -> str:
        found = self.analysis
        name, lru, ours = found.contender, found.rate("lru"), found.rate(found.contender)
        if self.obstacle:
            return f"wakman leaves this model stock, because {self.obstacle}. LRU hits {lru:.1%}."
        change = f"from {lru:.1%} to {ours:.1%} ({_points(found.gain())} points)"
        if found.recommended != "lru":
            return f"Run {name}. It lifts the hit rate {change}."
        if found.is_worthwhile:
            return f"Keep LRU. {name} lifts the hit rate {change}, but has the worse worst case."
        return f"Keep LRU: it is already as good. {name} would take the hit rate {change}."

    def command(self) -> str:
        words = ["vllm", "serve", printable(self.model)]
        if (name := self.analysis.recommended) == "lru":
            return shlex.join(words)
        selector = "" if name == "auto" else f"WAKMAN_SELECTOR={name} "
        return selector + shlex.join([*words, "--scheduler-cls", "wakman.vllm.Scheduler"])

    def savings(self) -> list[str]:
        if self.obstacle:
            return ["The other policies' figures would hold only once that is no longer so."]
        return [*self._tokens_saved(), self._modelled_prefill(), *self._default(), _PLAN]

    def _default(self) -> list[str]:
        """Return the figure of `auto` at its worst, since that is what the bare flag runs."""
        found = self.analysis
        if found.contender == "auto":
            return []
        ways = [case.replies for case in found.outcomes if case[:2] == ("auto", 1.0)]
        rates = [(found.rate("lru", 1.0, way), found.rate("auto", 1.0, way)) for way in ways]
        lru, auto = min(rates, key=lambda pair: pair[1] - pair[0])
        return [
            f"The default, auto, would take the hit rate from {lru:.1%} to {auto:.1%} "
            f"({_points(auto - lru)} points{', a loss' * (auto < lru)})."
        ]

    def _tokens_saved(self) -> list[str]:
        found = self.analysis
        saved, span = found.saved_tokens(), float(found.arrival.max())
        if saved <= 0:
            doubled = found.rate("lru", 2)
            return [
                f"It would save no tokens of prefill. With twice the pool, LRU hits {doubled:.1%}."
            ]
        prefilled = int(found.prompt_tokens.sum()) - found.outcome("lru").hit_tokens
        verb = "would save" if found.recommended == "lru" else "saves"
        stretch = duration(span) if self.has_clock else "log"
        lines = [
            f"{found.contender} {verb} {saved:,} tokens of prefill in this {stretch}, "
            f"which is {saved / prefilled:.1%} of what LRU prefills."
        ]
        if (scale := found.matching_scale) is None:
            lines.append("LRU would not match that with any pool.")
        else:
            tokens = round(scale * found.outcome("lru").cache_tokens)
            lines.append(
                f"To match that, LRU needs {scale:.2f} times the pool: {self.size(tokens)}."
            )
        if self.prefill_rate is None:
            return [*lines, "For GPU-hours, add prefill_rate=N: one GPU's tokens a second."]
        hours = saved / self.prefill_rate / _HOUR
        is_long = self.has_clock and span >= _MIN_SPAN_SECONDS
        daily = f", or {figure(hours * _DAY / span)} a day" if is_long else ""
        rate = f"{self.prefill_rate:,.10g} tokens a second"
        return [*lines, f"At {rate} that is {figure(hours)} GPU-hours{daily}."]

    def caveats(self) -> list[str]:
        found = self.analysis
        own = found.outcome("lru")
        pools = f", over {found.replicas} recordings" if found.replicas > 1 else ""
        lines = [f"The pool is {self.size(own.cache_tokens)}{pools}."]
        if self.pool_is_assumed:
            lines[0] += (
                " That is assumed, and the answer depends on it: give yours as cache.tokens, or "
                "with a model as cache.gib_per_gpu."
            )
        if all(("lru", 1.0, way) in found.outcomes for way in REPLIES):
            intact, rewritten = (_points(found.gain(replies=way)) for way in REPLIES)
            lines.append(
                f"The trace does not show whether replies return intact. The gain is {intact} "
                f"points if they do and {rewritten} if not, and the smaller is quoted."
            )
        if found.live_hit_tokens is not None:
            live = found.live_hit_tokens / found.prompt_tokens.sum()
            lines.append(f"The server itself hit {live:.1%}, on the pool and policy that it had.")
        lines += [
            f'By {group.field}, "{_label(group)}" fares worst against '
            f"LRU: from {group.lru_rate:.1%} to {group.rate:.1%} "
            f"({_points(group.rate - group.lru_rate)} points) on {group.requests:,} requests."
            for group, *_ in found.groups().values()
        ]
        if own.rejected:
            lines.append(
                f"{own.rejected:,} requests are too large for the pool, and count as misses."
            )
        if self.costs:
            lines.append(f"Times are modelled, not measured: timing.costs={printable(self.costs)}.")
        elif found.median_wait > _LONG_WAIT:
            lines.append(
                f"This pool cannot keep up: half the requests wait {duration(found.median_wait)} "
                "for blocks. If several servers shared the traffic, tell `wakman plan` how many."
            )
        if found.arrival.max() < _MIN_SPAN_SECONDS:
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

    def kinds(self) -> Table:
        found, rows = self.analysis, []
        shares = found.drift()[1]
        for kind, name in enumerate(KINDS):
            among, seconds = found.kinds.kinds == kind, found.return_seconds(kind)
            tokens = found.prompt_tokens[among].sum() / found.prompt_tokens.sum()
            row = [name, f"{among.mean():.0%}"]
            row += [f"{shares[:, kind].min():.0%} to {shares[:, kind].max():.0%}", f"{tokens:.0%}"]
            for agent in ("lru", found.contender):
                row.append(f"{found.rate_among(agent, among):.1%}" if among.any() else "-")
            for rank in (50, 90):
                row.append(duration(float(np.percentile(seconds, rank))) if len(seconds) else "-")
            rows.append(row)
        header = ["type", "requests", "over time", "tokens", "lru hits", f"{found.contender} hits"]
        return Table([*header, "median return", "90% return by"], rows, "Types of traffic")

    def groups(self) -> list[Table]:
        tables, contender = [], self.analysis.contender
        for field, groups in self.analysis.groups().items():
            rows = [
                [
                    *(_label(group), f"{group.requests:,}"),
                    *(f"{group.lru_rate:.1%}", f"{group.rate:.1%}"),
                    _points(group.rate - group.lru_rate),
                ]
                for group in groups[:_MAX_GROUPS]
            ]
            part = f"the {len(rows)} of {len(groups):,} that gain least"
            title = f"By {field}: {part if len(groups) > len(rows) else 'the least gain first'}"
            header = [field, "requests", "lru hits", f"{contender} hits", "gain on LRU"]
            tables.append(Table(header, rows, title))
        return tables

    def curve(self) -> Table:
        found, rows = self.analysis, []
        bounds = ["belady"] if ("belady", 1.0, found.replies) in found.outcomes else []
        for scale in found.scales:
            best = found.best_fixed(scale)
            lru, fixed, *others = (
                f"{found.rate(agent, scale):.1%}" for agent in ("lru", best, "auto", *bounds)
            )
            size = self.size(found.outcome("lru", scale).cache_tokens)
            size += " *" if scale == 1 else ""
            rows.append([size, lru, f"{best} {fixed}", *others, f"{found.rate('infinite'):.1%}"])
        header = ["pool (* is yours)", "lru", "best fixed", "auto", *bounds, "infinite"]
        return Table(header, rows, "Hit rate against pool size")

    def choices(self) -> Table:
        found = self.analysis
        rows = [
            [
                agent,
                f"{found.rate(agent):.1%}",
                figure(found.outcome(agent).prefill.prefill_seconds_saved),
                _points(found.rate(agent) - found.rate("lru")),
                f"{100 * found.regrets[agent]:.2f}",
            ]
            for agent in sorted(found.regrets, key=found.regrets.__getitem__)
        ]
        header = ["choice", "hit rate", PREFILL_SAVED, "gain on LRU", "behind the best, at worst"]
        return Table(header, rows, "Every choice, by its worst case from half to twice the pool")

    def size(self, tokens: int) -> str:
        return size(tokens, self.token_bytes)

    def text(self) -> str:
        """Return the text for a terminal. The answer comes last, where it stays in sight."""
        shown = (self.kinds(), *self.groups(), self.curve(), self.choices())
        parts = [f"{table.title}\n{table.text()}" for table in shown]
        if overload := self.overload():
            parts.insert(0, textwrap.fill(overload, _WIDTH))
        for lines in (self.caveats(), [self.verdict(), *self.savings()]):
            parts.append("\n".join(textwrap.fill(line, _WIDTH) for line in lines))
        return "\n\n".join([*parts, f"    {self.command()}\n"])

    def csv(self) -> str:
        found = self.analysis
        total = {"prompt_tokens": int(found.prompt_tokens.sum())}
        rows = (
            {**case._asdict(), **outcome._asdict(), **outcome.prefill._asdict(), **total}
            | {"hit_rate": found.rate(*case)}
            for case, outcome in sorted(found.outcomes.items(), key=lambda item: item[0][::-1])
        )
        return to_csv(_COLUMNS, rows)

    def _modelled_prefill(self) -> str:
        name = self.analysis.contender
        lru, ours = (self.analysis.outcome(agent).prefill for agent in ("lru", name))
        return (
            f"Of {figure(sum(lru))} s of modelled prefill, LRU saves "
            f"{figure(lru.prefill_seconds_saved)} s and {name} "
            f"{figure(ours.prefill_seconds_saved)} s, "
            f"with the costs {printable(self.costs or 'reference')}."
        )


def _label(group: Subset) -> str:
    return printable(group.name[:_MAX_LABEL_LENGTH])


def _points(difference: float) -> str:
    return f"{100 * difference:+z.2f}"
