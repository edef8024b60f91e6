"""Puts the analysis of one pool into the words and tables that the terminal and the page share."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from wakman.advisor.analyze.findings import Analysis, Subset
from wakman.advisor.analyze.overload_text import OverloadText
from wakman.advisor.analyze.survey_text import MIN_SPAN_SECONDS, SurveyText
from wakman.advisor.serve_line import serve_line
from wakman.advisor.terms import ADMISSION, EVICTION, STOCK
from wakman.display.plain_text import printable
from wakman.display.table import Table
from wakman.display.wording import duration, figure
from wakman.experiments.report.tables import PREFILL_SAVED

_HOUR, _DAY = 3600, 86_400
_LONG_WAIT = 5.0
_MAX_LABEL_LENGTH, _MAX_GROUPS = 60, 12
_NEARLY_ALL = 0.005
_PLAN = "For capacity at an SLO, a CPU tier or a fleet, run `wakman plan` on this trace."


@dataclass(frozen=True)
class AnalysisText(SurveyText[Analysis]):
    model: str = "MODEL"
    prefill_rate: float | None = None
    """One GPU prefills this many tokens a second."""
    costs_name: str = ""
    load: OverloadText | None = None
    """There is no load to speak of where the log's clock is open, or replicas are merged."""
    options: Sequence[str] = ()
    """These are vLLM's own, for the line to paste."""

    @property
    def overload(self) -> OverloadText | None:
        return self.load if self.load and self.load.leads else None

    @property
    def admits(self) -> bool:
        return bool(self.load and self.load.advises_admission)

    @property
    def recommended(self) -> str | None:
        if self.load and self.load.would_admit:
            return "auto" if self.admits else None
        return "lru" if self.obstacle else self.found.recommended

    def headline(self) -> str:
        return self.overload.diagnosis() if self.overload else ""

    def answer(self) -> list[str]:
        if not self.overload:
            return [self.verdict()]
        return [self.overload.advice()]

    def details(self) -> list[str]:
        return [self.verdict()] * bool(self.overload) + self.savings()

    def verdict(self) -> str:
        """Return what eviction does, and unless admission is the advice, which to run."""
        found = self.found
        name, lru, ours = found.contender, found.rate("lru"), found.rate(found.contender)
        if self.obstacle:
            return f"wakman leaves this model stock, because {self.obstacle}. LRU hits {lru:.1%}."
        change = f"from {lru:.1%} to {ours:.1%} ({_points(found.gain())} points)"
        if self.load and self.load.would_admit:
            return f"By eviction alone, at the log's pace, {name} would take the hit rate {change}."
        if doubt := next((each for each in found.doubts if each.overturns), None):
            return (
                f"What to run depends on what the log does not tell. {name} takes the hit rate "
                f"{change}, but {_points(doubt.gain)} points with {doubt.setting}. "
                f"For a verdict, {doubt.remedy}."
            )
        if found.recommended != "lru":
            pace = " on a server that keeps up" * bool(self.overload)
            return f"Run {name}. It lifts the hit rate {change}{pace}."
        if found.is_worthwhile:
            return f"Keep LRU. {name} lifts the hit rate {change}, but has the worse worst case."
        if cause := self._cause_of_no_gain():
            return f"LRU hits {lru:.1%}, and another policy would not help. {cause}"
        return f"Keep LRU: it is already as good. {name} would take the hit rate {change}."

    def command(self) -> str | None:
        if (name := self.recommended) is None:
            return None
        way = STOCK if name == "lru" else ADMISSION if self.admits else EVICTION
        return serve_line(self.model, self.options, way, name)

    def facts(self) -> dict[str, Any]:
        found, load = self.found, self.load
        served = load.check.served if load else {}
        return super().facts() | {
            "recommended": self.recommended,
            "cache_tokens": found.outcome("lru").cache_tokens,
            "overloaded": load.is_overloaded if load else None,
            "admission": self.admits,
            "served": {way: each._asdict() for way, each in served.items()},
            "forecasts": found.learned().scores,
        }

    def tables(self) -> list[Table]:
        served = self.load.table() if self.load else None
        return [self.kinds(), *self.groups(), self.curve(), self.choices(), *filter(None, [served])]

    def savings(self) -> list[str]:
        if self.obstacle:
            return ["The other policies' figures would hold only once that is no longer so."]
        if self._is_mostly_rejected():
            return []
        if self.recommended is None:
            return [] if self.overload else [self._load_line()]
        lines = []
        if self.found.is_worthwhile or not self._cause_of_no_gain():
            lines = [*self._tokens_saved(), *self._default()]
        lines += [self._modelled_prefill()] if self.costs else []
        return lines if self.overload else [*lines, self._load_line(), _PLAN]

    def _ending(self) -> list[list[str]]:
        if self.overload:
            return [self.details(), self.answer()]
        return [self.answer() + self.details()]

    def _load_line(self) -> str:
        if self.load:
            return self.load.diagnosis()
        unknown = self.open_clock or "each replica's own traffic, so leave out replicas=merged"
        return f"Whether a server keeps up, and what admission would do, depends on {unknown}."

    def _is_mostly_rejected(self) -> bool:
        return 2 * self.found.outcome("lru").rejected > len(self.found.prompt_tokens)

    def _cause_of_no_gain(self) -> str:
        found, rejected = self.found, self.found.outcome("lru").rejected
        if self._is_mostly_rejected():
            return f"{rejected:,} of the {len(found.prompt_tokens):,} requests do not fit the pool."
        return self.cause() if found.rate("infinite") - found.rate("lru") < _NEARLY_ALL else ""

    def _default(self) -> list[str]:
        """Return the figure of `auto` at its worst, since that is what the bare flag runs."""
        found = self.found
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
        found = self.found
        saved, span = found.saved_tokens(), float(found.arrival.max())
        if saved <= 0:
            doubled = found.rate("lru", 2)
            return [
                f"It would save no tokens of prefill. With twice the pool, LRU hits {doubled:.1%}."
            ]
        prefilled = int(found.prompt_tokens.sum()) - found.outcome("lru").hit_tokens
        verb = "would save" if found.recommended == "lru" or self.overload else "saves"
        stretch = "log" if self.open_clock else duration(span)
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
        is_long = not self.open_clock and span >= MIN_SPAN_SECONDS
        daily = f", or {figure(hours * _DAY / span)} a day" if is_long else ""
        rate = f"{self.prefill_rate:,.10g} tokens a second"
        return [*lines, f"At {rate} that is {figure(hours)} GPU-hours{daily}."]

    def _own_caveats(self) -> list[str]:
        found = self.found
        own = found.outcome("lru")
        pools = f", over {found.replicas} recordings" if found.replicas > 1 else ""
        lines = [f"The pool is {self.size(own.cache_tokens)}{pools}."]
        if (cause := self.cause()) and cause not in self.verdict():
            lines.append(cause)
        if found.doubts and found.recommended and not (self.admits or self._cause_of_no_gain()):
            gains = (f"{_points(each.gain)} with {each.setting}" for each in found.doubts)
            lines.append(
                "The advice holds for other values of what the log does not tell. "
                f"{found.contender} gains {_points(found.gain())} points as quoted, "
                f"{', '.join(gains)}."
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
        if found.median_wait > _LONG_WAIT and not (self.costs or self.open_clock or self.overload):
            lines.append(
                "At the pace of this replay the running requests alone outgrow the pool, and half "
                f"of all wait {duration(found.median_wait)} for blocks. If several servers shared "
                "the traffic, tell `wakman plan` how many."
            )
        return lines

    def kinds(self, *agents: str) -> Table:
        return super().kinds(*agents or ("lru", self.found.contender))

    def groups(self) -> list[Table]:
        tables, contender = [], self.found.contender
        for field, groups in self.found.groups().items():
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
        (_, *headers), rows, title = super().curve()
        marked = [
            [pool + " *" * (scale == 1), *rates]
            for scale, (pool, *rates) in zip(self.found.scales, rows, strict=True)
        ]
        return Table(["pool (* is yours)", *headers], marked, title)

    def choices(self) -> Table:
        found, timed = self.found, bool(self.costs)
        rows = [
            [
                agent,
                f"{found.rate(agent):.1%}",
                *[figure(found.outcome(agent).prefill.prefill_seconds_saved)] * timed,
                _points(found.rate(agent) - found.rate("lru")),
                f"{100 * found.regrets[agent]:.2f}",
            ]
            for agent in sorted(found.regrets, key=found.regrets.__getitem__)
        ]
        header = ["choice", "hit rate", *[PREFILL_SAVED] * timed, "gain on LRU"]
        title = "Every choice, by its worst case from half to twice the pool"
        return Table([*header, "behind the best, at worst"], rows, title)

    def _modelled_prefill(self) -> str:
        name = self.found.contender
        lru, ours = (self.found.outcome(agent).prefill for agent in ("lru", name))
        return (
            f"Of {figure(sum(lru))} s of modelled prefill, LRU saves "
            f"{figure(lru.prefill_seconds_saved)} s and {name} "
            f"{figure(ours.prefill_seconds_saved)} s, "
            f"with the costs {printable(self.costs_name)}."
        )


def _label(group: Subset) -> str:
    return printable(group.name[:_MAX_LABEL_LENGTH])


def _points(difference: float) -> str:
    return f"{100 * difference:+z.2f}"
