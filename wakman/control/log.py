"""Our lines in vLLM's log."""

import logging
import traceback
from datetime import UTC, datetime
from pathlib import Path

from wakman.errors import WakmanError

logger = logging.getLogger("vllm.wakman")  # Under vLLM's, to get its handlers and its level.


def wall_time() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def describe(error: BaseException) -> str:
    """Another's message is left out, since it could hold a block's hash. The place is given."""
    if isinstance(error, WakmanError):
        return str(error)
    frames = traceback.extract_tb(error.__traceback__)[-3:]
    places = " > ".join(f"{Path(frame.filename).name}:{frame.lineno}" for frame in frames)
    return f"{type(error).__name__} at {places}"
