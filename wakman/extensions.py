"""Imports the Python files in which users register policies, selectors, features and workloads."""

import hashlib
import re
import sys
import traceback
from collections.abc import Container, Iterable
from importlib.machinery import SourceFileLoader
from importlib.util import module_from_spec, spec_from_loader
from pathlib import Path
from typing import NamedTuple

from wakman.errors import WakmanError

_AGENT_KINDS = ("policy", "selector")


class Registration(NamedTuple):
    kind: str
    name: str
    file: Path | None
    """The file that made the registration, or None if a script or notebook did."""


registrations: list[Registration] = []
_loading: list[Path] = []
_files: set[str] = set()
_sources: dict[str, bytes] = {}


def claim_name(kind: str, name: str, built_in: Container[str]) -> None:
    """Reserve a name for an extension. Policies and selectors are agents, so they share names."""
    if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII)):
        raise WakmanError(
            f"the {kind}'s name must be a letter, then letters, digits or _: {name!r}"
        )
    rivals = _AGENT_KINDS if kind in _AGENT_KINDS else (kind,)
    if name in built_in or any(name == old.name and old.kind in rivals for old in registrations):
        raise WakmanError(f"there is already a {' or '.join(rivals)} named {name!r}")
    registrations.append(Registration(kind, name, _loading[-1] if _loading else None))


def load_extensions(paths: Iterable[str | Path]) -> None:
    """Run each file, once per process. Only files that the user names for this are ever run."""
    for path in map(Path, paths):
        name = "_extension_" + hashlib.sha256(bytes(path.resolve())).hexdigest()[:12]
        if name in sys.modules:
            if path.is_file() and path.read_bytes() != _sources[name]:
                raise WakmanError(f"{path} has changed since it was loaded; restart Python")
            continue
        if path.suffix != ".py" or not path.is_file():
            raise WakmanError(f"there is no Python file at {path}; its name must end in .py")
        try:
            _sources[name] = path.read_bytes()
        except OSError as error:
            raise WakmanError(f"cannot read {path}: {error.strerror}") from None
        loader = SourceFileLoader(name, str(path))
        spec = spec_from_loader(name, loader)
        assert spec is not None
        sys.modules[name] = module_from_spec(spec)
        _files.add(str(path))
        _loading.append(path.resolve())
        try:
            loader.exec_module(sys.modules[name])
        except Exception as error:
            del sys.modules[name]
            raise WakmanError(describe_fault(error, path)) from error
        finally:
            _loading.pop()


def describe_fault(error: Exception, file: Path | None = None) -> str:
    """Return one line, with the last place in a user's file that the error passed."""
    frames = traceback.extract_tb(error.__traceback__)
    places = [
        f"{frame.filename}, line {frame.lineno}" for frame in frames if frame.filename in _files
    ]
    kind = "" if isinstance(error, WakmanError) else f"{type(error).__name__}: "
    where = places[-1] if places else file
    text = "; ".join([f"{kind}{error}", *getattr(error, "__notes__", ())])
    return f"{where}: {text}" if where else text
