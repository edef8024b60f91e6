"""Compiles the methods of a user's class, and tells when code that was cached for it is stale.

Unlike wakman's own compiled code, a user's may allocate, raises on a division by zero, and calls
the user's functions with no decorator.
"""

import dis
import hashlib
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from inspect import isfunction, ismodule
from types import CodeType, FunctionType
from typing import Any

import numba
from numba.core import serialize
from numba.core.errors import TypingError
from numba.core.ir import Loc

_LIBRARIES = {"wakman", "numpy", "numba", *sys.stdlib_module_names} - {"__main__"}
_OPTIONS = {
    "boundscheck": True,
    "error_model": "python",
    "no_cfunc_wrapper": True,
    "no_cpython_wrapper": True,
    "_nrt": True,
}


def is_library(definition: Any, but: str = "") -> bool:
    """Tell whether a class, function or module is ours, NumPy's, numba's or Python's."""
    module = definition.__name__ if ismodule(definition) else definition.__module__ or ""
    return (package := module.partition(".")[0]) in _LIBRARIES and package != but


def compile_function(function: Callable[..., Any], made: dict[Any, Any]) -> Any:
    """Return a dispatcher for a copy of the function, and add it and its helpers to `made`."""
    if function in made and made[function] is None:
        code = function.__code__
        raise TypingError(  # Recursion could overflow the stack, which no check would catch.
            f"{function.__name__} calls itself; write it as a loop",
            Loc(code.co_filename, code.co_firstlineno),
        )
    if function not in made:
        scope, made[function] = dict(function.__globals__), None
        for name in _globals_in(function.__code__):
            if isfunction(helper := scope.get(name)) and not is_library(helper):
                scope[name] = compile_function(helper, made)
        parts = (function.__code__, scope, None, function.__defaults__, function.__closure__)
        made[function] = numba.njit(**_OPTIONS)(FunctionType(*parts))
    return made[function]


def fingerprint(owner: type) -> str:
    """Return a digest of a user's methods, and of all that numba would freeze into them."""
    digest, seen = hashlib.sha256(), set[int]()

    def add(value: Any, names: list[str]) -> None:
        value = getattr(value, "py_func", value)
        if isinstance(value, CodeType):
            digest.update(value.co_code + repr(value.co_names).encode())
            for constant in value.co_consts:
                add(constant, names)
        elif ismodule(value) and not is_library(value):
            for name in filter(vars(value).__contains__, names):
                add(vars(value)[name], [other for other in names if other != name])
        elif isfunction(value) and not is_library(value):
            if id(value) not in seen:
                seen.add(id(value))
                names = _names_in(value.__code__)
                cells = [cell.cell_contents for cell in value.__closure__ or ()]
                used = [value.__globals__.get(name) for name in _globals_in(value.__code__)]
                for each in (value.__code__, value.__defaults__, *cells, *used):
                    add(each, names)
        elif isinstance(value, type):
            parts = ("__qualname__", "_fields", "_field_defaults", "__members__")
            digest.update(repr([getattr(value, part, None) for part in parts]).encode())
        else:
            try:
                digest.update(serialize.dumps(value))
            except Exception:  # What cannot be compared is taken to have changed.
                digest.update(os.urandom(16))

    for name in dir(owner):
        method = getattr(owner, name, None)
        if name != "__init__" and isfunction(method):
            digest.update(f"{name}{method.__qualname__}".encode())
            if not is_library(method):
                add(method, [])
    return digest.hexdigest()


def _names_in(code: CodeType) -> list[str]:
    inner = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return [*code.co_names, *(name for each in inner for name in _names_in(each))]


def _globals_in(code: CodeType) -> list[str]:
    own = [each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL"]
    inner = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return [*own, *(name for each in inner for name in _globals_in(each))]


_errors: list[Exception] = []


@contextmanager
def noting_errors() -> Iterator[None]:
    """Keep a method's own error, which numba goes on to bury in those of its callers."""
    try:
        yield
    except Exception as error:
        _errors.append(error)
        raise


@contextmanager
def explaining_errors(refuse: Callable[[str], Exception]) -> Iterator[None]:
    """Turn numba's pages about code that it cannot compile into one line, with the user's place."""
    _errors.clear()
    try:
        yield
    except Exception as error:
        raise refuse(_explain([*_errors, error])) from error


def _explain(errors: list[Exception]) -> str:
    """Return the cause of a compile failure in one line. `errors` come innermost first."""
    texts = [re.sub(r"\x1b\[[\d;]*m", "", str(error)) for error in errors]
    lines = [line.strip() for line in texts[0].splitlines()]
    reason = next((line for line in lines if line and not line.startswith("Failed in")), "")
    if "setitem(readonly" in texts[0] or reason == "'NoneType' object has no attribute 'args'":
        # The second is how numba fails on `+=` and the like, with an array that is read-only.
        reason = "it writes to the table or to `blocks`, which a policy may only read"
    elif re.search(r"Untyped global name '\w+':.*<class 'type'>|global name 'super'", texts[0]):
        reason += "; a hook cannot use super() or name a class, so put shared code in a method"
    elif call := re.search(r">>> (.*)", texts[0]):
        reason = f"numba has no {call[1]}"
    reason = reason.partition(" Raised from ")[0].rstrip(".")
    places = re.findall(
        r'(?:File "|Raised from |" at )(.*?)(?:", line | \()(\d+)', "\n".join(texts)
    )
    theirs = [place for place in places if not re.search(r"(^|/)(wakman/\w+|numba)/", place[0])]
    return f"{theirs[0][0]}, line {theirs[0][1]}: {reason}" if theirs else reason
