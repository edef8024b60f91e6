"""The registry of selectors, which builds one from a name or from the path of a file."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from wakman.admission.registry import ADMISSIONS, Admission
from wakman.errors import WakmanError, unknown
from wakman.names import ARM_SETS
from wakman.policies.registry import (
    POLICIES,
    Arm,
    claim_agent_name,
    names_admission,
    names_an_arm,
    parse_arm,
    parse_arms,
)
from wakman.selection.auto import Auto
from wakman.selection.base import Fixed, Selector
from wakman.selection.file import load_selector
from wakman.selection.heuristic import TUNED, TUNED_FOR_SERVING, Heuristic
from wakman.selection.rules import Dither, Threshold

SHIPPED = Path(__file__).parent / "shipped"

SelectorClass = TypeVar("SelectorClass", bound=type[Selector])
Parameters = Mapping[str, Mapping[str, Any]]
"""The keywords of each policy or selector, by its name."""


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


def _controller(name: str, arms: tuple[Arm, ...]) -> Selector:
    """Load a shipped controller, which brings its own arm."""
    return load_selector(SHIPPED / f"{name}.safetensors")


def _published(arms: tuple[Arm, ...], **parameters: Any) -> Selector:
    """Build the paper's heuristic, over the paper's own arms unless `arms` name admission."""
    return Heuristic(arms if names_admission(arms) else "paper", **parameters)


def _tuned(arms: tuple[Arm, ...], **parameters: Any) -> Selector:
    return Heuristic(arms, **(TUNED_FOR_SERVING if names_admission(arms) else TUNED) | parameters)


SELECTORS: dict[str, Callable[..., Selector]] = {
    "auto": Auto,
    "wakman": _published,
    "wakman_tuned": _tuned,
    "dither": Dither,
    "threshold": Threshold,
    "linucb": partial(_shipped, "linucb"),
    "thompson": partial(_shipped, "thompson"),
    "ppo": partial(_shipped, "ppo"),
    "tuned": partial(_controller, "tuned"),
    "learned": partial(_controller, "learned"),
}


def register_selector(name: str) -> Callable[[SelectorClass], SelectorClass]:
    """Make a selector available by name, as an agent and for a server.

    The class is built with a tuple of `Arm`s, and then its parameters as keywords.

    Args:
        name: A letter, followed by letters, digits or underscores.

    Returns:
        A decorator for a subclass of `Selector`, which returns the class unchanged.

    Raises:
        WakmanError: From the decorator, if the name is malformed, or is another agent's.
    """

    def register(selector_class: SelectorClass) -> SelectorClass:
        claim_agent_name("selector", name)
        SELECTORS[name] = selector_class
        return selector_class

    return register


def names_a_file(name: str) -> bool:
    return not name.isidentifier() or Path(name).is_file()


def arm_named(name: str, parameters: Parameters | None = None) -> Arm | None:
    """Return the arm that an agent's name stands for, or None if it stands for none."""
    if name in POLICIES:  # The policy may have a parameter with no default.
        return Arm(name, (parameters or {}).get(name, {}))
    if name in ADMISSIONS and name not in SELECTORS and not Path(name).is_file():
        raise WakmanError(f"{name} is an admission policy; pair it, as in return_time+{name}")
    if names_an_arm(name) and not name.endswith(".safetensors") and not Path(name).is_file():
        return _with_parameters(parse_arm(name), parameters or {})
    return None


def _with_parameters(arm: Arm, parameters: Parameters) -> Arm:
    """Fill in the parameters that the arm does not give itself."""
    admission = arm.admission and Admission(
        arm.admission.policy,
        {**parameters.get(arm.admission.policy, {}), **arm.admission.parameters},
    )
    return Arm(arm.policy, {**parameters.get(arm.policy, {}), **arm.parameters}, admission)


def make_selector(
    name: str, arms: tuple[Arm, ...], parameters: Parameters | None = None
) -> Selector:
    """Build a selector. A file brings its own arms, and an arm's name gives that arm alone."""
    own = (parameters or {}).get(name, {})
    if arm := arm_named(name, parameters):
        return Fixed(arm)
    if name in SELECTORS:
        try:
            return SELECTORS[name](arms, **own)
        except TypeError as error:
            raise WakmanError(f"cannot build {name}: {error}") from error
    if names_a_file(name):
        return load_selector(name)
    raise unknown("selector", name, [*SELECTORS, *POLICIES, "or the path of a selector file"])


def make_arms(arms: Any, parameters: Parameters, agents: Sequence[str]) -> tuple[Arm, ...]:
    """Return the arms with their parameters. Any other parameters must be for one of `agents`."""
    parsed = parse_arms(arms)
    pairs = [*parsed, *filter(None, (arm_named(n) for n in agents if n not in POLICIES))]
    names = [arm.policy for arm in pairs] + [arm.admission.policy for arm in pairs if arm.admission]
    names += [name for name in agents if name in POLICIES | SELECTORS or name == "oracle"]
    if not isinstance(parameters, Mapping):
        raise WakmanError(f"parameters must give each name its own, not {parameters!r}")
    for name, own in parameters.items():
        if name not in names:
            raise unknown("name in parameters", name, dict.fromkeys(names))
        if not isinstance(own, Mapping):
            raise WakmanError(f"name a parameter too, as in parameters.{name}.KEY=VALUE")
    for name in parameters.keys() & ADMISSIONS.keys():
        given = [
            a.admission.parameters for a in pairs if a.admission and a.admission.policy == name
        ]
        for key in parameters[name]:
            if given and all(key in own for own in given):
                raise WakmanError(f"every arm with {name} gives its own {key}; list other arms")
    return parse_arms([_with_parameters(arm, parameters) for arm in parsed])
