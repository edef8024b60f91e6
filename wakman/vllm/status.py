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
    held, stats = gate.compiled.line.entries[gate.held_tickets()], gate.stats()
    return {
        "max_hold": gate.compiled.max_hold,
        "holding": len(held),
        "holding_tokens": int(held["prompt_tokens"].sum()),
        "longest_hold_seconds": round(now - min(held["arrived"].tolist(), default=now), 3),
        "held_requests": int(stats.held),
        "held_seconds": stats.held_seconds,
        "overdue_requests": int(stats.overdue),
        "tallies": stats._asdict(),
    }
