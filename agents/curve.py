"""A learning curve that is made from steps, so that a run of few episodes has one too."""

from statistics import fmean, median
from typing import Any

import numpy as np

from wakman.arrays import Floats

_HOUR = 3600
_MAX_POINTS, _MIN_STEPS = 20, 64
_SMOOTHED_STEPS = 2048  # A point with fewer steps is too noisy, so it includes earlier ones.


def lead_of(info: dict[str, Any], hits: str = "lead_on_best_tokens") -> tuple[float, float]:
    """Return an episode's lead so far, and the whole of which that is a share."""
    if "lead_speed" in info:
        return info["lead_speed"], info.get("seconds", _HOUR) / _HOUR
    if "lead_turns" in info:
        return info["lead_turns"], info["baseline_turns"]
    return info[hits], info["prompt_tokens"]


class Curve:
    """Cuts a run into equal slices, and sums each environment's lead and whole in each slice."""

    def __init__(self, run_steps: int, envs: int, by_turns: bool) -> None:
        slices = min(max(run_steps // max(_MIN_STEPS, 4 * envs), 1), _MAX_POINTS)
        self._run_steps, self._by_turns = run_steps, by_turns
        self.sums: Floats = np.zeros((slices, envs, 2))

    def add(self, steps_before: int, env: int, before: Any, after: Any) -> None:
        """Add a step, from the `info` on either side of it."""
        (lead, whole), (lead_then, whole_then) = lead_of(after), lead_of(before)
        lead, whole, slices = lead - lead_then, whole - whole_then, len(self.sums)
        sums = self.sums[min(steps_before * slices // self._run_steps, slices - 1), env]
        # Scenarios differ in their turns by a factor of forty, and each is to count alike.
        sums += (lead / whole, 1.0) if self._by_turns else (lead, whole)

    def points(self, steps_taken: int) -> list[tuple[int, float]]:
        """Return the steps and the lead in percent, at the end of each slice so far.

        Leads in hits are medians over the environments, as a shadow is far off in an overload.
        """
        slices, points = len(self.sums), []
        reach = min(-(-_SMOOTHED_STEPS * slices // self._run_steps), max(slices // 4, 1))
        for index in range(min(steps_taken * slices // self._run_steps, slices)):
            sums = self.sums[max(index + 1 - reach, 0) : index + 1].sum(0).tolist()
            if leads := [100 * lead / whole for lead, whole in sums if whole]:
                steps = (index + 1) * self._run_steps // slices
                points.append((steps, round((fmean if self._by_turns else median)(leads), 3)))
        return points
