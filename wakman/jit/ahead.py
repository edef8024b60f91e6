"""Has another process compile a kernel into the cache on disk, while this one compiles others."""

import atexit
import multiprocessing
import os
import subprocess
import sys
from contextlib import suppress
from itertools import count
from subprocess import DEVNULL
from typing import Any

import numba

from wakman.jit.disk_cache import is_to_be_stored
from wakman.jit.watch import tell_compiling

_TELL_SECONDS = 5
_children: dict[Any, subprocess.Popen[bytes]] = {}


def compile_elsewhere(kernel: Any, arguments: tuple[Any, ...], program: str) -> bool:
    """Run a program that calls the kernel with arguments of these types, unless it is compiled.

    Return whether the program was started. A worker process starts none, since its siblings have
    the other cores.
    """
    if kernel.overloads or kernel in _children or multiprocessing.parent_process():
        return False
    if (os.cpu_count() or 1) > 1 and is_to_be_stored(kernel, tuple(map(numba.typeof, arguments))):
        # A program that fails only leaves the work to this process, which then tells the error.
        command = [sys.executable, "-P", "-c", program]
        _children[kernel] = subprocess.Popen(command, stdout=DEVNULL, stderr=DEVNULL)
    return kernel in _children


@atexit.register
def _end_all() -> None:
    """A command that has failed, or never needed a kernel, must leave no compiler behind."""
    for child in _children.values():
        child.kill()
        child.wait()


def wait_for_all() -> None:
    for kernel in list(_children):
        wait_for(kernel)


def wait_for(kernel: Any) -> None:
    """Wait until the program for a kernel has ended. Several threads may do so at once."""
    if child := _children.get(kernel):
        for seconds in count(_TELL_SECONDS, _TELL_SECONDS):
            with suppress(subprocess.TimeoutExpired):
                child.wait(_TELL_SECONDS)
                _children.pop(kernel, None)
                return
            tell_compiling(seconds)
