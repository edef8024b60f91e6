"""wakman analyze: say what to run on your traffic, and what it will save.

trace=PATH        a file or folder: recordings, or logs in JSON, CSV or Parquet
skip_bad_rows=true  leave out the rows of a log that cannot be used, and count them
model=PATH        the model's folder, its config.json, or what `wakman doctor --json` printed;
                  a name serves for the line to paste alone
cache.gib_per_gpu=X  the KV cache's memory as vLLM logs it, with cache.tensor_parallel_size=N
                  and cache.pipeline_parallel_size=N; a recording tells its own pool
cache.gib=X       or that of all the replica's GPUs
cache.blocks=N    or the pool's usable blocks
cache.tokens=N    or its usable tokens, for each group
cache.dtype=NAME  fp8 and the like, if the server has --kv-cache-dtype
prefill_rate=N    the tokens that one GPU prefills in a second, for GPU-hours
timing=NAME       paced (the default), serial or batched
exact=true        replay every block of a long trace, however long that takes
workers=N         processes for the simulator (one a core)
out=DIR           for report.html, analysis.csv and predictor.safetensors (a new folder in runs/)
overwrite=true    replace an earlier run in that folder

What is inferred from the trace is printed, and these override it, for `compare` and `train` too:

format=NAME       mooncake, bailian, weka, dynamo, vidur or recording
block_size=N      the tokens that an id stands for
time_unit=UNIT    s, ms, us or ns
chained=BOOL      whether an equal id means an equal prefix
turns=HOW         whole or new: whether a turn's row holds its history, or only what it adds
start_gap=S       seconds between the starts of WEKA conversations (30)
subagent_clock=C  relative or absolute: whether a WEKA subagent's times restart at its entry
replies=HOW       intact or rewritten: whether a reply comes back as it was generated
replicas=HOW      apart (the default), or merged on one pool if the recordings share a key
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from joblib import cpu_count

from wakman.agents.analysis import analyze
from wakman.cache.layout import Layout
from wakman.cache.size import replayed_block_size, shape_of
from wakman.conf.traffic_schema import Analyze
from wakman.report.advice import AnalysisText
from wakman.report.analysis_page import render_analysis
from wakman.report.cautions import costs_facts, extrapolations, warn
from wakman.report.plain_text import printable
from wakman.report.wording import served_name
from wakman.runs.folder import run_folder
from wakman.runs.invocation import Invocation
from wakman.runs.provenance import provenance
from wakman.scripts.inputs.pool import model_plan, settle_pool
from wakman.scripts.inputs.traffic import check_pool, chosen_trace
from wakman.traffic.reading.reader import LoadedTraffic
from wakman.traffic.trace import REPLIES

_PREDICTOR = "predictor.safetensors"


def run(invocation: Invocation[Analyze]) -> Path:
    settings = invocation.settings
    plan = model_plan(invocation)
    traffic = chosen_trace(invocation)
    is_recorded = traffic.replicas[0].cache_tokens is not None
    block_size = traffic.replicas[0].trace.block_size
    is_given = settle_pool(invocation, plan, block_size, is_recorded)
    pools = [
        settings.cache.tokens if is_given else replica.cache_tokens or settings.cache.tokens
        for replica in traffic.replicas
    ]
    replies = _ways_of_replying(settings, traffic.tells_replies)
    layout, workers = settings.cache.layout(), settings.workers or cpu_count()
    check_pool(min(pools), block_size, layout)
    with run_folder(invocation, ["report.html", "analysis.csv", _PREDICTOR]) as folder:
        found = analyze(traffic, pools, replies, settings.timing, layout, workers, settings.exact)
        if plan and plan.reason:
            found = replace(found, recommended="lru")
        costs = {}
        if settings.timing.batched:
            costs = costs_facts(settings.timing, _longest_tokens(traffic, pools, layout))
        advice = AnalysisText(
            found,
            served_name(settings.model),
            plan.token_bytes if plan else None,
            settings.prefill_rate,
            pool_is_assumed=not (is_given or is_recorded),
            costs=costs.get("costs"),
            obstacle=plan.reason if plan else "",
            has_clock=traffic.has_clock,
        )
        warn(warnings := extrapolations([costs]))
        print(advice.text())
        folder.write("analysis.csv", advice.csv())
        folder.write(_PREDICTOR, found.learned().predictor)
        folder.record(
            recommended=found.recommended,
            serve=advice.command(),
            replies=found.replies,
            block_size=found.block_size,
            forecasts=found.learned().scores,
            **costs,
        )
        facts = {"Command": printable(provenance(invocation.verb, invocation.arguments)["command"])}
        facts |= {"Timing": settings.timing.name, "Replies": found.replies}
        findings = list(map(printable, traffic.findings))
        folder.write("report.html", render_analysis(advice, findings, facts, warnings))
    print(f"Wrote report.html, analysis.csv and {_PREDICTOR} to {printable(str(folder.path))}")
    return folder.path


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
