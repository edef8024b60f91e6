"""Entry points that vLLM loads in every process, while it is still half imported.

They import nothing from vLLM and do nothing unless asked.
"""

import os

CPU_PLATFORM_VARIABLE = "WAKMAN_CPU_PLATFORM"


def cpu_platform() -> str | None:
    if os.environ.get(CPU_PLATFORM_VARIABLE) == "1":
        return "wakman.vllm.cpu_platform.PlainCpuPlatform"
    return None
