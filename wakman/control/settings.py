"""The plugin's settings, from environment variables and from vLLM's --additional-config."""

import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from difflib import get_close_matches
from typing import Any

from wakman.admission_config import AdmissionConfig
from wakman.errors import WakmanError, check_patience, require_positive, unknown
from wakman.names import ARM_SETS, CPU_PLATFORM_VARIABLE, DEFAULT_ARMS, MAX_TENANTS

# Secrets come from the environment alone, because vLLM logs its config.
ADMIN_TOKEN_VARIABLE = "WAKMAN_ADMIN_TOKEN"
RECORD_KEY_VARIABLE = "WAKMAN_RECORD_KEY"

MANAGE, OBSERVE, OFF = MODES = ("manage", "observe", "off")
ON_ERROR = ("refuse", "stock")
AUTO_TENANT, SALT, ADAPTER, API_KEY, HEADER = "auto", "salt", "adapter", "api_key", "header"
_TENANT = re.compile(rf"{AUTO_TENANT}|{SALT}|{ADAPTER}|{API_KEY}|{HEADER}:[\w.-]+", re.ASCII)
_BOOLEANS = ("1", "true", "yes", "on", "0", "false", "no", "off")


@dataclass(frozen=True)
class Settings(AdmissionConfig):
    """The plugin's settings, which docs/serving.md explains."""

    selector: str = "auto"
    arms: Any = DEFAULT_ARMS
    parameters: Any = field(default_factory=dict)
    record: str = ""
    record_mib: float = 1024.0
    guard_seconds: float | None = None
    on_error: str = "refuse"
    extensions: Any = ()
    scheduler_cls: str = ""
    max_tenants: int = MAX_TENANTS
    predictor: str = ""
    costs: str = ""
    mode: str = MANAGE
    settings_file: str = ""
    record_total_mib: float | None = None
    deadline: float | None = None
    tenant: str = AUTO_TENANT

    def __post_init__(self) -> None:
        mode_named(self.mode)
        if self.record_total_mib is not None:
            require_positive("record_total_mib", self.record_total_mib)
            if not self.record:
                raise WakmanError("record_total_mib needs record, the file to write")
        if self.on_error not in ON_ERROR:
            raise unknown("on_error", self.on_error, ON_ERROR)
        for name in ("record", "predictor", "settings_file"):
            if (path := getattr(self, name)).lower() in _BOOLEANS:
                raise WakmanError(f"{name} must be a path, or unset, not {path!r}")
        require_positive("record_mib", self.record_mib)
        if self.deadline is not None:
            require_positive("deadline", self.deadline)
        if not _TENANT.fullmatch(self.tenant):
            raise WakmanError(
                f"tenant must be auto, salt, adapter, api_key or header:NAME, not {self.tenant!r}"
            )
        super().__post_init__()
        if self.tenant_weights and self.tenant == AUTO_TENANT:
            raise WakmanError("tenant_weights needs tenant, which says what names one")
        if not self.max_tenants and self.tenant != AUTO_TENANT:
            raise WakmanError("max_tenants is 0, which tells no tenants apart; raise it")
        check_patience(self.guard_seconds)


def mode_named(word: str) -> str:
    """Return the mode that a word names, which may be a status's word for it."""
    mode = {"managing": MANAGE, "observing": OBSERVE}.get(word.lower(), word.lower())
    if mode not in MODES:
        raise unknown("mode", word, MODES)
    return mode


def variable_of(setting: str) -> str:
    return f"WAKMAN_{setting.upper()}"


def given_settings(additional_config: Any) -> dict[str, Any]:
    """Return the settings, unchecked. The config's `wakman` object overrides the environment.

    Raises:
        WakmanError: If `observe` is set. Whatever `on_error` says, to ignore that could let wakman
            manage a server that was only meant to be watched.
    """
    if os.environ.get(variable_of("observe")) or "observe" in _section(additional_config):
        raise WakmanError(
            "WAKMAN_OBSERVE and the key observe are no longer settings; remove them, and set "
            "WAKMAN_MODE=observe to leave eviction stock, or WAKMAN_MODE=manage"
        )
    given = {each.name: os.environ.get(variable_of(each.name)) for each in fields(Settings)}
    given |= _section(additional_config)
    return {name: value for name, value in given.items() if value not in (None, "")}


def sources_of(additional_config: Any) -> dict[str, str]:
    """Return where each of the given settings came from."""
    section, given = _section(additional_config), given_settings(additional_config)
    return {name: "config" if name in section else "environment" for name in given}


def stray_variables() -> list[str]:
    """Return a sentence for each variable that looks like one of ours, and is not."""
    known = [variable_of(each.name) for each in fields(Settings)]
    known += [ADMIN_TOKEN_VARIABLE, RECORD_KEY_VARIABLE, CPU_PLATFORM_VARIABLE]
    prefix = variable_of("")
    endings = [name.removeprefix(prefix) for name in known]
    return [
        f"wakman does not know the variable {name}; the nearest is {prefix}{nearest}"
        for name in sorted(os.environ)
        if name.upper().startswith(prefix) and name not in known
        for nearest in get_close_matches(name.upper().removeprefix(prefix), endings, 1, 0)
    ]


def _section(additional_config: Any) -> Mapping[str, Any]:
    section = additional_config.get("wakman", {}) if isinstance(additional_config, Mapping) else {}
    return section if isinstance(section, Mapping) else {"selector": section}


def parse_settings(given: Mapping[str, Any]) -> Settings:
    kinds = {each.name: each.type for each in fields(Settings)}
    for name in given:
        if name not in kinds:
            raise unknown("wakman setting", name, kinds)
    return Settings(**{name: _convert(name, value, kinds[name]) for name, value in given.items()})


def _convert(name: str, value: Any, kind: Any) -> Any:
    """Convert a variable's text, or a value of the config, to the type of its setting."""
    if hasattr(AdmissionConfig, name):  # Those check themselves.
        return value
    if kind in (float, float | None):
        try:
            return float(str(value))
        except ValueError:
            raise WakmanError(f"{name} must be a number, not {value!r}") from None
    if kind is int:
        if not str(value).strip().isdecimal():
            raise WakmanError(f"{name} must be a whole number, 0 or more, not {value!r}")
        return int(value)
    if kind is str:
        return str(value)
    if not isinstance(value, str) or (name == "arms" and value in ARM_SETS):
        return value
    try:
        items = json.loads(value)
    except ValueError:
        items = None
    if name == "parameters":
        return value if items is None else items
    if isinstance(items, list):
        return items
    comma = r",(?![^()]*\))" if name == "arms" else ","  # An arm's parameters have commas too.
    return [item.strip() for item in re.split(comma, value.strip("[]"))]
