"""Entry points that vLLM loads in every process, while it is still half imported.

They do nothing unless asked.
"""

import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from pathlib import Path

from wakman.names import CPU_PLATFORM_VARIABLE
from wakman.vllm.platforms import finds_a_device

ABSENT_GPU = "absent-gpu"
"""The value of `CPU_PLATFORM_VARIABLE` in the planner's process."""
SCHEDULER = "wakman.vllm.Scheduler"
ROUTES = "wakman.vllm.Routes"
WEIGHTLESS_EXECUTOR = "wakman.rig.weightless.WeightlessExecutor"
CPU_WORKER = "wakman.rig.cpu_worker.PlainWorker"
ENGINE_METHOD, REFUSE_METHOD = "wakman_control", "wakman_refuse_held"


def cpu_platform() -> str | None:
    """Set the variable to 1, or to `auto` for just the machines where vLLM finds no device."""
    wanted = os.environ.get(CPU_PLATFORM_VARIABLE)
    if wanted == ABSENT_GPU:
        return "wakman.rig.absent_gpu.AbsentGpuPlatform"
    if wanted == "1" or (wanted == "auto" and not finds_a_device()):
        return "wakman.rig.cpu_platform.PlainCpuPlatform"
    return None


def add_routes() -> None:
    """Let `vllm serve` have our metrics from the one flag. vLLM calls this before it parses.

    An endpoint plugin would need VLLM_PLUGINS, which turns off every plugin that it omits.
    """
    words = with_config(sys.argv) if sys.argv[1:2] == ["serve"] else []
    values = {word.rpartition("=")[2] for word in words}
    if SCHEDULER in values and ROUTES not in values and _has_python_front_end(words):
        sys.argv += ["--middleware", ROUTES]
    if any(name.startswith("WAKMAN_") for name in os.environ):
        # Engines under Ray get just the variables that vLLM lists. Its setting for more of them
        # would change the key of its compile cache. This module does not import Ray.
        with suppress(ImportError, AttributeError):
            import_module("vllm.ray.ray_env").DEFAULT_ENV_VAR_PREFIXES.add("WAKMAN_")
    keeps_files = os.environ.get("WAKMAN_RECORD") or os.environ.get("WAKMAN_PREDICTOR")
    if (SCHEDULER in values or keeps_files) and not Path("/dev/kfd").exists():
        # Only if this is set does vLLM wait for its engines after SIGTERM, so that they can refuse
        # their held requests and close their files. The value is its own. On ROCm it waits longer.
        os.environ.setdefault("VLLM_WORKER_SHUTDOWN_TIMEOUT_SECONDS", "5")


def with_config(words: Sequence[str]) -> list[str]:
    """Return the options in the `--config` file of a `vllm serve` command, and then its words."""
    if "--config" in words:
        with suppress(Exception):  # vLLM reads the file next, and says what is wrong with it.
            from vllm.utils.argparse_utils import FlexibleArgumentParser

            path = words[words.index("--config") + 1]
            return [*FlexibleArgumentParser().load_config_file(path), *words]
    return list(words)


def _has_python_front_end(words: Sequence[str]) -> bool:
    """Left to choose, vLLM takes Python for a plugin's sake, unless a gRPC port needs Rust."""
    from vllm import envs

    has_grpc_port = any(word.replace("_", "-").startswith("--grpc-port") for word in words)
    return not (getattr(envs, "VLLM_USE_RUST_FRONTEND", False) or has_grpc_port)
