"""The plan for a pool that nobody gave: capacity against the pool's size, and no verdict."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from wakman.advisor.plan.capacity import Setup, Sizing
from wakman.advisor.plan.terms import Terms, printed
from wakman.advisor.terms import NAMES
from wakman.display.table import Table
from wakman.display.wording import size


@dataclass(frozen=True)
class PoolsText:
    found: Mapping[Setup, Sizing]
    terms: Terms
    assumptions: Sequence[str] = ()

    def curves(self) -> dict[str, dict[int, Sizing]]:
        """Return each way's capacity by the pool's tokens."""
        curves: dict[str, dict[int, Sizing]] = {}
        for setup, sizing in self.found.items():
            curves.setdefault(setup.way, {})[setup.cache_tokens] = sizing
        return curves

    def text(self) -> str:
        return printed(self.paragraphs(), self.tables(), self.notes())

    def paragraphs(self) -> list[str]:
        return [
            "What to change depends on a replica's pool, and none was given. So this shows what a "
            "replica carries with pools of several sizes.",
            "For advice, give yours as cache.tokens, or with a model as cache.gib_per_gpu. A "
            f"recording tells its own. {self.terms.slo()}",
        ]

    def tables(self) -> list[Table]:
        curves = self.curves()
        rows = [
            [size(tokens, self.terms.token_bytes)]
            + [self.terms.share(curve[tokens], True) for curve in curves.values()]
            for tokens in next(iter(curves.values()))
        ]
        title = "What a replica carries" + ", of today's load" * (not self.terms.by_users)
        return [Table(["its pool", *(NAMES[way] for way in curves)], rows, title)]

    def notes(self) -> list[str]:
        return list(self.assumptions)

    def lines(self) -> list[tuple[str, str]]:
        return []
