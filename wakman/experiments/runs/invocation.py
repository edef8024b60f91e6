"""What a verb is given: its typed settings, and how the user asked for them."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Generic, Self, TypeVar

import yaml

from wakman.experiments.runs.fingerprint import fingerprint
from wakman.traffic.trace import Trace


@dataclass(frozen=True, kw_only=True)
class Output:
    """The settings that every verb has: where it writes, and whether it may replace files."""

    out: str | None = None
    overwrite: bool = False


Settings_co = TypeVar("Settings_co", bound=Output, covariant=True)


@dataclass(frozen=True, kw_only=True)
class Invocation(Generic[Settings_co]):
    """One call of a verb. What the inputs settle, such as a recording's pool, makes a new one."""

    verb: str
    arguments: Sequence[str]
    """The words of a command that makes this call."""
    settings: Settings_co
    asked: Mapping[str, Any]
    """The settings as nested dictionaries, before the inputs have settled any."""
    typed: frozenset[str]
    """The dotted keys and the groups that the call itself names."""
    changed: frozenset[str]
    """The dotted keys that are not at the schema's default, also through a file or a group."""
    trace: Trace | None = None
    """The trace that a caller gave as an object. The setting `trace` then has its digest."""
    unknown: tuple[str, ...] = ()
    """The keys that nothing has settled, whose defaults the run's own config must not claim."""

    @property
    def given(self) -> frozenset[str]:
        return self.typed | self.changed

    @property
    def fleet_keys(self) -> list[str]:
        return sorted(key for key in self.given if key.startswith("fleet."))

    @property
    def values(self) -> dict[str, Any]:
        """The settings as nested dictionaries."""
        return _without(asdict(self.settings), self.unknown.__contains__)

    @cached_property
    def fingerprint(self) -> str:
        """A digest of what was asked, which a sweep therefore knows before the job has run."""
        return self.fingerprint_without(lambda key: False)

    def fingerprint_without(self, is_left_out: Callable[[str], object]) -> str:
        """Return the fingerprint less some dotted keys, unless those have left their defaults."""

        def is_dropped(key: str) -> bool:
            return bool(is_left_out(key)) and not any(
                f"{key}.".startswith(f"{other}.") or other.startswith(f"{key}.")
                for other in self.changed
            )

        values = _without(self.asked, is_dropped)
        if self.fleet_keys and (trace := values.get("trace")) and Path(trace).is_dir():
            values["rerouted"] = self.fleet_keys  # Even a default reroutes a folder's recordings.
        return fingerprint(values)

    def with_values(self, group: str, **values: Any) -> Self:
        """Return this call with other values for some keys of a group, such as `cache`."""
        inner = replace(getattr(self.settings, group), **values)
        return replace(self, settings=replace(self.settings, **{group: inner}))

    def with_defaults(self, group: str, **values: Any) -> Self:
        """Return this call with those values whose key and group the user has left open."""
        open_ = (name for name in values if self.given.isdisjoint([group, f"{group}.{name}"]))
        return self.with_values(group, **{name: values[name] for name in open_})

    def with_unknown(self, key: str) -> Self:
        return replace(self, unknown=(*self.unknown, key))

    def as_yaml(self) -> str:
        return yaml.dump(self.values, Dumper=_Dumper, allow_unicode=True, sort_keys=False)


def _without(
    values: Mapping[str, Any], is_dropped: Callable[[str], bool], outer: str = ""
) -> dict[str, Any]:
    return {
        name: _without(value, is_dropped, f"{outer}{name}.") if isinstance(value, dict) else value
        for name, value in values.items()
        if not is_dropped(f"{outer}{name}")
    }


class _Dumper(yaml.SafeDumper):
    """A dumper that also quotes text such as `1e3`, which Hydra would read back as a number."""


_Dumper.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?[\d_.]+[eE][-+]?\d+$"), list("-+.0123456789")
)
