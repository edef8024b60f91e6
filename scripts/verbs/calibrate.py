"""wakman calibrate: fit the costs of timing=batched to a real server's latencies.

log=FILE          a recording, a log with each request's times, or a table of benchmarks
hold_out=SHARE    the last requests, or the settings, that judge the fit and stay out of it (0.5)
setup=NAME        in a table of several models or GPUs, the one to fit; some of its words will do
experts=BOOL      whether the model is a mixture of experts (as the data suggest)
out=DIR           for costs.json and calibration.csv (a new folder in runs/)
overwrite=true    replace an earlier run in that folder

A recording tells these. For the others, give the server's own:

timing.max_num_seqs=N            (256)
timing.max_num_batched_tokens=N  (8192)
cache.tokens=N    the pool's usable size (ample for a log, and fitted for a table);
                  `model` and the other `cache` keys are as in `compare`
block_size=N      a log's tokens a block (what its hash_ids tell, or 16)
time_unit=UNIT    s, ms, us or ns, for times whose names do not tell it (inferred and printed)
"""

import shlex
from itertools import chain
from pathlib import Path

from wakman.advisor.calibrate.benchmark_tables import choose_setup, is_benchmark, read_benchmarks
from wakman.advisor.calibrate.columns import read_fields
from wakman.advisor.calibrate.hold_out import BenchmarkSplit, RequestSplit
from wakman.advisor.calibrate.replay import Deployment
from wakman.advisor.calibrate.request_logs import RequestLog, requests_of_recording
from wakman.advisor.calibrate.verdict import comparison_rows, facts_of, verdict
from wakman.cache.layout import fields_of
from wakman.conf.traffic_schema import Calibrate
from wakman.display.plain_text import printable
from wakman.display.rows import rows_csv
from wakman.errors import WakmanError
from wakman.experiments.runs.folder import run_folder
from wakman.experiments.runs.invocation import Invocation
from wakman.scripts.hydra_bridge.grammar import words_of
from wakman.scripts.inputs.pool import model_plan, settle_pool, take_pool
from wakman.scripts.inputs.telling import tell
from wakman.scripts.inputs.traffic import take_step_limits
from wakman.traffic.costs import costs_json
from wakman.traffic.reading.recordings import is_recording, read_recording
from wakman.traffic.timing import STEP_LIMITS, Timing


def run(invocation: Invocation[Calibrate]) -> Path:
    if invocation.settings.log is None:
        raise WakmanError("name a recording, a log or a table of benchmarks, as log=FILE")
    log = Path(invocation.settings.log)
    findings: list[str] = []
    split: RequestSplit | BenchmarkSplit
    if is_recording(log):
        source, split = log.name, _recording(invocation, log, findings)
    else:
        source, split = _log_or_table(invocation, log, findings)
    for finding in findings:
        tell(finding)
    with run_folder(invocation, ["costs.json", "calibration.csv"]) as folder:
        calibration = split.calibrate(invocation.settings.experts)
        facts = {"source": source, **facts_of(calibration)}
        folder.write("costs.json", costs_json(calibration.fit.costs, **facts))
        folder.write("calibration.csv", rows_csv(comparison_rows(calibration)))
        use = _use(folder.path / "costs.json", split.deployment, calibration.fit.cache_tokens)
        folder.record(error=facts["error"], use=use)
    print(verdict(calibration))
    print(f"Wrote costs.json and calibration.csv to {printable(str(folder.path))}. To use them:")
    print(f"  {printable(use)}")
    return folder.path


def _recording(invocation: Invocation[Calibrate], log: Path, findings: list[str]) -> RequestSplit:
    settings, plan, recording = invocation.settings, model_plan(invocation), read_recording(log)
    told = {"block_size": recording.trace.block_size, "time_unit": "s", "setup": None}
    for name, value in told.items():
        if getattr(settings, name) not in (None, value):
            raise WakmanError(f"{log} is a recording, which leaves no room for {name}")
    requests = requests_of_recording(log, recording)
    take_pool(invocation, recording.cache_tokens, recording.layout)
    take_step_limits(invocation, settings.timing, recording.step_limits)
    is_given = settle_pool(invocation, plan, recording.trace.block_size, is_told=True)
    pool = settings.cache.tokens if is_given else recording.cache_tokens
    if recording.shed:
        findings.append(f"It lacks {recording.shed:,} requests, so the costs will be too high")
    if recording.cut_short:
        findings.append("Its last request is cut short, and left out")
    return RequestSplit(
        requests, Deployment(settings.timing, settings.cache.layout(), pool), settings.hold_out
    )


def _log_or_table(
    invocation: Invocation[Calibrate], log: Path, findings: list[str]
) -> tuple[str, RequestSplit | BenchmarkSplit]:
    settings = invocation.settings
    plan = model_plan(invocation)
    if settings.cache.blocks and not (plan or settings.block_size or settings.cache.groups):
        raise WakmanError("here cache.blocks needs model=PATH or block_size=N, for a block's size")
    is_given = settle_pool(invocation, plan, settings.block_size or 0)
    pool = settings.cache.tokens if is_given else None
    deployment = Deployment(settings.timing, settings.cache.layout(), pool)
    rows = read_fields(log, findings)
    if (first := next(rows, None)) is None:
        raise WakmanError(f"{log} holds no requests and no benchmarks")
    rows = chain([first], rows)
    if is_benchmark(first):
        setups = read_benchmarks(rows, settings.time_unit)
        name = choose_setup(list(setups), settings.setup)
        findings.append(f"Read as a table, with {len(setups[name]):,} benchmarks of {name}")
        return f"{log.name}, {name}", BenchmarkSplit(setups[name], deployment, settings.hold_out)
    if settings.setup is not None:
        raise WakmanError(f"setup applies to a table of benchmarks, and {log} is a log of requests")
    requests = RequestLog(rows).requests(
        settings.block_size, settings.time_unit, not pool, findings
    )
    return log.name, RequestSplit(requests, deployment, settings.hold_out)


def _use(costs: Path, deployment: Deployment, fitted_pool: int | None) -> str:
    """Return a command that simulates the engine that was measured."""
    limits = {name: getattr(deployment.timing, name) for name in STEP_LIMITS}
    timing = {name: limit for name, limit in limits.items() if limit != getattr(Timing, name)}
    cache = {"tokens": deployment.cache_tokens or fitted_pool}
    if deployment.layout.window_groups:
        fields = fields_of(deployment.layout)
        cache |= (
            {name: fields[name] for name in ("groups", "dense")} if "groups" in fields else fields
        )
    cache = {name: value for name, value in cache.items() if value is not None}
    words = words_of({"timing": {"costs": costs, **timing}, "cache": cache}, {})
    return shlex.join(["wakman", "compare", "timing=batched", *words])
