"""Another process compiles a kernel, and this one finds it on disk."""

import os
import subprocess
import sys

import pytest

KERNELS = """
from wakman.jit import kernel

@kernel
def doubled(number):
    return 2 * number
"""
PROGRAM = """
from concurrent.futures import ThreadPoolExecutor
from kernels import doubled
from wakman.jit.ahead import compile_elsewhere, wait_for

def run(number):
    wait_for(doubled)
    return doubled(number)

started = compile_elsewhere(doubled, (1,), "import kernels; kernels.doubled(1); print('noise')")
with ThreadPoolExecutor(3) as threads:
    print(started, *threads.map(run, range(3)), sum(doubled.stats.cache_misses.values()))
"""


def test_every_thread_waits_for_the_other_process_which_only_a_first_run_starts(tmp_path):
    (tmp_path / "kernels.py").write_text(KERNELS)
    variables = os.environ | {"PYTHONPATH": str(tmp_path), "NUMBA_CACHE_DIR": str(tmp_path / "c")}
    command = [sys.executable, "-c", PROGRAM]
    runs = [subprocess.check_output(command, env=variables, text=True) for _ in range(2)]
    assert runs == [f"{os.cpu_count() > 1} 0 2 4 {int(os.cpu_count() == 1)}\n", "False 0 2 4 0\n"]


def test_a_process_that_ends_leaves_no_compiler_running(tmp_path):
    (tmp_path / "kernels.py").write_text(KERNELS)
    variables = os.environ | {"PYTHONPATH": str(tmp_path), "NUMBA_CACHE_DIR": str(tmp_path / "c")}
    program = (
        "import os; os.cpu_count = lambda: 2; import kernels; from wakman.jit import ahead; "
        "ahead.compile_elsewhere(kernels.doubled, (1,), 'import time; time.sleep(30)'); "
        "print(ahead._children[kernels.doubled].pid)"
    )
    pid = int(subprocess.check_output([sys.executable, "-c", program], env=variables))
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)
