"""Puts a load check into words: whether the server keeps up, and what admission would do."""

from dataclasses import dataclass

from wakman.admission_config import AUTO, hold_in_words
from wakman.advisor.analyze.overload_findings import COSTS, LoadCheck, Stretch
from wakman.advisor.terms import ADMISSION, CLOCK, NAMES, REPLIES, STOCK, UNKNOWNS
from wakman.display.plain_text import printable
from wakman.display.table import Table
from wakman.display.wording import duration, figure
from wakman.traffic.load import Slo

_REMEDIES = {
    COSTS: "give costs that `wakman calibrate` has fitted to your server",
    CLOCK: "give a log with a finer clock",
    REPLIES: "set replies to intact or rewritten",
}
_PLAN = "`wakman plan` says how many replicas or how much memory this load needs"
_LONGER = 1.1
_FEWEST_REQUESTS = 30  # A stretch with fewer is a burst, and no rate.


@dataclass(frozen=True)
class OverloadText:
    check: LoadCheck
    ways_to_costs: str
    """These words end a sentence that says that the costs are unknown."""
    prefill_rate: float | None = None
    gpus: int | None = None
    """A replica has this many GPUs, if the user said so."""
    is_one_of_several: bool = False
    obstacle: str = ""

    @property
    def is_overloaded(self) -> bool | None:
        """None means that nothing that we know settles it."""
        check = self.check
        if check.depends_on:
            return None
        if check.is_measured or check.whole.prefill_seconds is not None:
            return check.backlog is not None
        return True if self._outruns_prefill_rate() else None

    @property
    def leads(self) -> bool:
        """Tell whether the load must be named before any hit rate."""
        return bool(self.is_overloaded or self.check.depends_on)

    @property
    def advises_admission(self) -> bool:
        return self.would_admit and bool(self.is_overloaded)

    @property
    def would_admit(self) -> bool:
        """Tell whether admission is the advice in the case that is overloaded.

        With no costs there is no figure, but much recomputation makes a trial worth while.
        """
        if self.obstacle or not self.leads:
            return False
        return self.check.admission_helps if self.check.served else self.check.recomputes_much

    def diagnosis(self) -> str:
        check, recomputed = self.check, f"{self.check.recomputed:.0%} of that prefill"
        recomputed += " recomputes what the pool had evicted."
        where = f"On {printable(check.replica)}, the busiest recording, " * self.is_one_of_several
        if check.is_measured and check.backlog:
            return (
                f"Overloaded: {where.replace('On', 'on', 1)}the server could not keep up. "
                f"{self._queue()} {check.recomputed:.0%} of what it prefilled recomputed what "
                "the pool had evicted."
            )
        if check.depends_on:
            return self._open_diagnosis()
        if check.backlog:
            return (
                f"Overloaded: {self._needs()} {recomputed} Simulated on one replica, "
                f"{self._queue(False)}"
            )
        if check.whole.prefill_seconds is not None:
            because = ", if its users wait for their replies" * check.outruns_costs
            return f"One replica keeps up{because}: {self._needs()} No queue stands for long."
        if check.is_measured:
            return f"{where}{'t' if where else 'T'}he server kept up: no queue stood for long."
        rates = f"{self._rates()} {recomputed}"
        if self.is_overloaded:
            return f"Overloaded: {rates} {self._gpus_needed()}, and a replica has {self.gpus}."
        gpus = f" {self._gpus_needed()}." if self.prefill_rate else ""
        cure = " On a slower replica, which is overloaded, admission may do more than eviction."
        return (
            f"To keep up, {rates}{gpus}{cure * check.recomputes_much} To learn whether yours "
            f"keeps up, and what admission would do, {self.ways_to_costs}."
        )

    def advice(self) -> str:
        """Return what to do about an overload."""
        check, served = self.check, self.check.served
        if check.depends_on:
            remedies = " and ".join(_REMEDIES[name] for name in check.depends_on)
            remedy = f"For a verdict on the load, {remedies}."
            if self.would_admit:
                return f"What to run is open, since admission would help an overload. {remedy}"
            return f"{remedy} {_PLAN}."
        if self.obstacle:
            return f"wakman cannot admit for this model either. {_PLAN}."
        if not served and self.advises_admission:
            return (
                "Try admission, by the line below. It holds some requests back, each for "
                f"{hold_in_words(AUTO)}, so that the others keep their blocks. "
                f"For a simulated figure, {self.ways_to_costs}. {_PLAN}."
            )
        if not served:
            return f"Admission adds capacity by saving recomputation, and there is little. {_PLAN}."
        stock, ours = served[STOCK], served[ADMISSION]
        effect = (
            f"{ours.good_share:.0%} of the turns get a first token within {Slo.ttft:g} s, against "
            f"{stock.good_share:.0%} under stock. The median turn waits "
            f"{duration(ours.ttft_p50)} against {duration(stock.ttft_p50)}, and a replica serves "
            f"{figure(ours.turns_a_minute)} turns a minute against {figure(stock.turns_a_minute)}."
        )
        tail = f"{duration(ours.ttft_p99)} or more, against {duration(stock.ttft_p99)} under stock."
        if ours.ttft_p99 > _LONGER * stock.ttft_p99:
            effect += f" The held requests pay: the slowest hundredth wait {tail}"
        else:
            effect += f" The slowest hundredth wait {tail}"
        if check.served_seconds is not None:
            effect += (
                f" These figures cover the log's first {duration(check.served_seconds)}, "
                "and exact=true simulates all of it."
            )
        if not check.admission_helps:
            does = "do harm" if stock.beats(ours) else "not help much"
            does = "help no more than eviction alone" if ours.beats(stock) else does
            does = "only move the wait to others" if ours.only_reorders(stock) else does
            return f"Admission would {does} here. With it, {effect} {_PLAN}."
        if check.admission_suffices:
            return f"Run {NAMES[ADMISSION]}. With it, {effect}"
        return (
            f"Run {NAMES[ADMISSION]}, but that is not enough. With it, {effect} Since "
            f"{1 - ours.good_share:.0%} of the turns still wait longer than {Slo.ttft:g} s, add "
            f"capacity too: {_PLAN}."
        )

    def table(self) -> Table | None:
        rows = [
            [
                *(NAMES[way], figure(each.turns_a_minute), f"{each.good_share:.1%}"),
                *(f"{each.hit_rate:.1%}", *map(duration, each[3:])),
            ]
            for way, each in self.check.served.items()
        ]
        header = ["", "turns a minute", f"within {Slo.ttft:g} s", "hit rate"]
        header += ["median", "p90", "p99", "longest"]
        title = "Simulated times to first token, for users who wait for their replies"
        if self.check.served_seconds is not None:
            title += f", in the log's first {duration(self.check.served_seconds)}"
        title += ", if it is overloaded" * bool(self.check.depends_on)
        return Table(header, rows, title) if rows else None

    def _open_diagnosis(self) -> str:
        check, queues = self.check, bool(self.check.backlog)
        cases = {
            COSTS: f"steps as much {'faster' if queues else 'slower'} as the costs' error allows",
            CLOCK: UNKNOWNS[CLOCK].case,
            REPLIES: f"replies {'intact' if queues else 'rewritten'}",
        }
        start = "At the limit of one replica" if queues else "One replica may be near its limit"
        if subjects := [UNKNOWNS[name].subject for name in check.depends_on if name != COSTS]:
            start = f"Whether one replica keeps up depends on {' and '.join(subjects)}"
        case = " and ".join(cases[name] for name in check.depends_on)
        if queues:
            ending = f"Simulated, {self._queue(False)} It would keep up with {case}."
        else:
            ending = f"Simulated, it keeps up, but it would not with {case}."
        return f"{start}: {self._needs()} {ending}"

    def _needs(self) -> str:
        whole, busiest = self.check.whole, self.check.busiest

        def seconds(stretch: Stretch) -> str:
            return f"{figure(stretch.prefill_seconds or 0)} s"

        needs = f"under LRU this log needs {seconds(whole)} of prefill in {figure(whole.seconds)} s"
        if busiest.seconds < whole.seconds:
            needs += f", and {seconds(busiest)} in its busiest {figure(busiest.seconds)} s"
        return f"{needs}."

    def _rates(self) -> str:
        whole, busiest = self.check.whole, self.check.busiest
        rates = f"a replica under LRU must prefill {figure(whole.rate)} tokens a second"
        if busiest.seconds < whole.seconds:
            rates += f", and {figure(busiest.rate)} in the busiest {duration(busiest.seconds)}"
        return f"{rates}."

    def _gpus_needed(self) -> str:
        assert self.prefill_rate
        gpus = figure(self.check.busiest.rate / self.prefill_rate, 2)
        return f"At {self.prefill_rate:,.10g} tokens a second each, the peak takes {gpus} GPUs"

    def _outruns_prefill_rate(self) -> bool:
        if not (self.prefill_rate and self.gpus):
            return False
        return any(
            stretch.requests >= _FEWEST_REQUESTS and stretch.rate > self.gpus * self.prefill_rate
            for stretch in (self.check.whole, self.check.busiest)
        )

    def _queue(self, opens: bool = True) -> str:
        backlog = self.check.backlog
        assert backlog
        return (
            f"{'A' if opens else 'a'} queue stood for {duration(backlog.longest_seconds)} on end: "
            f"{backlog.share:.0%} of the requests met such a queue, and waited "
            f"{duration(backlog.mean_wait)} on average."
        )
