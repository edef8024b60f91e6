"""Selectors, which pick a policy from content-free events."""

from wakman.cache.events import ADMIT, FINISH, PREEMPT, RESUME
from wakman.selection.auto import Auto
from wakman.selection.base import Selector
from wakman.selection.features import feature_names, register_feature
from wakman.selection.file import load_selector, save_selector
from wakman.selection.heuristic import Heuristic
from wakman.selection.learned import LearnedSelector
from wakman.selection.monitor import Monitor
from wakman.selection.registry import register_selector

__all__ = [
    "ADMIT",
    "FINISH",
    "PREEMPT",
    "RESUME",
    "Auto",
    "Heuristic",
    "LearnedSelector",
    "Monitor",
    "Selector",
    "feature_names",
    "load_selector",
    "register_feature",
    "register_selector",
    "save_selector",
]
