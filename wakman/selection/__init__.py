"""Selectors, which pick a policy from content-free events."""

from wakman.selection.auto import Auto
from wakman.selection.base import Selector
from wakman.selection.features import feature_names
from wakman.selection.file import load_selector, save_selector
from wakman.selection.heuristic import Heuristic
from wakman.selection.learned import LearnedSelector
from wakman.selection.monitor import Monitor

__all__ = [
    "Auto",
    "Heuristic",
    "LearnedSelector",
    "Monitor",
    "Selector",
    "feature_names",
    "load_selector",
    "save_selector",
]
