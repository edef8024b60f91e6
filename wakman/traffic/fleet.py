"""How many replicas share some traffic, and which router stands in front of them."""

from dataclasses import dataclass

from wakman.errors import WakmanError, unknown, whole_number

ROUTERS = ("round_robin", "sticky", "cache_aware", "sticky_least_loaded", "cache_aware_fixed_ties")
MAX_REPLICAS = 1024


@dataclass(frozen=True)
class Fleet:
    """Replicas behind a router. Each has the whole pool, and the whole CPU tier if there is one.

    Raises:
        WakmanError: If the number of replicas is out of range, or the router is unknown.
    """

    replicas: int = 1
    router: str = "cache_aware"
    """`round_robin` takes the replicas in turn, and the sticky ones keep a conversation on one.
    The cache-aware ones follow a prompt's prefix. docs/simulation.md has the rules."""

    def __post_init__(self) -> None:
        if not 0 < whole_number("fleet.replicas", self.replicas) <= MAX_REPLICAS:
            raise WakmanError(
                f"fleet.replicas must be from 1 to {MAX_REPLICAS:,}, not {self.replicas}"
            )
        if self.router not in ROUTERS:
            raise unknown("router", self.router, ROUTERS)


SPREAD_TIES, FIXED_TIES = "cache_aware", "cache_aware_fixed_ties"
"""vllm-router 0.1.17 has the second of these routers, under the name of the first."""
