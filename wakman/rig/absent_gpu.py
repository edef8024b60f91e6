"""A vLLM platform that plans the KV cache as an H100 does, on any machine, but cannot compute.

Importing the module swaps the CUDA kernels for stand-ins, so only the planner's own process may.
"""

import sys
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest.mock import MagicMock

import torch
from torch.distributed import _symmetric_memory
from torch.overrides import TorchFunctionMode

_CAPABILITY, _MEMORY, _UNITS = (9, 0), 80 * 2**30, 132


class _Kernels:
    """Stand-in kernels. Building a model only asks a kernel for a size, or if it is supported."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return vars(self).setdefault(name, MagicMock(return_value=1))


def _stand_in_for_cuda() -> None:
    spec: Any = find_spec("vllm")
    root = Path(spec.origin).parent
    for library in (*root.glob("_*_C*.so"), *root.glob("_C*.so"), *root.glob("vllm_flash*/*.so")):
        name = ".".join(["vllm", *library.relative_to(root).parts]).removesuffix(".abi3.so")
        sys.modules[name] = ModuleType(name)
        setattr(torch.ops, name.rpartition(".")[2].removesuffix("_stable_libtorch"), _Kernels())
    for owner, name, value in (
        (torch.library, "register_fake", lambda *_, **__: lambda function: function),
        (torch.cuda, "Stream", MagicMock),
        (torch.cuda, "Event", MagicMock),
        (torch.cuda, "get_device_capability", lambda *_: _CAPABILITY),
        (torch.cuda, "current_device", lambda: 0),
        (_symmetric_memory, "empty", lambda *shape, dtype, **_: torch.empty(*shape, dtype=dtype)),
        (_symmetric_memory, "rendezvous", lambda *_, **__: MagicMock(buffer_ptrs=[0])),
        (torch.accelerator, "synchronize", lambda *_: None),
        (torch.accelerator, "current_device_index", lambda: 0),
    ):
        setattr(owner, name, value)


_stand_in_for_cuda()

from vllm.platforms.cuda import CudaPlatformBase  # noqa: E402
from vllm.platforms.interface import DeviceCapability  # noqa: E402


class AbsentGpuPlatform(CudaPlatformBase):
    @classmethod
    def get_device_capability(cls, device_id: int = 0) -> Any:
        return DeviceCapability(*_CAPABILITY)

    @classmethod
    def get_device_name(cls, device_id: int = 0) -> str:
        return "NVIDIA H100"

    @classmethod
    def get_device_total_memory(cls, device_id: int = 0) -> int:
        return _MEMORY

    @classmethod
    def num_compute_units(cls, device_id: int = 0) -> int:
        return _UNITS

    @classmethod
    def device_count(cls) -> int:
        return 2**16

    @classmethod
    def is_integrated_gpu(cls, device_id: int | None = 0) -> bool:
        return False

    @classmethod
    def is_pin_memory_available(cls) -> bool:
        return False


class OnMeta(TorchFunctionMode):
    """Puts on the meta device whatever a model's code asks to have on the GPU."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = dict(kwargs or {})
        if isinstance(kwargs.get("device"), int) or _is_gpu(kwargs.get("device")):
            kwargs["device"] = "meta"
        if function is torch.Tensor.item and args[0].is_meta and args[0].is_floating_point():
            return 1.0  # Such a number scales values, and sizes nothing.
        if function is torch.Tensor.cuda:
            return args[0].to("meta")
        if function is torch.Tensor.to:
            args = ["meta" if _is_gpu(each) else each for each in args]
        return function(*args, **kwargs)


def _is_gpu(device: Any) -> bool:
    return isinstance(device, str | torch.device) and str(device).startswith("cuda")
