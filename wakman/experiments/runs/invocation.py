"""Defines what a verb is given: its typed settings, and how the user asked for them."""

import re
from collections.abc import Iterable, Sequence
from copy import deepcopy
from functools import cached_property, reduce
from operator import getitem
from pathlib import Path
from typing import Any, Final, Generic, Protocol, TypeVar

import yaml

from wakman.experiments.runs.fingerprint import fingerprint


class OutputSettings(Protocol):
    out: str | None
    overwrite: bool


Settings_co = TypeVar("Settings_co", bound=OutputSettings, covariant=True)


class Invocation(Generic[Settings_co]):
    """An invocation is one call of a verb, with its settings filled in and checked.

    `settings` is the verb's dataclass, and `values` has the same as nested dictionaries.
    `arguments` are the words of the command. `given` are the dotted keys that those words name, or
    that an experiment or a chosen group has changed.
    """

    def __init__(
        self,
        verb: str,
        arguments: Sequence[str],
        settings: Settings_co,
        values: dict[str, Any],
        given: Iterable[str],
    ) -> None:
        self.verb, self.arguments, self.given = verb, list(arguments), frozenset(given)
        self.settings: Final = settings
        self.values, self._first_values = deepcopy(values), values

    @cached_property
    def fingerprint(self) -> str:
        """The digest ignores `set_default`, so a sweep knows it before the job has run."""
        values, trace = self._first_values, self._first_values.get("trace")
        if self.fleet_keys and trace and Path(trace).is_dir():  # Even a default reroutes them.
            values = values | {"rerouted": self.fleet_keys}
        return fingerprint(values)

    @property
    def fleet_keys(self) -> list[str]:
        return sorted(key for key in self.given if key.startswith("fleet."))

    @property
    def typed(self) -> set[str]:
        """The keys on the command line itself."""
        return {word.lstrip("+").partition("=")[0] for word in self.arguments}

    def set_default(self, key: str, value: Any) -> None:
        """Change a setting, unless the user gave it or chose its group."""
        *outer, name = key.split(".")
        if self.given.isdisjoint([key, *outer]):
            reduce(getitem, outer, self.values)[name] = value
            setattr(reduce(getattr, outer, self.settings), name, value)

    def as_yaml(self) -> str:
        return yaml.dump(self.values, Dumper=_Dumper, allow_unicode=True, sort_keys=False)


class _Dumper(yaml.SafeDumper):
    """This dumper also quotes text such as `1e3`, which Hydra would read back as a number."""


_Dumper.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?[\d_.]+[eE][-+]?\d+$"), list("-+.0123456789")
)
