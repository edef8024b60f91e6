"""What the plugin's parts add to the route's status. docs/monitoring.md lists the keys."""

from wakman.admission.gate_handle import Gate
from wakman.admission_config import AUTO
from wakman.cache.layout import groups_in
from wakman.vllm.parts import Parts
from wakman.vllm.state import State
from wakman.vllm.status import Status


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
        "admission": admission and _report_on_gate(admission.gate, requests.clock()),
        **worker.report,
        **({"counted": requests.counts._asdict()} if state is State.FALLBACK else {}),
    }


def _report_on_gate(gate: Gate, now: float) -> Status:
    """Return what a gate holds now, and has held so far."""
    held, stats = gate.compiled.queue.entries[gate.held_slots()], gate.stats()
    bound = gate.config.max_hold
    if bound == AUTO:
        bound = round(max(gate.compiled.queue.bounds[held["slot"]].tolist(), default=0.0), 3)
    return {
        "max_hold": gate.config.max_hold,
        "bound_seconds": bound,
        "holding": len(held),
        "holding_tokens": int(held["prompt_tokens"].sum()),
        "longest_hold_seconds": round(now - min(held["arrived"].tolist(), default=now), 3),
        "held_requests": int(stats.held),
        "held_seconds": stats.held_seconds,
        "overdue_requests": int(stats.overdue),
        "tallies": stats._asdict(),
    }
