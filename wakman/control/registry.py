"""The selectors and policies that one server can be told to use.

All are loaded and compiled before it is ready, so a later choice reads no file and stalls nothing.
"""

from contextlib import suppress

from wakman.control.settings import Settings
from wakman.errors import WakmanError
from wakman.extensions import load_extensions
from wakman.policies.registry import LRU, Arm, names_admission, parse_arms
from wakman.selection.admission_rule import AdmissionRule
from wakman.selection.base import Fixed, Selector, needs_gate
from wakman.selection.registry import SELECTORS, make_arms, make_selector


class Registry:
    def __init__(self, settings: Settings) -> None:
        load_extensions(settings.extensions)
        arms = make_arms(settings.arms, settings.parameters, [settings.selector])
        first = make_selector(settings.selector, arms, settings.parameters)
        self.policies: dict[str, Arm] = {arm.name: arm for arm in (LRU, *arms, *first.arms)}
        for arm in list(self.policies.values()):  # The guards overrule one half of an arm.
            for half in (arm.eviction, arm.under_lru) if arm.admission else ():
                self.policies.setdefault(half.name, half)
        self.admits = names_admission(self.policies.values())
        """Whether admission is on at the start."""
        self.has_gate = self.admits or needs_gate(first)
        self.rule = AdmissionRule([*dict.fromkeys(arm.admission for arm in parse_arms("serving"))])
        """The rule that admits once an operator turns admission on, where no arm names it."""
        self.selectors: dict[str, Selector] = {settings.selector: first}
        for name in SELECTORS:
            with suppress(WakmanError):  # A learner is shipped for some sets of arms only.
                selector = make_selector(name, arms)
                is_possible = self.has_gate or not needs_gate(selector)
                if is_possible and all(arm.name in self.policies for arm in selector.arms):
                    self.selectors.setdefault(name, selector)
        for name, arm in self.policies.items():
            self.selectors.setdefault(name, Fixed(arm))
