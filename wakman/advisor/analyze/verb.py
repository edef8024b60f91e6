"""The verb `analyze`, from its settings to its advice and its folder."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from wakman.advisor.analyze.advice import AnalysisText
from wakman.advisor.analyze.analysis import Variant, analyze, survey
from wakman.advisor.analyze.findings import Survey
from wakman.advisor.analyze.overload import ServerSetup, check_load, measured_backlog
from wakman.advisor.analyze.overload_text import OverloadText
from wakman.advisor.analyze.page import render_analysis
from wakman.advisor.analyze.survey_text import SurveyText
from wakman.advisor.costs import WAYS_TO_COSTS, SettledCosts, require_costs, settle_costs
from wakman.advisor.workers import working
from wakman.cache.layout import Layout
from wakman.cache.size import replayed_block_size, shape_of
from wakman.conf.traffic_schema import Analyze
from wakman.display.plain_text import printable
from wakman.display.wording import served_name
from wakman.engines.first_run import compile_for
from wakman.errors import WakmanError
from wakman.experiments.report.cautions import costs_facts, extrapolations, warn
from wakman.experiments.runs.folder import remove_files, run_folder
from wakman.experiments.runs.invocation import Invocation
from wakman.experiments.runs.provenance import provenance
from wakman.inputs.context import within_context
from wakman.inputs.pool import is_pool_given, model_plan, settle_pool
from wakman.inputs.traffic import check_pool, chosen_trace, open_clock
from wakman.models.plan import Plan
from wakman.policies.registry import BUILT_IN_POLICIES, Arm
from wakman.traffic.reading.reader import LoadedTraffic, read_traffic
from wakman.traffic.timing import Timing
from wakman.traffic.trace import REPLIES

_PREDICTOR = "predictor.safetensors"
_OTHER_WAYS = WAYS_TO_COSTS.removesuffix("; or a recording as the trace")
_OTHER_PACES = (0.005, 0.06)  # Seconds a token, from a small model to a large and busy one.
_AT_A_TIME = 16


def run(invocation: Invocation[Analyze]) -> Path:
    plan = model_plan(invocation)
    invocation, traffic = chosen_trace(invocation)
    invocation, pools = _pools(invocation, plan, traffic)
    cache = invocation.settings.cache
    layout = cache.layout()
    check_pool(min(pools or [cache.tokens]), traffic.replicas[0].trace.block_size, layout)
    if costs := _costs(invocation, traffic, pools):
        invocation = invocation.with_values("timing", costs=costs.source)
    else:
        invocation = invocation.with_unknown("timing.costs")
    settings = invocation.settings
    replies = _ways_of_replying(settings, traffic.tells_replies)
    token_bytes, obstacle = (plan.token_bytes, plan.reason) if plan else (None, "")
    written = ["report.html", "analysis.csv", _PREDICTOR]
    with run_folder(invocation, written) as folder:
        if settings.workers != 1:
            timings = {settings.timing.name, *["batched"] * bool(costs and pools)}
            compile_for(map(Arm, BUILT_IN_POLICIES), *timings)
        advice: SurveyText[Survey]
        if pools:
            loads: list[Callable[[], OverloadText | None]] = []
            check = partial(_load, settings, plan, traffic, pools, costs)
            with working(settings.workers, "runs") as workers:
                found = analyze(
                    traffic,
                    pool_tokens=pools,
                    replies=replies,
                    timing=settings.timing,
                    layout=layout,
                    workers=workers,
                    exact=settings.exact,
                    variants=_variants(invocation, traffic, costs),
                    on_own_pool=lambda early: loads.append(workers.start(partial(check, early))),
                )
                load = loads[0]()
            advice = AnalysisText(
                found,
                token_bytes=token_bytes,
                costs=costs.note if costs else "",
                obstacle=obstacle,
                open_clock=open_clock(traffic),
                model=served_name(settings.model),
                prefill_rate=settings.prefill_rate,
                costs_name=costs.name if costs else "",
                load=load,
                options=settings.vllm_options(settings.timing),
            )
            folder.write(_PREDICTOR, found.learned().predictor)
        else:
            with working(settings.workers, "runs") as workers:
                curve = survey(traffic, replies, settings.timing, layout, workers, settings.exact)
            advice = SurveyText(
                curve,
                token_bytes=token_bytes,
                costs=costs.note if costs else "",
                obstacle=obstacle,
                open_clock=open_clock(traffic),
            )
            pools = [advice.found.outcome("lru", advice.found.scales[-1]).cache_tokens]
            remove_files(folder.path, [written.pop()])
        facts: dict[str, Any] = {}
        if costs:
            facts = costs_facts(settings.timing, _longest_tokens(traffic, pools, layout))
        warn(warnings := extrapolations([facts]))
        print(advice.text())
        folder.write("analysis.csv", advice.csv())
        folder.record(**advice.facts(), **facts)
        shown = {"Command": printable(provenance(invocation.verb, invocation.arguments)["command"])}
        shown |= {"Timing": settings.timing.name, "Replies": advice.found.replies}
        findings = list(map(printable, traffic.findings))
        folder.write("report.html", render_analysis(advice, findings, shown, warnings))
    print(f"Wrote {', '.join(written[:-1])} and {written[-1]} to {printable(str(folder.path))}")
    return folder.path


def _pools(
    invocation: Invocation[Analyze], plan: Plan | None, traffic: LoadedTraffic
) -> tuple[Invocation[Analyze], list[int]]:
    """Return the call with its pool settled, and each replica's pool, or none if nobody gave it."""
    is_recorded = (first := traffic.replicas[0]).cache_tokens is not None
    invocation = settle_pool(invocation, plan, first.trace.block_size, is_recorded)
    if is_pool_given(invocation):
        return invocation, [invocation.settings.cache.tokens] * len(traffic.replicas)
    if not is_recorded:
        return invocation.with_unknown("cache.tokens"), []
    return invocation, [each.cache_tokens for each in traffic.replicas if each.cache_tokens]


def _costs(
    invocation: Invocation[Analyze], traffic: LoadedTraffic, pools: Sequence[int]
) -> SettledCosts | None:
    """Settle the costs. A fit takes seconds, so a recording that kept up on its pool gets none."""
    if invocation.settings.timing.batched:
        return require_costs(invocation, traffic)
    needs_fit = any(
        replica.cache_tokens != tokens or measured_backlog(replica)
        for replica, tokens in zip(traffic.replicas, pools, strict=False)
    )
    return settle_costs(invocation, traffic if needs_fit else None)


def _load(
    settings: Analyze,
    plan: Plan | None,
    traffic: LoadedTraffic,
    pools: Sequence[int],
    costs: SettledCosts | None,
    found: Survey,
) -> OverloadText | None:
    """Check the load, unless the log's clock is a guess or its pool is that of several replicas."""
    first, obstacle = traffic.replicas[0], plan.reason if plan else ""
    if open_clock(traffic) or (first.cache_tokens and first.hit_tokens is None):
        return None
    server = ServerSetup(pools, settings.cache.layout(), settings.timing)
    server = server._replace(is_managed=not obstacle, is_exact=settings.exact)
    if costs:
        server = server._replace(costs=costs.costs, cost_error=costs.margin)
    return OverloadText(
        check_load(traffic.replicas, found, server),
        _OTHER_WAYS if first.cache_tokens else WAYS_TO_COSTS,
        settings.prefill_rate,
        plan.gpus if plan and settings.cache.tensor_parallel_size else None,
        len(pools) > 1,
        obstacle,
    )


def _variants(
    invocation: Invocation[Analyze], traffic: LoadedTraffic, costs: SettledCosts | None
) -> Iterator[Variant]:
    """Yield the traffic under other values of what the times rest on, where nobody gave that."""
    settings, replicas = invocation.settings, traffic.replicas
    timing, trace = settings.timing, replicas[0].trace
    for key, values in traffic.open_keys.items():
        for value in values:
            with suppress(WakmanError):  # A value that the reader refuses is ruled out.
                other = read_traffic(str(settings.trace), replace(settings, **{key: value}))
                other = within_context(other, settings)
                yield Variant(f"{key}={value}", f"set {key}", other.replicas, timing)
    if not traffic.has_clock:
        crowded = replicas[0]._replace(trace=replace(trace, arrival=trace.arrival / _AT_A_TIME))
        remedy = "give a log with times, or a recording"
        yield Variant(f"{_AT_A_TIME} requests at a time", remedy, [crowded], timing)
    is_paced = timing.name == "paced" and trace.hold_seconds is None
    if not is_paced or "timing.seconds_per_token" in invocation.given:
        return
    if costs:
        batched = Timing("batched", costs=costs.costs)
        yield Variant("timing=batched", "set timing=batched", replicas, batched)
        return
    for pace in _OTHER_PACES:
        remedy = "give your server's pace as timing.seconds_per_token, or a recording"
        paced = replace(timing, seconds_per_token=pace)
        yield Variant(f"timing.seconds_per_token={pace}", remedy, replicas, paced)


def _longest_tokens(traffic: LoadedTraffic, pools: Sequence[int], layout: Layout) -> int:
    """Return the tokens of the longest request that fits its pool, with its reply."""
    lengths = (each.trace.prompt_tokens + each.trace.output_tokens for each in traffic.replicas)
    size = replayed_block_size(layout, traffic.replicas[0].trace.block_size)
    return max(
        int(tokens[tokens <= shape_of(pool, size, layout).longest_request()].max(initial=0))
        for tokens, pool in zip(lengths, pools, strict=True)
    )


def _ways_of_replying(settings: Analyze, is_told: bool) -> list[str]:
    """Return each way in which replies may come back, as far as the trace and settings tell."""
    if is_told:
        return ["recorded"]
    if settings.replies or settings.timing.serial:  # Serial timing generates nothing.
        return [settings.replies or "intact"]
    return list(REPLIES)
