"""Entry points that vLLM loads in every process, while it is still half imported.

They do nothing unless asked.
"""

import os
import sys

CPU_PLATFORM_VARIABLE = "WAKMAN_CPU_PLATFORM"
ABSENT_GPU = "absent-gpu"
"""The value of that variable in the planner's process."""
SCHEDULER = "wakman.vllm.Scheduler"
ROUTES = "wakman.vllm.Routes"
WEIGHTLESS_EXECUTOR = "wakman.rig.weightless.WeightlessExecutor"
CPU_WORKER = "wakman.rig.cpu_worker.PlainWorker"
ENGINE_METHOD = "wakman_control"


def cpu_platform() -> str | None:
    """Set the variable to 1, or to `auto` for just the machines where vLLM finds no device."""
    wanted = os.environ.get(CPU_PLATFORM_VARIABLE)
    if wanted == ABSENT_GPU:
        return "wakman.rig.absent_gpu.AbsentGpuPlatform"
    if wanted == "1" or (wanted == "auto" and not _vllm_finds_a_device()):
        return "wakman.rig.cpu_platform.PlainCpuPlatform"
    return None


def add_routes() -> None:
    """Let `vllm serve` have our metrics from the one flag. vLLM calls this before it parses.

    An endpoint plugin would need VLLM_PLUGINS, which turns off every plugin that it omits.
    """
    values = {word.rpartition("=")[2] for word in sys.argv}
    in_python = os.environ.get("VLLM_USE_RUST_FRONTEND", "0") == "0"
    if sys.argv[1:2] == ["serve"] and SCHEDULER in values and ROUTES not in values and in_python:
        sys.argv += ["--middleware", ROUTES]


def _vllm_finds_a_device() -> bool:
    return any(find() for find in sys.modules["vllm.platforms"].builtin_platform_plugins.values())
