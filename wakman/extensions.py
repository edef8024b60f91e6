"""Imports the Python files in which users register policies of their own."""

import hashlib
import sys
import traceback
from collections.abc import Iterable
from importlib.machinery import SourceFileLoader
from importlib.util import module_from_spec, spec_from_loader
from pathlib import Path

from wakman.errors import WakmanError


def load_extensions(paths: Iterable[str | Path]) -> None:
    """Run each file, once per process. Only files that the user names for this are ever run."""
    for path in map(Path, paths):
        name = "_extension_" + hashlib.sha256(bytes(path.resolve())).hexdigest()[:12]
        if name in sys.modules:
            continue
        if not path.is_file():
            raise WakmanError(f"there is no Python file at {path}")
        loader = SourceFileLoader(name, str(path))
        spec = spec_from_loader(name, loader)
        assert spec is not None
        sys.modules[name] = module_from_spec(spec)
        try:
            loader.exec_module(sys.modules[name])
        except Exception as error:
            del sys.modules[name]
            frames = traceback.extract_tb(error.__traceback__)
            lines = [f", line {frame.lineno}" for frame in frames if frame.filename == str(path)]
            where = lines[-1] if lines else ""
            raise WakmanError(f"{path}{where}: {type(error).__name__}: {error}") from error
