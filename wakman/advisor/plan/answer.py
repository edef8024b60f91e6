"""The paragraphs that a plan opens with: what to do, what a replica carries, and today's state."""

import math
from dataclasses import dataclass

from wakman.admission_config import hold_in_words
from wakman.advisor.plan.capacity import Capacities, Doubt, Setup, Sizing, beats
from wakman.advisor.plan.terms import Terms, replicas_of
from wakman.advisor.terms import ADMISSION, NAMES, STOCK
from wakman.display.wording import duration, figure
from wakman.traffic.fleet import FIXED_TIES, SPREAD_TIES

_NEAR = 0.8


@dataclass(frozen=True)
class Answer:
    found: Capacities
    terms: Terms
    obstacle: str = ""
    """This says why a server would leave the model stock, if it would."""
    knows_replicas: bool = True
    knows_router: bool = True
    """These tell whether the user gave today's, or a recording did."""

    def paragraphs(self) -> list[str]:
        return [self._verdict(), self._carried(), self._today()]

    def _verdict(self) -> str:
        found, stock = self.found, self.found.stock
        sentences = [f"wakman leaves this model stock, because {self.obstacle}."] * bool(
            self.obstacle
        )
        if found.base != found.today.setup and self.knows_router:
            today = found.today.setup.router
            sentences.append(
                f"Change the router first. Stock vLLM needs "
                f"{replicas_of(found.routers[today], unit=True)} behind {today}, and "
                f"{replicas_of(stock)} behind {found.base.router}, as in all that follows."
            )
        if stock.is_open and self._is_too_short:
            sentences.append(
                "Stock vLLM carries today's load, and this trace is too short to tell how much "
                "more. Give a longer one, or today's load as load.users."
            )
        elif stock.is_open:
            start = (
                "Change nothing else"
                if self._is_rerouted and self.knows_router
                else "Change nothing"
            )
            sentences.append(f"{start}: stock vLLM carries all the load that this trace can show.")
            if (ours := found.ways[found.best]).saves_replicas(stock):
                sentences.append(
                    f"To learn whether {NAMES[found.best]} would let you shrink the fleet, plan "
                    f"with fleet.replicas={ours.replicas}."
                )
        else:
            opened = [
                self._open(setup, doubt)
                for setup in found.contenders()
                if (doubt := found.overturning(setup))
            ]
            sentences += [self._advice(), *opened, *self._declined()]
        return " ".join(filter(None, sentences))

    def _advice(self) -> str:
        found, memory = self.found, self.found.memory
        run = ""
        if found.way != STOCK:
            run = f"{NAMES[found.way]}: on the same GPUs it {self._gain(found.ways[found.way])}."
            run += self._price()
        is_way_open = found.overturning(found.base._replace(way=found.best))
        if not (memory and found.is_advised(memory)):
            if run:
                return f"Run {run}"
            is_memory_open = any(map(found.overturning, set(found.contenders()) - {self._ours}))
            here = "to what a replica carries here."
            if is_way_open or is_memory_open:
                settled = "More memory" if is_way_open else "wakman"
                return "" if is_way_open and is_memory_open else f"{settled} adds little {here}"
            if self._declined():
                return "Keep stock vLLM. For more load, add replicas or use faster GPUs."
            return (
                f"Neither wakman nor more memory adds much {here} "
                "For more load, add replicas or use faster GPUs."
            )
        stock, ours = (found.sizings[memory._replace(way=way)] for way in (STOCK, found.best))
        more = f"With {self.terms.memory(memory, found.base)}, "
        more += f"{NAMES[memory.way]} {self._gain(found.sizings[memory])}"
        if memory.way == STOCK and ours.pays(stock):
            more += f", and {NAMES[found.best]} {self._gain(ours)}"
        if not run:
            part = ", and wakman helps only with it" if ours.pays(stock) else ", and wakman is not"
            return f"More memory is the answer{part * (not is_way_open)}. {more}."
        if stock.pays(found.ways[found.way]):
            return f"More memory does more than wakman. {more}. Or run {run}"
        return f"Run {run} {more}."

    @property
    def _ours(self) -> Setup:
        return self.found.base._replace(way=self.found.best)

    def _gain(self, sizing: Sizing, stock: Sizing | None = None) -> str:
        stock = stock or self.found.stock
        if sizing.saves_replicas(stock) and not beats(sizing.load, stock.load):
            return f"needs {replicas_of(sizing, unit=True)}, where stock needs {replicas_of(stock)}"
        if not stock.load:
            return "carries some load, where stock carries none" if sizing.load else "carries none"
        times = figure(sizing.load / stock.load, 2)
        return f"carries {'at least ' * sizing.is_open}{times} times what stock does today"

    def _price(self) -> str:
        """Name what admission costs the slowest turns, if they wait longer than under stock."""
        ours, stock = self.found.ways[self.found.way].most, self.found.stock.most
        if not (self.found.way == ADMISSION and ours and stock):
            return ""
        if not beats(ours.ttft_p99, max(stock.ttft_p99, self.terms.slo_ttft)):
            return ""
        return (
            f" The slowest turns pay for that. A hundredth of them wait {duration(ours.ttft_p99)} "
            f"or more, against {duration(stock.ttft_p99)} under stock, and a request may be held "
            f"for {hold_in_words(self.terms.max_hold)}."
        ) + bool(ours.failed) * (
            f" Clients then give up on {ours.failed:.1%} of the turns, and under stock on "
            f"{stock.failed:.1%}."
        )

    def _open(self, setup: Setup, doubt: Doubt) -> str:
        found, unknown = self.found, self.terms.unknown(doubt)
        name = NAMES[setup.way] if setup == self._ours else self.terms.memory(setup, found.base)
        other = found.doubts[doubt]
        return (
            f"Whether {name} pays is open, since it depends on {unknown.subject}. A replica "
            f"carries {self.terms.share(found.sizings[setup])} with it and "
            f"{self.terms.share(found.stock, True)} without, but with {unknown.case}, "
            f"{self.terms.share(other[setup], True)} and "
            f"{self.terms.share(other[found.base], True)}. {unknown.remedy}."
        )

    def _declined(self) -> list[str]:
        """Say why a gain that the tables show is no advice."""
        found, stock = self.found, self.found.stock
        if found.ways[found.best].pays(stock):
            return []
        return [
            f"Under {NAMES[way]} a replica carries {self.terms.share(ours)}, to stock's "
            f"{self.terms.share(stock, True)}, but today's load needs "
            f"{replicas_of(ours, unit=True)}, to stock's {replicas_of(stock)}."
            for way, ours in found.ways.items()
            if beats(ours.load, stock.load) or (stock.fewest and ours.saves_replicas(stock))
        ]

    def _carried(self) -> str:
        found, share = self.found, self.terms.share
        stock, ours = found.stock, found.ways[found.best]
        carried = f"One replica carries {share(stock)} under stock vLLM"
        needed = f"Today's load needs {replicas_of(stock, unit=True)} under stock"
        if found.best != STOCK:
            carried += f", and {share(ours)} under {NAMES[found.best]}"
            needed += f", and {replicas_of(ours)} under {NAMES[found.best]}"
        needed += f", behind the router {found.base.router} and" if found.routers else ","
        sentences = [self.terms.slo(), f"{carried}.", f"{needed} with none to spare."]
        evenly = (
            math.ceil(found.today.replicas * found.today.load / stock.load) if stock.load else 0
        )
        if stock.fewest and evenly and abs(evenly - stock.replicas) > 1 and not stock.is_open:
            why = "shares its bursts" if evenly > stock.replicas else "cannot be filled evenly"
            sentences.append(f"Stock's capacity alone would suggest {evenly}, but a fleet {why}.")
        doubted = [stock, *(sizings[found.base] for sizings in found.doubts.values())]
        least, most = (pick(doubted, key=lambda each: each.load) for pick in (min, max))
        if least.load < most.load:
            sentences.append(
                f"Within what is not known, a stock replica carries from {share(least, True)} to "
                f"{share(most)}."
            )
        return " ".join(sentences)

    @property
    def _is_rerouted(self) -> bool:
        """Whether today's replicas were planned behind another router than today's."""
        return self.found.today.replicas > 1 and self.found.base != self.found.today.setup

    @property
    def _is_too_short(self) -> bool:
        return self.found.today.load >= _NEAR * self.found.stock.load

    def _today(self) -> str:
        found, today = self.found, self.found.today
        load = f"{today.load:,.0f} user{'s' * (today.load != 1)}"
        if not found.by_users:
            load = f"{today.load:g} times " * (today.load != 1) + "the trace's own rate"
        fleet = "one replica" if today.replicas == 1 else f"{today.replicas} replicas"
        start, subject = f"Today's load is {load}, on {fleet}.", "Stock vLLM is"
        if not self.knows_replicas:
            start = f"Today's load is {load}, and fleet.replicas does not say how many share it."
            subject = "One stock replica alone would be"
        if depends := self._depends():
            return f"{start} Whether stock vLLM meets the SLO on {fleet} depends on {depends}."
        stock = found.routers.get(today.setup.router, found.stock)
        waits = f"{100 - self.terms.percentile}% of turns wait {duration(today.ttft)} or more"
        if not today.meets_slo:
            times = stock.load and f", at {figure(today.load / stock.load, 2)} times its capacity"
            return f"{start} {subject} past the cliff{times or ''}: {waits}.{self._relief()}"
        if stock.is_open and self._is_too_short:
            return f"{start} {subject} within the SLO: {waits}."
        share = today.load / max(stock.load, today.load)
        where = "near the cliff" if share >= _NEAR and not stock.is_open else "clear of the cliff"
        return (
            f"{start} {subject} {where}, at {share:.0%} of its capacity"
            f"{' at most' * stock.is_open}: {waits}."
        )

    def _depends(self) -> str:
        """Return what was not given, and could put today's load on the SLO's other side."""
        found, today = self.found, self.found.today
        names = [today.setup.router] if self.knows_router else list(found.routers)
        names += [FIXED_TIES] * (names == [SPREAD_TIES])  # The user may mean vllm-router 0.1.17.
        routers = {name: found.routers[name] for name in names if name in found.routers}
        enough = [name for name, sizing in routers.items() if sizing.replicas <= today.replicas]
        if today.replicas > 1 and 0 < len(enough) < len(routers):
            others = " or ".join(name for name in routers if name not in enough)
            return f"the router: it does behind {' or '.join(enough)}, and not behind {others}"
        for doubt, sizings in () if self._is_rerouted else found.doubts.items():
            load, unknown = sizings[found.base].load, self.terms.unknown(doubt)
            is_other = beats(today.load, load) if today.meets_slo else beats(load, today.load)
            if is_other and (doubt.name or not found.trusts_costs):
                does = "it does, but not" if today.meets_slo else "it does only"
                return f"{unknown.subject}: {does} with {unknown.case}. {unknown.remedy}"
        return ""

    def _relief(self) -> str:
        found = self.found
        if ADMISSION not in found.curves or self._is_rerouted:
            return ""
        stock, ours = found.today, found.curves[ADMISSION][-1]
        if not beats(ours.goodput, stock.goodput):
            return ""
        return (
            f" It answers {figure(stock.goodput, 2)} turns a minute within "
            f"{duration(self.terms.slo_ttft)}, where wakman with admission would answer "
            f"{figure(ours.goodput, 2)}."
        )
