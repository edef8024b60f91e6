"""The verb `plan`, from its settings to its answer and its folder."""

import shlex
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from wakman.admission_config import admission_of
from wakman.advisor.costs import SettledCosts, require_costs
from wakman.advisor.plan.capacity import Capacities, Doubt, Setup
from wakman.advisor.plan.page import render_plan
from wakman.advisor.plan.planner import Planner
from wakman.advisor.plan.pools import PoolsText
from wakman.advisor.plan.terms import Terms
from wakman.advisor.plan.text import PlanText
from wakman.advisor.plan.trials import PlanTask
from wakman.advisor.terms import ADMISSION, ATTENTION, CLOCK, LOADS, REPLIES, STOCK
from wakman.advisor.workers import working
from wakman.arrays import NONE
from wakman.cache.layout import tier_obstacle
from wakman.conf.schema import Planning
from wakman.conf.words import words_of
from wakman.display.plain_text import printable
from wakman.display.wording import served_name
from wakman.engines.first_run import compile_for
from wakman.engines.spec import ReplicaConfig, RunSpec
from wakman.errors import WakmanError
from wakman.experiments.report.cautions import costs_facts, extrapolations
from wakman.experiments.runs.folder import RunFolder, run_folder
from wakman.experiments.runs.invocation import Invocation
from wakman.experiments.runs.provenance import provenance
from wakman.inputs.context import REJECTED
from wakman.inputs.pool import is_pool_given, model_plan, settle_pool
from wakman.inputs.traffic import check_pool, chosen_trace, open_clock
from wakman.jit.ahead import wait_for_all
from wakman.names import DEFAULT_ARMS
from wakman.policies.registry import parse_arms
from wakman.traffic import Trace
from wakman.traffic.conversations import with_turns
from wakman.traffic.costs import REFERENCE, costs_json
from wakman.traffic.load import clock_tick
from wakman.traffic.reading.reader import LoadedTraffic
from wakman.traffic.timing import Timing

_COSTS, _FITTED, _DOUBTS = "costs-with-loads.json", "costs.json", "doubts.csv"
_NOT_FOR_COMPARE = ("out", "overwrite", "percentile", "tiers", "timing", "workers")


def run(invocation: Invocation[Planning]) -> Path:
    model = model_plan(invocation)
    invocation, traffic = chosen_trace(invocation)
    (replica,) = traffic.replicas
    is_recorded = replica.cache_tokens is not None
    invocation = settle_pool(invocation, model, replica.trace.block_size, is_recorded)
    has_pool = is_pool_given(invocation)
    if replica.cache_tokens and not has_pool:  # A chosen layout must not bring its own size.
        invocation, has_pool = invocation.with_values("cache", tokens=replica.cache_tokens), True
    cache, trace = invocation.settings.cache, _conversations(invocation.settings, traffic)
    layout, tier = cache.layout(), cache.tier()
    check_pool(cache.tokens, trace.block_size, layout)
    costs = require_costs(invocation, traffic)
    invocation = invocation.with_values("timing", costs=costs.source)
    settings = invocation.settings
    today = Setup(STOCK, cache.tokens, tier.tokens if tier else 0, settings.fleet.router)
    tiers = sorted({0, *(round(times * cache.tokens) for times in settings.tiers)})
    tiers = tiers if has_pool and not tier_obstacle(layout) else []
    facts = costs_facts(settings.timing, int((trace.prompt_tokens + trace.output_tokens).max()))
    extrapolated, obstacle = extrapolations([facts]), model.reason if model else ""
    notes = [f"{finding}." for finding in traffic.findings if finding.startswith(REJECTED)]
    notes += [costs.note, *extrapolated]
    if has_pool and tier_obstacle(layout):
        notes.append("wakman cannot model a CPU tier for this model's cache, so none is tried.")
    if settings.load.timeout:
        notes.append("A turn that fails misses the SLO, and waits until its client gives up.")
    if settings.load.tenants or len(trace.tenant_names) > 1:
        notes.append("Admission shares among the tenants, which a server does with WAKMAN_TENANT.")
    doubts = _doubts(settings, traffic, costs) + [Doubt(name=ATTENTION)] * bool(extrapolated)
    if Doubt(name=REPLIES) in doubts:
        notes.append("The figures are for replies that return intact; or give replies=rewritten.")

    with run_folder(invocation, ["report.html", "plan.csv", _COSTS, _FITTED, _DOUBTS]) as folder:
        timing, has_tier = settings.timing, any(tiers) or tier
        if has_tier and (costs.assumes_loads or not costs.costs.per_loaded):
            doubts.append(Doubt(name=LOADS))
        if has_tier and not costs.costs.per_loaded:
            timing = _with_loads(timing, costs, folder, notes)
        elif costs.origin == "recording":  # The line that checks the advice needs them in a file.
            folder.write(_FITTED, costs_json(costs.costs))
            timing = replace(timing, costs=str(folder.path / _FITTED))
        config = ReplicaConfig(cache.tokens, timing, layout, admission=admission_of(settings))
        spec = RunSpec(config, load=settings.load, fleet=settings.fleet, slo=settings.slo)
        task = PlanTask(trace, spec, settings.percentile)
        terms = Terms(
            slo_ttft=settings.slo.ttft,
            percentile=settings.percentile,
            max_hold=settings.max_hold,
            load=task.level,
            by_users=bool(settings.load.users),
            token_bytes=model.token_bytes if model else None,
            cpu_token_bytes=model.cpu_token_bytes if model else None,
        )
        if settings.workers != 1:
            arms = [*parse_arms(DEFAULT_ARMS), *parse_arms("serving")]
            compile_for(arms, timing.name, has_tier=bool(has_tier))
            wait_for_all()
        # Threads would queue for the GIL, since `auto` spends a fifth of its time in Python.
        searching = working(settings.workers, "searches", in_processes=True)
        plan: PlanText | PoolsText
        if has_pool:
            trusts_costs = costs.origin != "roofline"
            knows_router = "fleet.router" in invocation.given
            with searching as workers:
                planner = Planner(task, not obstacle, workers)
                found = planner.plan(today, tiers, doubts, trusts_costs, knows_router)
            plan = PlanText(
                found,
                terms,
                obstacle=obstacle,
                knows_replicas=is_recorded or "fleet.replicas" in invocation.given,
                knows_router=knows_router,
                model=served_name(settings.model),
                assumptions=notes,
                check=_check(invocation, task, found, costs.origin == "recording"),
                options=settings.vllm_options(settings.timing),
            )
        else:
            notes += [f"wakman leaves this model stock, because {obstacle}."] * bool(obstacle)
            with searching as workers:
                capacities = Planner(task, not obstacle, workers).over_pools(today)
            plan = PoolsText(capacities, terms, notes)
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
    # A command can give `compare` neither a pause nor a `Trace`.
    if not sizing.most or invocation.settings.pause is not None or invocation.trace is not None:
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
    return printable(shlex.join(["wakman", "compare", "timing=batched", *kept, *words_of(ours)]))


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
