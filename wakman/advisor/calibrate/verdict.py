"""Tells how well a calibration did: as a table, as facts for its costs file, and in words."""

from typing import Any

import numpy as np
from tabulate import tabulate

from wakman.advisor.calibrate.fitting import FIXED_TIME
from wakman.advisor.calibrate.hold_out import Calibration
from wakman.advisor.calibrate.replay import Latencies
from wakman.arrays import Floats
from wakman.display.rows import Row

_WORDS = {"ttft": "TTFT", "tpot": "time per token"}
_POOR_ERROR = 0.25


def comparison_rows(calibration: Calibration) -> list[Row]:
    """Set what was held out against its prediction: the means first, and then the details."""
    pairs = _pairs(calibration)
    rows = [(f"{name}_mean", *pair.mean(axis=1)) for name, pair in pairs.items()]
    for name, pair in pairs.items():
        if calibration.settings:
            rows += zip((f"{name} {each}" for each in calibration.settings), *pair, strict=True)
        else:
            rows += [(f"{name}_p{q}", *np.percentile(pair, q, axis=1)) for q in (50, 90, 99)]
    return [{"measure": name, "measured": float(a), "predicted": float(b)} for name, a, b in rows]


def relative_errors(calibration: Calibration) -> dict[str, Floats]:
    """Return each held-out request's or benchmark's error, as a share of what was measured."""
    errors = {}
    for name, (measured, predicted) in _pairs(calibration).items():
        errors[name] = np.abs(predicted[measured > 0] / measured[measured > 0] - 1)
    return errors


def facts_of(calibration: Calibration) -> dict[str, Any]:
    means = {f"{name}_mean": pair.mean(axis=1) for name, pair in _pairs(calibration).items()}
    error = {name: predicted / measured - 1 for name, (measured, predicted) in means.items()}
    error |= {f"{name}_median": np.median(e) for name, e in relative_errors(calibration).items()}
    return {
        "fitted_on": calibration.fitted_on,
        "held_out": calibration.held_out,
        "error": {name: round(float(share), 4) for name, share in error.items()},
        "identified": calibration.fit.identified,
        "assumed": calibration.fit.assumed,
        "fitted_cache_tokens": calibration.fit.cache_tokens,
    }


def is_poor(calibration: Calibration) -> bool:
    error, kind = facts_of(calibration)["error"], "median" if calibration.settings else "mean"
    return any(abs(error[f"{name}_{kind}"]) > _POOR_ERROR for name in _WORDS)


def verdict(calibration: Calibration) -> str:
    fit, error = calibration.fit, facts_of(calibration)["error"]
    each = "benchmark" if calibration.settings else "request"
    lines = [f"Fitted to {calibration.fitted_on}. On {calibration.held_out}, which were held out:"]
    for name, pair in _pairs(calibration).items():
        measured, predicted = 1000 * pair.mean(axis=1)
        lines.append(
            f"  The mean {_WORDS[name]} was {measured:,.1f} ms, and is predicted as "
            f"{predicted:,.1f} ms ({error[f'{name}_mean']:+.1%}). "
            f"The median {each} is off by {error[f'{name}_median']:.1%}."
        )
    if is_poor(calibration):
        lines.append(
            "That is a poor fit. Check the units in which the times were read, that "
            "timing.max_num_seqs, timing.max_num_batched_tokens and cache.tokens are the "
            "server's, and that it served nothing else."
        )
    values = {FIXED_TIME: fit.costs.step + fit.costs.weights, **fit.costs._asdict()}
    terms = [
        (name, f"{value:.3g}", "identified" if name in fit.identified else "partly assumed")
        for name, value in values.items()
        if name in (*fit.identified, *fit.assumed)
    ]
    lines += ["", tabulate(terms, ["Term", "Value", ""], disable_numparse=True), ""]
    if fit.assumed:
        lines.append("The data leave an assumed term open, so it leans on its usual proportion.")
    if fit.cache_tokens:
        lines.append(f"Some benchmarks ran out of a pool of about {fit.cache_tokens:,} tokens.")
    lines.append(f"Beyond {fit.costs.fitted_context:,.0f} tokens of context, these extrapolate.")
    return "\n".join(lines)


def _pairs(calibration: Calibration) -> dict[str, Floats]:
    """Return a row of the measurements that there are, and a row of their predictions."""
    columns = zip(Latencies._fields, calibration.measured, calibration.predicted, strict=True)
    return {name: np.array(pair)[:, ~np.isnan(pair[0])] for name, *pair in columns}
