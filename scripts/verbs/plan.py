"""wakman plan: say how much load a replica carries, how many you need, and what to change.

trace=PATH        today's traffic, read as `wakman analyze --help` tells; the recordings of several
                  replicas are joined, and routed anew
skip_bad_rows=true  leave out the rows of a log that cannot be used, and count them
model=PATH        the model's folder, its config.json, or what `wakman doctor --json` printed;
                  a name serves for the lines to paste alone
cache.gib_per_gpu=X  a replica's pool, or cache.gib, cache.blocks or cache.tokens, as for `analyze`
cache.cpu_gib=X   its CPU tier, if it has one today, or cache.cpu_tokens
timing.costs=NAME what a step takes: the costs.json of `wakman calibrate`, a preset or reference
slo.ttft=S        turns must get their first token within this many seconds (5),
percentile=P      and this many percent of them: 50, 90 (the default) or 99
load.users=N      today's load is N users, who go through the trace's conversations
load.scale=X      or it is X times the trace's own rate (1)
fleet.replicas=N  today's replicas (1, or as many as were recorded)
fleet.router=NAME today's router: cache_aware (the default), sticky or round_robin
tiers=[X]         the CPU tiers to try, as multiples of the pool ([2,4,8])
max_hold=S        after this wait, admission lets no later request go first (300)
workers=N         processes for the simulator (one a core)
out=DIR           for report.html and plan.csv (a new folder in runs/)
overwrite=true    replace an earlier run in that folder
"""

import shlex
from dataclasses import replace
from pathlib import Path
from typing import Any

from joblib import cpu_count

from wakman.agents.planning import plan_capacity
from wakman.agents.trials import PlanTask
from wakman.cache.layout import FULL
from wakman.conf.schema import Planning
from wakman.errors import WakmanError
from wakman.report.cautions import costs_facts, extrapolations
from wakman.report.plain_text import printable
from wakman.report.plan_page import render_plan
from wakman.report.plan_text import PlanText
from wakman.report.wording import duration, served_name
from wakman.runs.capacity import ADMISSION, STOCK, Capacities, Setup, Sizing
from wakman.runs.folder import RunFolder, run_folder
from wakman.runs.invocation import Invocation
from wakman.runs.provenance import provenance
from wakman.scripts.hydra_bridge.grammar import words_of
from wakman.scripts.inputs.costs import require_costs
from wakman.scripts.inputs.pool import model_plan, settle_pool
from wakman.scripts.inputs.traffic import check_pool, chosen_trace
from wakman.traffic.conversations import with_turns
from wakman.traffic.costs import REFERENCE, costs_json, load_costs
from wakman.traffic.load import clock_tick

_COSTS = "costs-with-loads.json"
_UNMEASURED_ERROR, _MIN_ERROR = 0.2, 0.05
_NOT_FOR_COMPARE = ("out", "overwrite", "percentile", "tiers", "timing", "workers")


def run(invocation: Invocation[Planning]) -> Path:
    settings, model = invocation.settings, model_plan(invocation)
    traffic = chosen_trace(invocation)
    (replica,), cache = traffic.replicas, settings.cache
    is_recorded = replica.cache_tokens is not None
    is_given = settle_pool(invocation, model, replica.trace.block_size, is_recorded)
    layout, tier = cache.layout(), cache.tier()
    check_pool(cache.tokens, replica.trace.block_size, layout)
    today = Setup(STOCK, cache.tokens, tier.tokens if tier else 0, settings.fleet.router)
    sizes = sorted({0, *(round(times * cache.tokens) for times in settings.tiers)})
    settled = require_costs(invocation, traffic)
    error, assumptions = settled.error, []
    if not (is_given or is_recorded):
        assumptions.append(
            "That pool is assumed, and the answer depends on it: give yours as cache.tokens, or "
            "with a model as cache.gib_per_gpu."
        )
    if layout != FULL:
        sizes = []
        assumptions.append(
            "wakman cannot model a CPU tier for this model's cache, so none is tried."
        )
    if not (traffic.tells_replies or settings.replies):
        assumptions.append("Replies are taken to return intact; if not, add replies=rewritten.")
    if not traffic.has_clock:
        if not settings.load.users:
            raise WakmanError("the log has no clock to scale; give today's load as load.users")
        assumptions.append("The log has no clock, so its pauses are made up.")
    elif not settings.load.users and (tick := clock_tick(replica.trace.arrival)):
        assumptions.append(
            f"The trace's clock ticks only every {duration(tick)}, so at its own rate requests "
            "come in bursts that the server may not have had."
        )

    with run_folder(invocation, ["report.html", "plan.csv", _COSTS]) as folder:
        timing, costs = settings.timing, load_costs(settings.timing.costs)
        if sizes and not costs.per_loaded:
            per_loaded = costs.per_token * REFERENCE.per_loaded / REFERENCE.per_token
            folder.write(_COSTS, costs_json(costs._replace(per_loaded=per_loaded)))
            timing = replace(timing, costs=str(folder.path / _COSTS))
            assumptions.append(
                "These costs have no time for a load from the CPU, so that is taken to be "
                f"{REFERENCE.per_token / REFERENCE.per_loaded:.0f} times as fast as a prefill."
            )
        task = PlanTask(
            *(with_turns(replica.trace), timing, layout, settings.load, settings.fleet.replicas),
            *(settings.slo, settings.percentile, settings.max_hold),
        )
        obstacle, workers = model.reason if model else "", settings.workers or cpu_count()
        spread = _UNMEASURED_ERROR if error is None else max(error, _MIN_ERROR)
        found = plan_capacity(task, today, sizes, spread, not obstacle, workers)
        facts = costs_facts(settings.timing, found.today.longest_tokens)
        plan = PlanText(
            *(found, settings.slo.ttft, settings.percentile, settings.max_hold),
            *(served_name(settings.model), model.token_bytes if model else None, obstacle),
            [*assumptions, settled.note, *extrapolations([facts])],
            cpu_token_bytes=model.cpu_token_bytes if model else None,
            options=_vllm_options(settings),
        )
        plan = replace(plan, check=_check(invocation, task, plan.way, found.ways[plan.way]))
        _write(folder, invocation, plan, traffic.findings, facts | {"costs_error": error})
    print(f"{plan.text()}\n\nWrote report.html and plan.csv to {printable(str(folder.path))}")
    return folder.path


def _vllm_options(settings: Planning) -> list[str]:
    """Return those that the simulated server has, so that the lines to paste start its like."""
    cache, timing = settings.cache, settings.timing
    values = {
        "tensor-parallel-size": cache.tensor_parallel_size,
        "pipeline-parallel-size": cache.pipeline_parallel_size,
        "dtype" if "float" in str(cache.dtype) else "kv-cache-dtype": cache.dtype,
        "max-num-seqs": timing.max_num_seqs,
        "max-num-batched-tokens": timing.max_num_batched_tokens,
    }
    return [word for name, value in values.items() if value for word in (f"--{name}", str(value))]


def _check(invocation: Invocation[Planning], task: PlanTask, way: str, sizing: Sizing) -> str:
    if not sizing.most:
        return ""
    load = task.load_at(sizing.load, task.replicas)
    keys = ("users" if load.users else "scale", "seconds", "warm_up_seconds")
    ours: dict[str, Any] = {f"load.{key}": value for key in keys if (value := getattr(load, key))}
    ours |= {"agents": ["lru" if way == STOCK else "auto"]}
    ours |= {"arms": "serving"} if way == ADMISSION else {}
    ours |= {"fleet.replicas": task.replicas} if task.replicas > 1 else {}
    if sizing.most.setup.cpu_tokens and task.timing != invocation.settings.timing:
        ours["timing.costs"] = task.timing.costs
    kept = [
        word
        for word in invocation.arguments
        if (key := word.lstrip("+").partition("=")[0]) not in (*_NOT_FOR_COMPARE, *ours)
        and (key != "model" or Path(str(invocation.settings.model)).exists())
    ]
    return printable(
        shlex.join(["wakman", "compare", "timing=batched", *kept, *words_of(ours, {})])
    )


def _write(
    folder: RunFolder,
    invocation: Invocation[Planning],
    plan: PlanText,
    findings: list[str],
    facts: dict[str, Any],
) -> None:
    folder.write("plan.csv", plan.csv())
    command = {"Command": printable(provenance(invocation.verb, invocation.arguments)["command"])}
    folder.write("report.html", render_plan(plan, list(map(printable, findings)), command))
    folder.record(
        answer=" ".join(plan.answer()),
        recommended=plan.way,
        serve=plan.lines()[0][1],
        check=plan.check,
        **_summary(plan.found),
        **facts,
    )


def _summary(found: Capacities) -> dict[str, Any]:
    return {
        "load": "users" if found.by_users else "scale",
        "capacity": {way: sizing.load for way, sizing in found.ways.items()},
        "replicas_needed": {
            way: sizing.fewest and sizing.fewest.replicas for way, sizing in found.ways.items()
        },
    }
