"""Decides what to recommend: the choice with the least worst-case regret, if it beats LRU."""

from collections.abc import Mapping, Sequence

from wakman.advisor.analyze.findings import Case, CaseResult

WORTHWHILE_GAIN = 0.005
"""A smaller difference in hit rate counts as a tie."""


def worst_regrets(outcomes: Mapping[Case, CaseResult], prompt_tokens: int) -> dict[str, float]:
    """Return the furthest that each agent falls behind the best one in any case."""
    regrets: dict[str, float] = {}
    for case, outcome in outcomes.items():
        best = max(other.hit_tokens for rival, other in outcomes.items() if rival[1:] == case[1:])
        regret = (best - outcome.hit_tokens) / prompt_tokens
        regrets[case.agent] = max(regrets.get(case.agent, 0.0), regret)
    return regrets


def choose_contender(choices: Sequence[str], regrets: Mapping[str, float]) -> str:
    """Return the choice other than LRU with the best worst case."""
    rivals = [agent for agent in choices if agent != "lru"]
    # auto follows traffic that changes, so it wins a near tie.
    return min(rivals, key=lambda agent: regrets[agent] - WORTHWHILE_GAIN * (agent == "auto"))


def is_worthwhile(gain: float) -> bool:
    return gain >= WORTHWHILE_GAIN


def overturns(other_gain: float, gain: float) -> bool:
    """Tell whether the advice for `gain` is clearly wrong where the gain is the other one."""
    if is_worthwhile(gain):
        return other_gain <= -WORTHWHILE_GAIN
    return other_gain >= 2 * WORTHWHILE_GAIN


def recommend(contender: str, gain: float, regrets: Mapping[str, float]) -> str:
    """Return the contender if its gain on LRU is worthwhile and it is as safe, or else `lru`."""
    is_safe = regrets[contender] <= regrets["lru"] + WORTHWHILE_GAIN
    return contender if is_safe and is_worthwhile(gain) else "lru"
