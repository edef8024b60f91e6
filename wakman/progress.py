"""Shows that a long task is under way, and stays silent for a short one."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Event, Thread
from typing import Any

from tqdm import tqdm

_QUIET_SECONDS, _TICK_SECONDS = 1.5, 0.5


@contextmanager
def progress(title: str, unit: str = "") -> Iterator[Any]:
    """Yield a bar whose clock runs by itself. It counts `unit`, or with none just shows the time.

    A bare clock would tell a log nothing, so only a terminal or a notebook gets one.
    """
    is_shown = unit or sys.stderr.isatty() or "ipykernel" in sys.modules
    layout = "{desc}" + f": {{n}} {unit} done" * bool(unit) + " [{elapsed}]"
    timing: dict[str, Any] = {"delay": _QUIET_SECONDS, "mininterval": _TICK_SECONDS, "miniters": 0}
    ended = Event()

    def tick() -> None:
        while not ended.wait(_TICK_SECONDS):
            bar.update(0)

    with tqdm(desc=title, bar_format=layout, leave=False, disable=not is_shown, **timing) as bar:
        (clock := Thread(target=tick, daemon=True)).start()
        try:
            yield bar
        finally:
            ended.set()
            clock.join()
