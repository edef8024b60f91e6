"""Says whether a selector that was just trained should take the place of `auto`."""

from collections.abc import Sequence
from typing import NamedTuple

from wakman.experiments.report.service import ServiceSummary
from wakman.experiments.report.summary import Summary


class Verdict(NamedTuple):
    is_better: bool
    """Whether the selector's lead on `auto` is above zero by more than its 95% interval."""
    text: str


def verdict_on(summary: Summary, learner: str, auto: str, assumed: Sequence[str] = ()) -> Verdict:
    """Judge a learner against `auto` over the same arms, by the measure that ranks `summary`.

    `assumed` are the keys that describe a user's server but were left at their defaults. If there
    are any, the learner is never called better.
    """
    lead = summary.advantage(learner, auto)
    found = (
        f"By {summary.measure} on traffic that it did not train on, "
        f"{learner} is {summary.standing(learner, auto)}"
    )
    if not summary.has_intervals:
        reason = "A single run is no evidence of a gain"
        return Verdict(False, f"{found}. {reason}, so keep {auto}, or judge on more traffic.")
    if not lead.is_clear_gain:
        return Verdict(False, f"{found}. Keep {auto}, the default.")
    if assumed:
        reason = (
            f"That is with the default {' and '.join(assumed)}, and says nothing of your server"
        )
        return Verdict(False, f"{found}. {reason}. Keep {auto}, or train again with your own.")
    if isinstance(summary, ServiceSummary):
        lost = summary.lead(auto, learner, "turns_per_minute")
        found += f", but it serves {lost} fewer turns a minute" * lost.is_clear_gain
    return Verdict(True, f"{found}. That is a clear gain on {auto} over the same arms.")
