"""The settings that can change while a server runs, and where each of its settings came from."""

from collections.abc import Mapping
from dataclasses import asdict, fields
from typing import Any, NamedTuple

from wakman.admission_config import AdmissionConfig, max_hold_of
from wakman.control.log import logger, wall_time
from wakman.control.registry import Registry
from wakman.control.settings import MANAGE, OBSERVE, Settings, mode_named
from wakman.control.settings_file import SettingsFile
from wakman.errors import WakmanError, unknown

LIVE_KEYS = ("mode", "selector", "policy", "admission", "max_hold")
_SWITCH = {"true": True, "on": True, "false": False, "off": False}


class Change(NamedTuple):
    value: Any
    source: str
    """One of `default`, `environment`, `config`, `file` or `route`."""
    time: str


class LiveSettings:
    """The settings as they stand. The later change wins, and a file changes what it alters."""

    def __init__(self, settings: Settings, registry: Registry, sources: Mapping[str, str]) -> None:
        self._registry, now = registry, wall_time()
        values = asdict(settings) | {"mode": mode_named(settings.mode), "policy": None}
        values["admission"] = registry.admits
        sources = {
            "admission": sources.get("arms") or sources.get("selector", "default"),
            **sources,
        }
        self._entries = {
            name: Change(value, sources.get(name, "default"), now) for name, value in values.items()
        }
        self._at_start = dict(self._entries)
        self._from_file: dict[str, Any] = {}
        self.file = None
        if settings.settings_file:
            self.file = SettingsFile(settings.settings_file, self.checked)
            if self.file.values is None and self["mode"] == MANAGE:
                logger.warning("wakman only observes until it can read its settings file.")
                # That file may be what holds it back. Whatever it says later is a change.
                self._from_file = {"mode": ""}
                self.change("mode", OBSERVE, "file")
            self.follow_file()

    def __getitem__(self, name: str) -> Any:
        return self._entries[name].value

    def admission_config(self) -> AdmissionConfig:
        return AdmissionConfig(**{each.name: self[each.name] for each in fields(AdmissionConfig)})

    def checked(self, name: str, value: Any) -> Any:
        if name == "mode":
            return mode_named(value)
        if name == "max_hold":
            return max_hold_of(value)
        if name == "admission":
            if (word := str(value).lower()) not in _SWITCH:
                raise WakmanError(f"admission must be true or false, not {value!r}")
            return _SWITCH[word]
        if name not in LIVE_KEYS:
            if name in self._entries:
                raise WakmanError(f"{name} takes a restart, so give it as a variable")
            raise unknown("setting", name, LIVE_KEYS)
        choices = self._registry.policies if name == "policy" else self._registry.selectors
        if value not in choices:
            raise unknown(f"{name} on this server", value, choices)
        return value

    def change(self, name: str, value: Any, source: str) -> None:
        self._set(name, Change(value, source, ""))

    def follow_file(self) -> bool:
        """Take over the file's last good edit, if that is new. Return whether it was."""
        values = self.file.values if self.file else None
        if values is None or values is self._from_file:
            return False
        before, self._from_file = self._from_file, values
        altered = {name for name in LIVE_KEYS if values.get(name) != before.get(name)}
        if "selector" in altered and "policy" in values:  # A pin in the file outranks its selector.
            altered.add("policy")
        for name in filter(altered.__contains__, LIVE_KEYS):
            if name in values:
                self.change(name, values[name], "file")
            elif self._entries[name].source == "file":
                self._set(name, self._at_start[name])
        return True

    def report(self) -> dict[str, Any]:
        settings = {name: entry._asdict() for name, entry in self._entries.items()}
        if weights := self["tenant_weights"]:  # Their names may be secrets.
            settings["tenant_weights"]["value"] = [*weights.values()]
        return {
            "settings": settings,
            "settings_file": self.file
            and {"path": str(self.file.path), "problem": self.file.problem},
        }

    def _set(self, name: str, entry: Change) -> None:
        self._entries[name] = entry = entry._replace(time=wall_time())
        if name == "selector":  # To name a selector is to hand it control.
            self._entries["policy"] = entry._replace(value=None)
