"""What the plugin's parts add to the route's status. docs/monitoring.md lists the keys."""

from wakman.admission_config import AUTO
from wakman.cache.layout import groups_in
from wakman.vllm.admission_hooks import AdmissionHooks
from wakman.vllm.parts import Parts
from wakman.vllm.state import State
from wakman.vllm.status import HOLDS, Status


def report_on(parts: Parts, state: State, selector: str) -> Status:
    requests, management, worker = parts
    is_attached, admission = management.pool_hooks is not None, management.admission_hooks
    return {
        "switches": management.switches,
        "recent_switches": list(management.recent_switches),
        "policy": management.arm.name if is_attached else "stock",
        "selector": selector,
        "pinned": bool(is_attached and worker.command.pinned),
        "policies": list(management.registry.policies),
        "selectors": list(management.registry.selectors),
        "scheduling_policy": management.scheduling_policy,
        "cache_tokens": requests.shape.cache_tokens,
        "layout": requests.layout._asdict(),
        "groups": [group._asdict() for group in groups_in(requests.layout, requests.block_size)],
        "block_size": requests.block_size,
        "free_blocks": requests.blocks.get_num_free_blocks(),
        **requests.counts._asdict(),
        "shed_requests": worker.shed,
        "recording": worker.recorder and worker.recorder.report(),
        "admission": admission and _report_on_gate(admission, requests.clock()),
        **worker.report,
        **({"counted": requests.counts._asdict()} if state is State.FALLBACK else {}),
    }


def _report_on_gate(hooks: AdmissionHooks, now: float) -> Status:
    """Return what a gate holds now, and has held so far."""
    gate, holds = hooks.gate, hooks.holds()
    held, stats = gate.compiled.queue.entries[gate.held_slots()], gate.stats()
    bound = gate.config.max_hold
    if bound == AUTO:
        tickets = gate.compiled.queue.tickets[held["slot"]]
        bound = round(float((tickets["bound"] + tickets["stretch"]).max(initial=0)), 3)
    return {
        "max_hold": gate.config.max_hold,
        "bound_seconds": bound,
        "requests": hooks.slots_in_use(),
        "holding": len(held),
        "holding_tokens": int(held["prompt_tokens"].sum()),
        "longest_hold_seconds": round(now - min(held["arrived"].tolist(), default=now), 3),
        "held_requests": int(stats.held),
        "held_seconds": stats.held_seconds,
        "overdue_requests": int(stats.overdue),
        "holding_by_reason": {reason: len(ids) for reason, ids in holds.items()},
        "hold_counts": gate.compiled.tally.hold_counts.tolist(),
        "refused_requests": {"deadline": int(stats.refused), "queue_limit": int(stats.shed)},
        "abandoned_requests": int(stats.abandoned),
        "demand": round(hooks.demand(), 4),
        HOLDS: holds,
        "tallies": stats._asdict(),
    }
