"""Settles what a step takes: from the settings, from a recording, or from a model and its GPU."""

from pathlib import Path
from typing import Any, NamedTuple

from wakman.advisor.calibrate.fitting import FIXED_TIME
from wakman.advisor.calibrate.hold_out import RequestSplit
from wakman.advisor.calibrate.replay import Deployment
from wakman.advisor.calibrate.request_logs import requests_of_recording
from wakman.advisor.calibrate.verdict import facts_of, is_poor
from wakman.display.plain_text import printable
from wakman.errors import WakmanError
from wakman.experiments.report.cautions import costs_name, measured_error
from wakman.experiments.runs.invocation import Invocation
from wakman.inputs.pool import WAY_TO_GPUS
from wakman.inputs.telling import tell
from wakman.inputs.traffic import suite_of
from wakman.models.architecture import read_architecture
from wakman.models.config import find_config
from wakman.models.gpus import gpu_named
from wakman.models.roofline import preset_for, roofline, roofline_error
from wakman.progress import progress
from wakman.traffic import Workload
from wakman.traffic.costs import NAME, Costs, load_costs, preset_names
from wakman.traffic.reading.reader import LoadedTraffic
from wakman.traffic.reading.recordings import files_by_recording, read_recording
from wakman.traffic.reading.sources import find_files
from wakman.traffic.timing import Timing

WAYS_TO_COSTS = (
    "give timing.costs, as the folder of `wakman calibrate` or a preset's name (reference is a "
    "dense 70B model on four H100s); or model=PATH with gpu=NAME and cache.tensor_parallel_size; "
    "or a recording as the trace"
)
"""The end of a sentence that says that the costs are unknown."""

_HOLD_OUT = 0.5
_UNMEASURED_ERROR, _MIN_ERROR = 0.2, 0.05


class SettledCosts(NamedTuple):
    """The costs of a step, where they come from, and how far they can be trusted."""

    costs: Costs
    source: Any
    """The value of `timing.costs` that gives these costs."""
    origin: str
    """One of `given`, `recording`, `preset` or `roofline`."""
    name: str
    error: float | None
    """The largest relative error that a check found, or None if there was no check."""
    note: str
    """The sentences that tell a reader where the times come from, and how far to trust them."""

    @property
    def margin(self) -> float:
        """A verdict must allow for steps that are slower or faster by this share."""
        return _UNMEASURED_ERROR if self.error is None else max(self.error, _MIN_ERROR)

    @property
    def assumes_loads(self) -> bool:
        """Whether `per_loaded` rests on a link's published speed, which a server may not reach."""
        return self.origin == "roofline" or self.source in preset_names()[1:]


def settle_costs(
    invocation: Invocation[Any], traffic: LoadedTraffic | None = None
) -> SettledCosts | None:
    """Return the costs of a call, or None if there are none.

    The first of these that exists is taken:

    1. `timing.costs`, if the user gave it.
    2. A fit to the times in the `traffic`, if it is a recording whose times identify the costs.
       That takes some seconds.
    3. The costs of `model` on `gpu`: a preset's if one matches, and else a roofline.

    No verdict may rest on the default, `reference`. With None, leave the verdict out and print
    `WAYS_TO_COSTS`, or call `require_costs` instead.
    """
    settings = invocation.settings
    if any(key.split(".")[:2] == ["timing", "costs"] for key in invocation.given):
        source, name = settings.timing.costs, costs_name(settings.timing)
        return _stored(source, "given", name)
    settled = None
    if traffic and traffic.replicas[0].cache_tokens:
        settled = _fitted(Path(settings.trace))
    if not settled and settings.gpu:
        settled = _of_model(settings)
    if settled:
        tell(f"The costs are {settled.name}")
    return settled


def require_costs(
    invocation: Invocation[Any], traffic: LoadedTraffic | None = None
) -> SettledCosts:
    """Settle the costs, or refuse with the ways to give them."""
    if settled := settle_costs(invocation, traffic):
        return settled
    raise WakmanError(f"the answer depends on how long a step takes on your GPUs; {WAYS_TO_COSTS}")


def with_models_costs(
    invocation: Invocation[Any], traffic: LoadedTraffic | Workload
) -> Invocation[Any]:
    """Return a call of `compare` or `train` with the costs of its model, where it needs them.

    `reference` is the benchmark's default, and says nothing of a model that the user names.
    """
    settings = invocation.settings
    is_modelled = settings.timing.batched and not settings.engine.keeps_own_time
    if not (is_modelled and (settings.model or settings.gpu)) or suite_of(settings):
        return invocation
    costs = require_costs(invocation, traffic if isinstance(traffic, LoadedTraffic) else None)
    return invocation.with_values("timing", costs=costs.source)


def _stored(source: Any, origin: str, name: str) -> SettledCosts:
    note = f"Times are modelled, with the costs {printable(name)}. "
    if (error := measured_error(source)) is None:
        note += (
            "They were never measured against a server, so their error is unknown and may be "
            "large; `wakman calibrate` fits your own."
        )
    else:
        note += f"On the runs held out from their fit, their error was up to {error:.0%}."
    return SettledCosts(load_costs(source), source, origin, name, error, note)


def _computed(costs: Costs, origin: str, name: str, error: float, note: str) -> SettledCosts:
    return SettledCosts(costs, {NAME: name, **costs._asdict()}, origin, name, error, note)


def _fitted(path: Path) -> SettledCosts | None:
    """Fit the largest recording, with the pool and the limits that its server had."""
    files = find_files(path, [])
    file, *later = max(
        (list(parts.values()) for parts in files_by_recording(files)),
        key=lambda parts: sum(part.stat().st_size for part in parts),
    )
    recording = read_recording(file, len(files) > 1, later)
    limits = {name: limit for name, limit in recording.step_limits._asdict().items() if limit}
    try:
        if recording.shed:
            raise WakmanError(f"it lacks {recording.shed:,} requests, which slowed the others")
        server = Deployment(Timing("batched", **limits), recording.layout, recording.cache_tokens)
        split = RequestSplit(requests_of_recording(file, recording), server, _HOLD_OUT)
        with progress("Fitting the costs"):
            calibration = split.calibrate()
        if open_ := [n for n in (FIXED_TIME, "per_token") if n not in calibration.fit.identified]:
            raise WakmanError(f"its times leave {open_[0]} open")
        if is_poor(calibration):
            raise WakmanError("no costs predict its times well")
    except WakmanError as error:
        tell(f"The recording gives no costs, since {error}")
        return None
    worst = max(map(abs, facts_of(calibration)["error"].values()))
    note = (
        f"Times are modelled, with costs fitted to {calibration.fitted_on} of the recording. "
        f"On {calibration.held_out}, their error was up to {worst:.0%}."
    )
    return _computed(calibration.fit.costs, "recording", "fitted to the recording", worst, note)


def _of_model(settings: Any) -> SettledCosts:
    cache, gpu = settings.cache, gpu_named(settings.gpu)
    gpus, dtype = cache.tensor_parallel_size, str(cache.dtype)
    try:
        if not (config := settings.model and find_config(settings.model)):
            raise WakmanError("it needs model=PATH, of a model's config.json")
        if (cache.pipeline_parallel_size or 1) > 1:
            raise WakmanError("wakman cannot estimate the steps of a pipeline of GPUs")
        model = read_architecture(config)
    except WakmanError as error:
        raise WakmanError(f"gpu gives no costs here: {error}. Give timing.costs") from None
    if not gpus:
        raise WakmanError(f"gpu needs {WAY_TO_GPUS}")
    if (gigabytes := (model.dense_bytes + model.expert_bytes) / 1e9) > gpus * gpu.gigabytes:
        raise WakmanError(
            f"the model's {gigabytes:,.0f} GB of weights do not fit on {gpus} of {gpu.name}; "
            "give the GPUs of a replica as cache.tensor_parallel_size"
        )
    value_bytes = 1 if "fp8" in dtype else 4 if dtype == "float32" else 2
    if value_bytes == 2 and (preset := preset_for(model, gpu, gpus)):
        return _stored(preset, "preset", preset)
    name, worst = f"estimated for {gpus} of {gpu.name}", roofline_error(bool(model.expert_weights))
    note = (
        f"Times are an estimate: a roofline of the model's config, with weights of "
        f"{model.expert_bits} bits, on {gpus} of {gpu.name}. For such models on H100s, its steps "
        f"differ from the measured presets' by up to {worst:.0%}; `wakman calibrate` fits your own."
    )
    return _computed(roofline(model, gpu, gpus, value_bytes), "roofline", name, worst, note)
