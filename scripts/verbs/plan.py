"""wakman plan: say how much load a replica carries, how many you need, and what to change.

trace=PATH        today's traffic, read as `wakman analyze --help` tells; the recordings of several
                  replicas are joined, and routed anew
skip_bad_rows=true  leave out the rows of a log that cannot be used, and count them
model=PATH        the model's folder, its config.json, or what `wakman doctor --json` printed;
                  a name serves for the lines to paste alone
cache.gib_per_gpu=X  a replica's pool, or cache.gib, cache.blocks or cache.tokens, as for `analyze`;
                  with no pool, it shows the capacity over several sizes, and gives no advice
cache.cpu_gib=X   its CPU tier, if it has one today, or cache.cpu_tokens
timing.costs=NAME what a step takes: the costs.json of `wakman calibrate`, a preset or reference;
                  without it the costs are fitted to a recording, or come from the model and
gpu=NAME          its GPUs, such as h100 or a100-80gb, with cache.tensor_parallel_size of them
max_model_len=N   the server's context, if it is not the model's own
slo.ttft=S        turns must get their first token within this many seconds (5),
percentile=P      and this many percent of them: 50, 90 (the default) or 99
load.users=N      today's load is N users, who go through the trace's conversations
load.scale=X      or it is X times the trace's own rate (1)
pause=S           for a log with no clock: the mean time from a reply to a turn with no delay
fleet.replicas=N  today's replicas, unless recordings tell
fleet.router=NAME today's router: cache_aware, cache_aware_fixed_ties, sticky, sticky_least_loaded
                  or round_robin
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

import numpy as np
from joblib import cpu_count

from wakman.admission_config import admission_of
from wakman.advisor.plan.capacity import Capacities, Doubt, Setup
from wakman.advisor.plan.page import render_plan
from wakman.advisor.plan.planner import Planner
from wakman.advisor.plan.pools import PoolsText
from wakman.advisor.plan.terms import Terms
from wakman.advisor.plan.text import PlanText
from wakman.advisor.plan.trials import PlanTask
from wakman.advisor.terms import ADMISSION, ATTENTION, CLOCK, LOADS, REPLIES, STOCK
from wakman.arrays import NONE
from wakman.cache.layout import FULL
from wakman.conf.schema import Planning
from wakman.display.plain_text import printable
from wakman.display.wording import served_name
from wakman.engines.spec import ReplicaConfig, RunSpec
from wakman.errors import WakmanError
from wakman.experiments.report.cautions import costs_facts, extrapolations
from wakman.experiments.runs.folder import RunFolder, run_folder
from wakman.experiments.runs.invocation import Invocation
from wakman.experiments.runs.provenance import provenance
from wakman.scripts.hydra_bridge.grammar import words_of
from wakman.scripts.inputs.context import REJECTED
from wakman.scripts.inputs.costs import SettledCosts, require_costs
from wakman.scripts.inputs.pool import model_plan, settle_pool
from wakman.scripts.inputs.traffic import check_pool, chosen_trace, open_clock
from wakman.traffic import Trace
from wakman.traffic.conversations import with_turns
from wakman.traffic.costs import REFERENCE, costs_json
from wakman.traffic.load import clock_tick
from wakman.traffic.reading.reader import LoadedTraffic
from wakman.traffic.timing import Timing

_COSTS, _FITTED, _DOUBTS = "costs-with-loads.json", "costs.json", "doubts.csv"
_NOT_FOR_COMPARE = ("out", "overwrite", "percentile", "tiers", "timing", "workers")


def run(invocation: Invocation[Planning]) -> Path:
    settings, model = invocation.settings, model_plan(invocation)
    traffic = chosen_trace(invocation)
    (replica,), cache = traffic.replicas, settings.cache
    is_recorded = replica.cache_tokens is not None
    has_pool = settle_pool(invocation, model, replica.trace.block_size, is_recorded)
    if replica.cache_tokens and not has_pool:  # A chosen layout must not bring its own size.
        invocation.values["cache"]["tokens"] = cache.tokens = replica.cache_tokens
        has_pool = True
    layout, tier, trace = cache.layout(), cache.tier(), _conversations(settings, traffic)
    check_pool(cache.tokens, trace.block_size, layout)
    costs = require_costs(invocation, traffic)
    today = Setup(STOCK, cache.tokens, tier.tokens if tier else 0, settings.fleet.router)
    tiers = sorted({0, *(round(times * cache.tokens) for times in settings.tiers)})
    tiers = tiers if has_pool and layout == FULL else []
    facts = costs_facts(settings.timing, int((trace.prompt_tokens + trace.output_tokens).max()))
    extrapolated, obstacle = extrapolations([facts]), model.reason if model else ""
    notes = [f"{finding}." for finding in traffic.findings if finding.startswith(REJECTED)]
    notes += [costs.note, *extrapolated]
    if has_pool and layout != FULL:
        notes.append("wakman cannot model a CPU tier for this model's cache, so none is tried.")
    doubts = _doubts(settings, traffic, costs) + [Doubt(name=ATTENTION)] * bool(extrapolated)
    if Doubt(name=REPLIES) in doubts:
        notes.append("The figures are for replies that return intact; or give replies=rewritten.")

    with run_folder(invocation, ["report.html", "plan.csv", _COSTS, _FITTED, _DOUBTS]) as folder:
        timing = settings.timing
        if (any(tiers) or tier) and not costs.costs.per_loaded:
            timing = _with_loads(timing, costs, folder, notes)
            doubts.append(Doubt(name=LOADS))
        elif costs.origin == "recording":  # The line that checks the advice needs them in a file.
            folder.write(_FITTED, costs_json(costs.costs))
            timing = replace(timing, costs=str(folder.path / _FITTED))
        config = ReplicaConfig(cache.tokens, timing, layout, admission=admission_of(settings))
        spec = RunSpec(config, settings.load, settings.fleet, settings.slo)
        task = PlanTask(trace, spec, settings.percentile)
        terms = Terms(
            *(settings.slo.ttft, settings.percentile, settings.max_hold, task.level),
            bool(settings.load.users),
            *((model.token_bytes, model.cpu_token_bytes) if model else (None, None)),
        )
        planner = Planner(task, not obstacle, settings.workers or cpu_count())
        plan: PlanText | PoolsText
        if has_pool:
            trusts_costs = costs.origin != "roofline"
            knows_router = "fleet.router" in invocation.given
            found = planner.plan(today, tiers, doubts, trusts_costs, knows_router)
            plan = PlanText(
                *(found, terms, obstacle),
                knows_replicas=is_recorded or "fleet.replicas" in invocation.given,
                knows_router=knows_router,
                model=served_name(settings.model),
                assumptions=notes,
                check=_check(invocation, task, found, costs.origin == "recording"),
                options=settings.vllm_options(settings.timing),
            )
        else:
            notes += [f"wakman leaves this model stock, because {obstacle}."] * bool(obstacle)
            plan = PoolsText(planner.over_pools(today), terms, notes)
        facts |= {"costs_origin": costs.origin, "costs_error": costs.error}
        _write(folder, invocation, plan, traffic.findings, facts)
    print(f"{plan.text()}\n\nWrote report.html and plan.csv to {printable(str(folder.path))}")
    return folder.path


def _conversations(settings: Planning, traffic: LoadedTraffic) -> Trace:
    """Return the trace with its turns. What the log leaves open of their times, the user tells."""
    trace, users = with_turns(traffic.replicas[0].trace), settings.load.users
    if traffic.has_clock:
        if unknown := open_clock(traffic, users):
            raise WakmanError(f"the answer depends on {unknown}")
        if settings.pause is not None:
            raise WakmanError("the trace's clock tells its pauses; leave out pause")
        return trace
    assert trace.turns is not None
    unpaused = trace.turns.previous != NONE
    if traffic.has_delay is not None:
        unpaused &= ~traffic.has_delay
    needs_pause = bool(unpaused.any())
    if not users or (needs_pause and settings.pause is None):
        pause = ", and the mean seconds from a reply to the next turn as pause" * needs_pause
        raise WakmanError(f"the log has no clock; give today's load as load.users{pause}")
    if settings.pause is None:
        return trace
    if not needs_pause:
        raise WakmanError("no turn of the log lacks a delay; leave out pause")
    drawn = np.random.default_rng(0).exponential(settings.pause, len(trace))
    pauses = np.where(unpaused, drawn, trace.turns.pause)
    return replace(trace, turns=trace.turns._replace(pause=pauses))


def _doubts(settings: Planning, traffic: LoadedTraffic, costs: SettledCosts) -> list[Doubt]:
    trace = traffic.replicas[0].trace
    slowdown = 1 + costs.margin
    doubts = [Doubt(slowdown), Doubt(1 / slowdown)]
    replies_fill_blocks = len(trace.hashes) > (trace.prompt_tokens // trace.block_size).sum()
    if replies_fill_blocks and not (traffic.tells_replies or settings.replies):
        doubts.append(Doubt(name=REPLIES))
    if not settings.load.users and clock_tick(trace.arrival):
        doubts.append(Doubt(name=CLOCK))
    return doubts


def _with_loads(timing: Timing, costs: SettledCosts, folder: RunFolder, notes: list[str]) -> Timing:
    """Costs with no `per_loaded` would make a tier's loads free, so they get `reference`'s."""
    times = REFERENCE.per_token / REFERENCE.per_loaded
    folder.write(_COSTS, costs_json(costs.costs._replace(per_loaded=costs.costs.per_token / times)))
    notes.append(
        "These costs have no time for a load from the CPU. A tier's figures are for one "
        f"{times:.0f} times as fast as a prefill, and its advice must hold with far slower loads."
    )
    return replace(timing, costs=str(folder.path / _COSTS))


def _check(
    invocation: Invocation[Planning], task: PlanTask, found: Capacities, is_fitted: bool
) -> str:
    way, sizing = found.way, found.ways[found.way]
    if not sizing.most or invocation.settings.pause is not None:  # `compare` takes no pause.
        return ""
    load = task.load_at(sizing.load, task.replicas)
    keys = ("users" if load.users else "scale", "seconds", "warm_up_seconds")
    ours: dict[str, Any] = {f"load.{key}": value for key in keys if (value := getattr(load, key))}
    ours |= {"agents": ["lru" if way == STOCK else "auto"]}
    ours |= {"arms": "serving"} if way == ADMISSION else {}
    if task.replicas > 1:
        ours |= {"fleet.replicas": task.replicas, "fleet.router": found.base.router}
    if task.timing != invocation.settings.timing and (found.base.cpu_tokens or is_fitted):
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
    plan: PlanText | PoolsText,
    findings: list[str],
    facts: dict[str, Any],
) -> None:
    if isinstance(plan, PlanText):
        found, trials = plan.found, plan.found.trials()
        advice: dict[str, Any] = {
            "recommended": found.way,
            "serve": plan.lines()[0][1],
            "check": plan.check,
            "router": found.base.router,
            "capacity": {way: sizing.load for way, sizing in found.ways.items()},
            "replicas_needed": {
                way: sizing.fewest and sizing.fewest.replicas for way, sizing in found.ways.items()
            },
        }
    else:
        trials = sorted(trial for sizing in plan.found.values() for trial in sizing.trials)
        curves = {
            way: {tokens: sizing.load for tokens, sizing in curve.items()}
            for way, curve in plan.curves().items()
        }
        advice = {"recommended": None, "capacity_by_pool": curves}
    folder.write("plan.csv", plan.terms.csv(each for each in trials if not each.setup.doubt))
    (folder.path / _DOUBTS).unlink(missing_ok=True)  # An overwritten run may have had one.
    if doubted := [each for each in trials if each.setup.doubt]:
        folder.write(_DOUBTS, plan.terms.csv(doubted))
    command = {"Command": printable(provenance(invocation.verb, invocation.arguments)["command"])}
    folder.write("report.html", render_plan(plan, list(map(printable, findings)), command))
    unit = "users" if plan.terms.by_users else "scale"
    folder.record(answer=" ".join(plan.paragraphs()), load=unit, **advice, **facts)
