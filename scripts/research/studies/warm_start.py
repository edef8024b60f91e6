"""What a saved predictor is worth on the 20 mixes, and how good the forecasts are."""

from collections.abc import Iterable
from functools import cache
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

from wakman.display.rows import Row
from wakman.engines.sim_engine import SimEngine
from wakman.engines.spec import RunSpec
from wakman.experiments.evaluation import evaluate
from wakman.policies import Arm
from wakman.predictor.file import predictor_bytes
from wakman.predictor.predictor import Predictor
from wakman.predictor.scores import summarize
from wakman.traffic import Trace, Workload, generate

JOBS = list(product(Workload().mixes, range(5)))
OTHER_MIXES = (
    *("15-5-80", "75-15-10", "35-55-10", "10-35-55", "5-45-50", "60-25-15", "80-5-15"),
    *("5-30-65", "40-5-55", "15-20-65", "45-35-20", "30-65-5", "35-60-5", "25-5-70"),
    *("30-5-65", "40-35-25", "15-25-60", "55-25-20", "25-55-20", "35-35-30"),
)
"""The saved predictor has served an hour of each, with a restart in between."""
_FIRST_SEED = 10_500


def run(job: tuple[str, int]) -> Row:
    mix, seed = job
    trace, row = generate(Workload(), seed, mix), Row(workload=mix, seed=seed)
    row["lru"] = _serve(trace, Arm("lru"))[0]
    for start, saved in (("cold", b""), ("warm", _learned(OTHER_MIXES))):
        row[start], predictor = _serve_from(trace, saved)
        scores = summarize(predictor.scores.sums)
        for name in ("log_loss", "constant_log_loss", "calibration_error"):
            row[f"{start}_{name}"] = scores[name]
    return row


@cache
def _learned(mixes: Iterable[str]) -> bytes:
    saved = b""
    for seed, mix in enumerate(mixes, _FIRST_SEED):
        saved = predictor_bytes(_serve_from(generate(Workload(), seed, mix), saved)[1])
    return saved


def _serve_from(trace: Trace, saved: bytes) -> tuple[float, Predictor]:
    with TemporaryDirectory() as folder:
        (path := Path(folder, "predictor")).write_bytes(saved)
        rate, engine = _serve(trace, Arm("return_time", {"predictor": path} if saved else {}))
    (predictor,) = engine.pool.listeners
    assert isinstance(predictor, Predictor)
    return rate, predictor


def _serve(trace: Trace, arm: Arm) -> tuple[float, SimEngine]:
    engine = SimEngine()
    evaluate(arm, engine, trace, RunSpec())
    return int(engine.hit_tokens.sum()) / int(trace.prompt_tokens.sum()), engine
