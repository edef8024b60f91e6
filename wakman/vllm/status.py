"""Parts of the route's answer."""

from typing import Any

from wakman.control.settings import MANAGE, OBSERVE, OFF

STATES = {MANAGE: "managing", OBSERVE: "observing", OFF: "off"}
"""What a status calls each mode that can be asked for."""


def base_status(engine: int, mode: str, reason: str) -> dict[str, Any]:
    """Return what every engine gives, as for one that has been stock from its start."""
    status = {"engine": engine, "mode": mode, "reason": reason, "policy": "stock"}
    return status | {"switches": 0, "recent_switches": [], "fallbacks": 0}


def admission_status(gate: Any, now: float) -> dict[str, Any]:
    """Return what a gate holds now, and has held so far."""
    held, tallies = gate.compiled.line.entries[gate.held_tickets()], gate.tallies()
    return {
        "max_hold": gate.compiled.max_hold,
        "holding": len(held),
        "holding_tokens": int(held["prompt_tokens"].sum()),
        "longest_hold_seconds": round(now - min(held["arrived"].tolist(), default=now), 3),
        "held_requests": int(tallies.held),
        "held_seconds": tallies.held_seconds,
        "overdue_requests": int(tallies.overdue),
        "tallies": tallies._asdict(),
    }
