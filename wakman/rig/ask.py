"""Gets the plan of a model's KV cache: from vLLM, from `doctor`'s JSON, or by arithmetic."""

import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

from wakman.errors import UnplannedError, WakmanError
from wakman.models.config import QUANTIZATION, find_config, read_config, read_model, work_out
from wakman.models.plan import FORMAT, Plan, plan_from
from wakman.names import CPU_PLATFORM_VARIABLE
from wakman.rig.in_process import LOOPBACK, NO_TELEMETRY
from wakman.vllm.entry_points import ABSENT_GPU
from wakman.vllm.platforms import only_our_platform


def plan_config(
    path: Path,
    dtype: str | None = None,
    tensor_parallel: int = 1,
    stages: int = 1,
    warn: Callable[[str], None] = lambda _: None,
) -> Plan:
    """Plan the cache for a model's `config.json`, or read the plan that `doctor --json` printed.

    vLLM makes the plan where it is installed, and `work_out` does where vLLM is absent or fails.
    """
    config = read_model(path)
    with _naming(path):
        if config.get("format") == FORMAT:
            if dtype or tensor_parallel * stages > 1:
                raise WakmanError("it has settled the cache's dtype and the parallel sizes")
            return plan_from(config)
        is_named = config.get("architectures") or config.get("model_type")
        if not (can_ask_vllm() and is_named):
            return work_out(config, dtype, tensor_parallel, stages)
    options = [f"--tensor-parallel-size={tensor_parallel}", f"--pipeline-parallel-size={stages}"]
    if dtype and "float" in dtype:  # vLLM keeps a cache of 16 or 32 bits in the model's own type.
        options.append(f"--dtype={dtype}")
    if dtype and dtype != "float32":
        options.append(f"--kv-cache-dtype={dtype}")
    try:
        return plan_served(str(path), options)
    except WakmanError as error:  # vLLM may refuse the weights' format or the model's own code.
        with suppress(WakmanError):
            plan = work_out(config, dtype, tensor_parallel, stages)
            warn(f"Warning: {error}. So its cache is worked out from its config")
            return plan
        raise


def plan_served(model: str, options: Sequence[str]) -> Plan:
    """Ask vLLM what `vllm serve` would plan on an H100, in a process of its own."""
    path = find_config(model)
    config = read_config(path) if path and (path.exists() or path == Path(model)) else None
    with TemporaryDirectory() as folder, _naming(model):
        if config and config.get("format") == FORMAT:
            if others := [word for word in options if word != model]:
                raise WakmanError(f"it has settled vLLM's options; leave out {others[0]}")
            return plan_from(config)
        if not can_ask_vllm():
            raise WakmanError("planning its cache needs vLLM; run: pip install 'wakman[vllm]'")
        if path and config is not None:  # The copy is plain UTF-8, and has no code beside it.
            model = str(Path(folder, "model"))
            Path(model).mkdir()
            Path(model, "config.json").write_text(json.dumps(config))
            if (weights := path.with_name(QUANTIZATION)).is_file():
                Path(model, weights.name).symlink_to(weights.resolve())
        answer = Path(folder, "answer.json")
        command = [sys.executable, "-P", "-m", "wakman.rig.planner", str(answer), model, *options]
        environment = planner_environment(Path(folder))
        done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
        if not answer.exists():
            last = [f"its status was {done.returncode}", *done.stderr.strip().splitlines()][-1]
            raise UnplannedError(f"vLLM's planner stopped: {last[:300]}")
        if error := (described := json.loads(answer.read_text())).get("error"):
            kind = UnplannedError if described.get("unplanned") else WakmanError
            raise kind(error.replace(str(Path(folder, "model")), "the model"))
        return plan_from(described)


def can_ask_vllm() -> bool:
    return find_spec("vllm") is not None


def planner_environment(folder: Path) -> dict[str, str]:
    """Return the planner's variables, under which vLLM keeps Triton but sees no GPU."""
    environment = os.environ | NO_TELEMETRY | LOOPBACK
    environment |= {CPU_PLATFORM_VARIABLE: ABSENT_GPU, "CUDA_VISIBLE_DEVICES": ""}
    environment |= {"VLLM_CACHE_ROOT": str(folder), "VLLM_TARGET_DEVICE": "cuda"}
    return environment | only_our_platform(environment)


@contextmanager
def _naming(model: object) -> Iterator[None]:
    try:
        yield
    except WakmanError as error:
        raise type(error)(f"{model}: {error}") from None
