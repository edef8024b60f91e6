"""Selectors, which switch a running engine among arms, and the observations that they get.

A `Monitor` turns the engine's content-free `Events` into features, and runs a *shadow* cache for
each arm's eviction policy. At every step a `Selector` reads the monitor and chooses an arm.
"""

from wakman.cache.events import ADMIT, FINISH, PREEMPT, RESUME, Events
from wakman.selection.auto import Auto
from wakman.selection.base import Selector
from wakman.selection.control import LearnedControl
from wakman.selection.features import register_feature
from wakman.selection.file import load_selector, save_selector
from wakman.selection.heuristic import Heuristic
from wakman.selection.learned import LearnedSelector
from wakman.selection.monitor import Evidence, Monitor
from wakman.selection.registry import register_selector

__all__ = [
    "ADMIT",
    "FINISH",
    "PREEMPT",
    "RESUME",
    "Auto",
    "Events",
    "Evidence",
    "Heuristic",
    "LearnedControl",
    "LearnedSelector",
    "Monitor",
    "Selector",
    "load_selector",
    "register_feature",
    "register_selector",
    "save_selector",
]
