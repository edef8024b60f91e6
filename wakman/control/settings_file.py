"""Watches the file whose settings a running server follows, such as one of a ConfigMap."""

import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml

from wakman.control.log import describe, logger
from wakman.errors import WakmanError, one_line
from wakman.files import expand_home
from wakman.traffic.reading.sources import open_text

_POLL_SECONDS = 1.0
_MAX_CHARACTERS = 65_536

Check = Callable[[str, str], Any]
"""A function that returns a setting's value in its usual spelling, or raises `WakmanError`."""


def read_settings_file(path: Path, check: Check) -> dict[str, Any]:
    """Read YAML or JSON. `check` gets each value as text, since YAML takes `off` for false."""
    if not path.is_file():
        raise WakmanError(f"there is no file at {path}")
    with open_text(path) as file:
        text = file.read(_MAX_CHARACTERS + 1)
    if len(text) > _MAX_CHARACTERS:
        raise WakmanError(f"{path} has over {_MAX_CHARACTERS:,} characters")
    try:
        # YAML takes neither tabs nor the stray bytes of a comment in another encoding.
        root = yaml.compose(text.expandtabs().encode(errors="replace"), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise WakmanError(f"{path} is no YAML or JSON: {one_line(error)}") from None
    if not isinstance(root, yaml.MappingNode):  # An editor may have emptied it for a moment.
        raise WakmanError(f"{path} needs lines such as `mode: observe`")
    values: dict[str, Any] = {}
    for key, value in root.value:
        try:
            if not (isinstance(key.value, str) and isinstance(value.value, str)):
                raise WakmanError("a setting takes one value")
            if key.value in values:
                raise WakmanError(f"{key.value} is given twice")
            values[key.value] = check(key.value, value.value)
        except WakmanError as error:
            raise WakmanError(f"{path}, line {key.start_mark.line + 1}: {error}") from None
    return values


class SettingsFile:
    """A settings file, which a thread of its own reads so that a slow disk holds up no request."""

    def __init__(self, path: str, check: Check) -> None:
        self.path, self._check = Path(expand_home(path)), check
        self.values: dict[str, Any] | None = None
        """Those of the last good reading. They are replaced whole, and only when they differ."""
        self.problem = ""
        self._reading, self._stopped = threading.Lock(), threading.Event()
        self.read()
        threading.Thread(target=self._watch, name="wakman-settings", daemon=True).start()

    def read(self) -> None:
        if not self._reading.acquire(timeout=_POLL_SECONDS):
            return
        try:
            if (values := read_settings_file(self.path, self._check)) != self.values:
                self.values = values
            self.problem = ""
        except Exception as error:
            if (problem := describe(error)) != self.problem:
                logger.error("wakman keeps its settings as they are: %s.", problem)
            self.problem = problem
        finally:
            self._reading.release()

    def close(self) -> None:
        self._stopped.set()

    def _watch(self) -> None:
        while not self._stopped.wait(_POLL_SECONDS):
            self.read()
