"""Runs a verb for the command line or for `wakman.api`.

Its imports are late, because help must be instant and the plain verbs must never load Hydra.
"""

import ast
from collections.abc import Iterable, Mapping, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

PLAIN_VERBS = ("check", "serve", "doctor", "warm")
"""These verbs take ordinary options. The others take an `Invocation`, which Hydra composes."""

_SWEPT_VERBS = ("compare", "train")
VERBS = (
    "analyze",
    "plan",
    "convert",
    "fetch",
    "calibrate",
    *_SWEPT_VERBS,
    "export",
    "report",
    "bench",
    *PLAIN_VERBS,
)


def help_of(verb: str) -> str | None:
    """Return the verb's docstring, without the seconds that importing it would take."""
    return ast.get_docstring(ast.parse((Path(__file__).parent / f"verbs/{verb}.py").read_bytes()))


def run_verb(verb: str, arguments: Sequence[str]) -> Path | None:
    """Run a verb on a command line's words, and return the folder or file that it wrote, if any."""
    module = import_module(f"wakman.scripts.verbs.{verb}")
    if verb in PLAIN_VERBS:
        return module.run(arguments)
    from wakman.scripts.hydra_bridge.composition import compose_verb

    if "--cfg" in arguments:
        words = [word for word in arguments if word != "--cfg"]
        print(compose_verb(verb, words).invocation.as_yaml())
        return None
    if verb in _SWEPT_VERBS:
        from wakman.scripts.sweep import run_or_sweep

        return run_or_sweep(verb, arguments, module.run, module.plan)
    return module.run(compose_verb(verb, arguments).invocation)


def run_with_keywords(
    verb: str, settings: Mapping[str, Any], sweep: Mapping[str, Iterable[Any]] | None = None
) -> Path:
    """Run a verb on Python values, and return the folder or file that it wrote."""
    from wakman.scripts.hydra_bridge.grammar import words_of

    written = run_verb(verb, words_of(settings, sweep or {}))
    assert written is not None
    return written
