"""Selectors by name or path."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from wakman.errors import WakmanError, unknown
from wakman.policies.registry import ARM_SETS, POLICIES, Arm, parse_arms
from wakman.selection.auto import Auto
from wakman.selection.base import Fixed, Selector
from wakman.selection.file import load_selector
from wakman.selection.heuristic import TUNED_MARGIN, TUNED_WINDOW_SECONDS, Heuristic

SHIPPED = Path(__file__).parent / "shipped"


def _shipped(learner: str, arms: tuple[Arm, ...]) -> Selector:
    files = {name: SHIPPED / f"{learner}-{name}.safetensors" for name in ARM_SETS}
    files = {name: path for name, path in files.items() if path.exists()}
    for name, path in files.items():
        if set(parse_arms(name)) == set(arms):
            return load_selector(path)
    raise WakmanError(
        f"{learner} is shipped for arms={', '.join(files)} only; for other arms, run "
        f"`wakman train agent={learner} arms=...` and give the exported file as the agent"
    )


SELECTORS: dict[str, Callable[[tuple[Arm, ...]], Selector]] = {
    "auto": Auto,
    "wakman": lambda arms: Heuristic(),  # As published, so with the paper's arms.
    "wakman_tuned": lambda arms: Heuristic(arms, TUNED_WINDOW_SECONDS, TUNED_MARGIN),
    "linucb": partial(_shipped, "linucb"),
    "thompson": partial(_shipped, "thompson"),
    "ppo": partial(_shipped, "ppo"),
}


def names_a_file(name: str) -> bool:
    return not name.isidentifier() or Path(name).is_file()


def make_selector(name: str, arms: tuple[Arm, ...]) -> Selector:
    """A file uses its own arms, and a policy's name stands for that policy alone."""
    if name in POLICIES:
        return Fixed(Arm(name))
    if name in SELECTORS:
        return SELECTORS[name](arms)
    if names_a_file(name):
        return load_selector(name)
    raise unknown("selector", name, [*SELECTORS, *POLICIES, "or the path of a selector file"])
