"""A server's hits, and those of the shadow LRU, as modelled seconds of prefill."""

from typing import Any

from wakman.arrays import Int64s
from wakman.errors import WakmanError, one_line
from wakman.traffic.costs import Costs, costs_file, load_costs
from wakman.traffic.prefill import modelled_prefill


class PrefillAccount:
    """Without costs that an operator has named there are no seconds, since ours are not theirs."""

    def __init__(self, source: str = "") -> None:
        self.costs: Costs | None = None
        self.problem = ""
        """Why the costs that were asked for are not used, if they are not."""
        try:
            self.costs = _read(source) if source else None
        except Exception as error:  # They serve a metric alone, which is no reason not to start.
            cause = error if isinstance(error, WakmanError) else one_line(error)
            self.problem = f"WAKMAN_COSTS cannot be used: {cause}"
        self.name = source.encode(errors="replace").decode()  # A status must be valid UTF-8.
        self._spent = self._saved = self._lru_saved = 0.0

    def count(self, prompt_tokens: Int64s, hit_tokens: Int64s, lru_hit_tokens: Int64s) -> None:
        if self.costs is None:
            return
        live = modelled_prefill(self.costs, prompt_tokens, hit_tokens)
        lru = modelled_prefill(self.costs, prompt_tokens, lru_hit_tokens)
        self._spent += live.prefill_seconds
        self._saved += live.prefill_seconds_saved
        self._lru_saved += lru.prefill_seconds_saved

    def report(self) -> dict[str, Any] | None:
        if self.costs is None:
            return None
        return {
            "costs": self.name,
            "prefill_seconds": self._spent,
            "prefill_seconds_saved": self._saved,
            "lru_prefill_seconds_saved": self._lru_saved,
            "prefill_seconds_saved_over_lru": self._saved - self._lru_saved,
        }


def _read(source: str) -> Costs:
    # Reading a pipe or a device might never end, and the server would never start.
    if source != "reference" and not (path := costs_file(source)).is_file():
        raise WakmanError(f"{path} is no file")
    return load_costs(source)
