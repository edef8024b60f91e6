"""The verb `calibrate`, from a log or a table of benchmarks to a file of costs."""

import shlex
from dataclasses import asdict
from pathlib import Path

from wakman.advisor.calibrate.hold_out import BenchmarkSplit, RequestSplit
from wakman.advisor.calibrate.measurements import Table, read_measurements
from wakman.advisor.calibrate.replay import Deployment
from wakman.advisor.calibrate.request_logs import overtakers, requests_of_recording
from wakman.advisor.calibrate.verdict import comparison_rows, facts_of, verdict
from wakman.cache.layout import fields_of
from wakman.conf.traffic_schema import Calibrate
from wakman.conf.words import words_of
from wakman.display.plain_text import printable
from wakman.display.rows import rows_csv
from wakman.errors import WakmanError
from wakman.experiments.runs.folder import run_folder
from wakman.experiments.runs.invocation import Invocation
from wakman.inputs.pool import is_pool_given, model_plan, settle_pool, with_pool
from wakman.inputs.telling import tell
from wakman.inputs.traffic import with_step_limits
from wakman.progress import progress
from wakman.traffic.costs import costs_json
from wakman.traffic.fleet import Fleet
from wakman.traffic.reading.recordings import is_recording, read_recording
from wakman.traffic.timing import STEP_LIMITS, Timing

_OVERTAKING = 0.02
"""Noise alone may let this share of the requests pass another."""
_SAY_HOW_MANY = "If several shared the load, set fleet.replicas, or the costs will be too low"


def run(invocation: Invocation[Calibrate]) -> Path:
    if invocation.settings.log is None:
        raise WakmanError("name a recording, a log, or the results of benchmarks, as log=FILE")
    log = Path(invocation.settings.log)
    findings: list[str] = []
    split: RequestSplit | BenchmarkSplit
    try:
        if not log.is_dir() and is_recording(log):
            invocation, split = _recording(invocation, log, findings)
            source = log.name
        else:
            invocation = _with_given_pool(invocation)
            source, split = _log_or_table(invocation, log, findings)
    finally:  # What was left out may be why too little is left.
        for finding in dict.fromkeys(findings):
            tell(finding)
    with run_folder(invocation, ["costs.json", "calibration.csv"]) as folder:
        with progress("Fitting the costs"):
            calibration = split.calibrate(invocation.settings.experts)
        if (fleet := split.deployment.fleet).replicas > 1:
            tell(f"Fitted as {fleet.replicas} engines behind fleet.router={fleet.router}")
        facts = {"source": source, **facts_of(calibration)}
        folder.write("costs.json", costs_json(calibration.fit.costs, **facts))
        folder.write("calibration.csv", rows_csv(comparison_rows(calibration)))
        use = _use(folder.path / "costs.json", split.deployment, calibration.fit.cache_tokens)
        folder.record(error=facts["error"], use=use)
    print(verdict(calibration))
    print(f"Wrote costs.json and calibration.csv to {printable(str(folder.path))}. To use them:")
    print(f"  {printable(use)}")
    return folder.path


def _recording(
    invocation: Invocation[Calibrate], log: Path, findings: list[str]
) -> tuple[Invocation[Calibrate], RequestSplit]:
    settings, plan, recording = invocation.settings, model_plan(invocation), read_recording(log)
    told = {"block_size": recording.trace.block_size, "time_unit": "s", "setup": None}
    for name, value in told.items():
        if getattr(settings, name) not in (None, value):
            raise WakmanError(f"{log} is a recording, which leaves no room for {name}")
    if settings.fleet.replicas > 1:
        raise WakmanError(f"{log} is a recording of one engine, so it takes no fleet.replicas")
    requests = requests_of_recording(log, recording)
    invocation = with_pool(invocation, recording.cache_tokens, recording.layout)
    invocation = with_step_limits(invocation, recording.step_limits)
    invocation = settle_pool(invocation, plan, recording.trace.block_size, is_told=True)
    settings = invocation.settings
    pool = settings.cache.tokens if is_pool_given(invocation) else recording.cache_tokens
    if recording.shed:
        findings.append(f"It lacks {recording.shed:,} requests, so the costs will be too high")
    if recording.cut_short:
        findings.append("Its last request is cut short, and left out")
    deployment = Deployment(settings.timing, settings.cache.layout(), pool)
    return invocation, RequestSplit(requests, deployment, settings.hold_out)


def _with_given_pool(invocation: Invocation[Calibrate]) -> Invocation[Calibrate]:
    settings, plan = invocation.settings, model_plan(invocation)
    if settings.cache.blocks and not (plan or settings.block_size or settings.cache.groups):
        raise WakmanError("here cache.blocks needs model=PATH or block_size=N, for a block's size")
    return settle_pool(invocation, plan, settings.block_size or 0)


def _log_or_table(
    invocation: Invocation[Calibrate], log: Path, findings: list[str]
) -> tuple[str, RequestSplit | BenchmarkSplit]:
    settings = invocation.settings
    pool = settings.cache.tokens if is_pool_given(invocation) else None
    layout, is_router_known = settings.cache.layout(), "fleet.router" in invocation.given
    deployment = Deployment(settings.timing, layout, pool, settings.fleet, is_router_known)
    found = read_measurements(log, settings.setup, settings.time_unit, findings)
    is_alone, name = settings.fleet.replicas == 1, log.absolute().name
    if isinstance(found, Table):
        if is_alone and found.engines > 1:
            findings.append(f"Warning: the server had {found.engines} engines. {_SAY_HOW_MANY}")
        split = BenchmarkSplit(found.benchmarks, deployment, settings.hold_out)
        return f"{name}, {found.setup}", split
    requests = found.requests(settings.block_size, settings.time_unit, not pool, findings)
    if is_alone and (count := overtakers(requests)) > max(2, _OVERTAKING * len(requests.trace)):
        findings.append(
            f"Warning: {count:,} requests got a first token before one that came earlier, which "
            f"one engine that serves in order does not allow. {_SAY_HOW_MANY}"
        )
    return name, RequestSplit(requests, deployment, settings.hold_out, found.run_sizes)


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
    keys = {f"timing.{name}": value for name, value in {"costs": str(costs), **timing}.items()}
    keys |= {f"cache.{name}": value for name, value in cache.items() if value is not None}
    fleet = asdict(deployment.fleet).items()
    keys |= {f"fleet.{name}": value for name, value in fleet if value != getattr(Fleet, name)}
    return shlex.join(["wakman", "compare", "timing=batched", *words_of(keys)])
