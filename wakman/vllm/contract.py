"""Checks the installed vLLM against the names that each of wakman's features relies on."""

import dis
import inspect
from collections.abc import Sequence
from pkgutil import resolve_name
from typing import Any

from wakman.control.log import logger
from wakman.errors import WakmanError, one_line
from wakman.vllm.internals import CONTRACT, TESTED_RELEASES

TESTED = " and ".join(TESTED_RELEASES)


def differences(feature: str) -> list[str]:
    """Return a phrase, such as "has no BlockPool.touch", for each name that is not as we know it.

    `feature` is a key of `CONTRACT`. No engine needs to run.
    """
    found = []
    for path, names in CONTRACT[feature].items():
        full_path = f"vllm.{path}".rstrip(".?")
        try:
            owner = resolve_name(full_path)
        except Exception as error:  # An import runs vLLM's code, which may raise anything.
            if not path.endswith("?"):
                found.append(f"cannot import {full_path} ({one_line(error)})")
        else:
            found += filter(None, (_difference(owner, entry) for entry in names.split()))
    return found


def fault_in(feature: str) -> str:
    """Return a clause that says why the installed vLLM cannot have a feature, if it cannot."""
    import vllm

    found = differences(feature)
    return f"vLLM {vllm.__version__} {', and '.join(found)}" if found else ""


def require(feature: str) -> None:
    """Raise `WakmanError` unless the installed vLLM has all that a feature relies on."""
    if fault := fault_in(feature):
        raise WakmanError(
            f"{fault}; wakman needs that for {feature}, and is tested with vLLM {TESTED}"
        )


def allows(feature: str) -> bool:
    """Tell whether a server can have a feature that it could do without, and warn if not."""
    if fault := fault_in(feature):
        logger.warning("wakman does without %s, because %s.", feature, fault)
    return not fault


def warn_if_untested() -> None:
    """The checks see names, and not behaviour, so a release that passes them may still differ."""
    import vllm

    if ".".join(vllm.__version__.split(".")[:2]) not in TESTED_RELEASES:
        logger.warning("wakman is tested with vLLM %s, and this is %s.", TESTED, vllm.__version__)


def _difference(owner: Any, entry: str) -> str:
    names, is_call, parameters = entry.removesuffix(")").partition("(")
    title = getattr(owner, "__qualname__", owner.__name__)
    if not any(hasattr(owner, name) or _is_field(owner, name) for name in names.split("|")):
        return f"has no {title}.{names.replace('|', ' or ')}"
    if is_call and not _takes(method := getattr(owner, names), parameters.split(",")):
        taken = ", ".join(list(inspect.signature(method).parameters)[1:])
        return f"has {title}.{names}({taken}), which is not as we know it"
    return ""


def _is_field(owner: Any, name: str) -> bool:
    """Tell whether the instances of a class have an attribute, without making one."""
    for base in getattr(owner, "__mro__", ()):
        start = inspect.unwrap(base.__init__)
        steps = dis.get_instructions(start) if inspect.isfunction(start) else ()
        if name in inspect.get_annotations(base) or any(
            step.opname == "STORE_ATTR" and step.argval == name for step in steps
        ):
            return True
    return False


def _takes(method: Any, expected: Sequence[str]) -> bool:
    """A further parameter may be optional. The hooks fall back if vLLM ever gives it."""
    keywords = {name[:-1]: name[:-1] for name in expected if name.endswith("=")}
    leading = [name for name in expected if name.isidentifier()]
    try:
        bound = inspect.signature(method).bind("self", *leading, **keywords).arguments
    except TypeError:
        return False
    # A tracer's wrapper may take them all as *args, and then it has no names to compare.
    return all(bound[name] == name for name in list(bound)[1:] if isinstance(bound[name], str))
