"""The figures that GPUs' makers publish."""

from typing import NamedTuple

from wakman.errors import unknown


class Gpu(NamedTuple):
    name: str
    gigabytes: int
    teraflops: float
    """The peak rate in 16 bits, with no sparsity."""
    has_fp8: bool
    memory_rate: float
    link_rate: float
    host_rate: float
    """The rates are in GB a second. The links to another GPU and to the host count one way."""


GPUS = {
    gpu.name: gpu
    for gpu in (
        Gpu("h100-sxm", 80, 989, True, 3350, 450, 64),
        Gpu("h100-pcie", 80, 756, True, 2000, 64, 64),
        Gpu("h100-nvl", 94, 835, True, 3900, 300, 64),
        Gpu("h200", 141, 989, True, 4800, 450, 64),
        Gpu("b200", 180, 2250, True, 7700, 900, 64),
        Gpu("a100-80gb", 80, 312, False, 2039, 300, 32),
        Gpu("a100-40gb", 40, 312, False, 1555, 300, 32),
        Gpu("l40s", 48, 362, True, 864, 32, 32),
        Gpu("l4", 24, 121, True, 300, 32, 32),
        Gpu("a10", 24, 125, False, 600, 32, 32),
        Gpu("rtx-4090", 24, 165, True, 1008, 32, 32),
        Gpu("mi300x", 192, 1307, True, 5300, 448, 64),
    )
}
_SHORT_NAMES = {"h100": "h100-sxm", "h200-sxm": "h200", "rtx4090": "rtx-4090"}


def gpu_named(name: str) -> Gpu:
    key = name.lower().replace("_", "-")
    if (gpu := GPUS.get(_SHORT_NAMES.get(key, key))) is None:
        raise unknown("gpu", name, GPUS)
    return gpu
