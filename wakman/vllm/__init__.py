"""What runs inside vLLM. `Scheduler` is for --scheduler-cls, and `Routes` for --middleware.

vLLM imports this package in every process, so it loads nothing until one of them is asked for.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from wakman.vllm.routes import Routes
    from wakman.vllm.scheduler import Scheduler

__all__ = ["Routes", "Scheduler"]

_MODULES = {"Scheduler": "scheduler", "Routes": "routes"}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
