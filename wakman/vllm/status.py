"""The answers of the route that any engine can give, even one in which numba does not load."""

from typing import Any

from wakman.vllm.state import State

Status = dict[str, Any]
HOLDS = "holds"
"""The key in `admission` of the held requests' ids by reason, which only the API server sees."""


def base_status(engine: int, state: State, reason: str) -> Status:
    """Return what every engine gives, as for one that has been stock from its start."""
    status = {"engine": engine, "mode": state.value, "reason": reason, "policy": "stock"}
    fallbacks = int(state is State.FALLBACK)
    return status | {"switches": 0, "recent_switches": [], "fallbacks": fallbacks}


def not_managing(cause: str) -> Status:
    """Return the answer to a command that needs an engine which wakman manages."""
    return {"code": 409, "error": f"wakman is not managing this server: {cause}"}
