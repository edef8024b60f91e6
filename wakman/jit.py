"""How the hot loops are compiled.

Kernels release the GIL and run without numba's reference counting, so they cannot allocate:
callers hand them their output arrays.
"""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba.core.caching import FunctionCache, IndexDataCacheFile
from numba.extending import register_jitable

Function = TypeVar("Function", bound=Callable[..., Any])

OPTIONS = {"nogil": True, "_nrt": False, "error_model": "numpy", "forceinline": True}
OPTIONS["no_cfunc_wrapper"] = True  # Little is called from C, and a wrapper takes time to compile.
# A kernel calls only into these files and its own.
_SHARED_SOURCES = ("arrays.py", "jit.py", "pointers.py", "runs.py", "cache/*.py", "policies/*.py")


def kernel(function: Function, hold_gil: bool = False) -> Function:
    """Compile a function, whether Python or compiled code calls it.

    A server's scheduler holds the GIL through its calls: to win it back can take 5 ms.
    """
    return _cached(numba.njit(**OPTIONS | {"nogil": not hold_gil})(function), function)


def c_function(function: Callable[..., None], argument_types: tuple[Any, ...]) -> int:
    """Compile a function for these types, and return an address at which C could call it."""
    dispatcher: Any = _c_dispatcher(function)
    dispatcher.compile(argument_types)
    result = dispatcher.overloads[argument_types]
    return result.library.get_pointer_to_function(result.fndesc.llvm_cfunc_wrapper_name)


@cache
def _c_dispatcher(function: Callable[..., None]) -> Any:
    wrappers = {"forceinline": False, "no_cfunc_wrapper": False, "no_cpython_wrapper": True}
    return _cached(numba.njit(**OPTIONS | wrappers)(function), function)


def _cached(dispatcher: Any, function: Function) -> Function:
    # numba raises RuntimeError where no folder is writable. Then every process compiles anew.
    with suppress(RuntimeError):
        dispatcher._cache = _PackageCache(function)
    return cast(Function, dispatcher)


def subroutine(function: Function) -> Function:
    """A kernel that is called and not inlined, because it is large: its callers compile sooner."""
    return _cached(numba.njit(**OPTIONS | {"forceinline": False})(function), function)


def portable(function: Function) -> Function:
    """Leave a function as plain Python, and let compiled code call a compiled copy."""
    return cast(Function, register_jitable(**OPTIONS)(function))


@cache
def source_stamp(package: Path = Path(__file__).parent) -> str:
    """A digest of every file that a kernel in another may call into."""
    digest = hashlib.sha256()
    for pattern in _SHARED_SOURCES:
        for path in sorted(package.glob(pattern)):
            digest.update(path.read_bytes())
    return digest.hexdigest()


class _PackageCache(FunctionCache):
    """numba's disk cache, with two repairs.

    numba checks only the caller's file, and would run a stale copy of a callee that was edited.
    It also numbers a function's signatures in one index, where two processes can take the same
    number and then load each other's code. So we stamp all sources and index each signature apart.
    """

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        self._choose_file(sig)
        return super().load_overload(sig, target_context)

    def save_overload(self, sig: Any, data: Any) -> None:
        self._choose_file(sig)
        with suppress(OSError):  # A full disk costs the next start some time, and no more.
            super().save_overload(sig, data)

    def _choose_file(self, signature: Any) -> None:
        suffix = hashlib.sha256(str(signature).encode()).hexdigest()[:12]
        own_source = Path(self._py_func.__code__.co_filename).read_bytes()
        stamp = source_stamp(), hashlib.sha256(own_source).hexdigest()
        name = f"{self._impl.filename_base}.{suffix}"
        self._cache_file = IndexDataCacheFile(self._cache_path, name, stamp)
