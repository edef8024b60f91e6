"""The verb `check`, which tests what users' files register."""

from collections.abc import Callable, Sequence
from contextlib import closing, nullcontext
from pathlib import Path
from typing import Any

from wakman.display.plain_text import printable
from wakman.engines.settings import make_engine
from wakman.errors import WakmanError
from wakman.experiments.checks import CHECKS, VLLM_CHECKS
from wakman.extensions import describe_fault, load_extensions, registrations


def check_files(files: Sequence[Path], with_vllm: bool) -> None:
    if not files:
        raise WakmanError("name a Python file to check")
    load_extensions(files)
    found = [each for each in registrations if each.file in [file.resolve() for file in files]]
    if not found:
        raise WakmanError(f"{files[0]} registers no policy, selector, feature or workload")

    passed, agents = [], [each for each in found if each.kind in VLLM_CHECKS]
    with closing(make_engine("vllm")) if with_vllm and agents else nullcontext() as vllm:
        for each in found:
            print(f"{each.kind} {each.name}")
            passed += [_passes(check, each.name) for check in CHECKS[each.kind]]
            if vllm and each in agents:
                passed.append(_passes(VLLM_CHECKS[each.kind], each.name, vllm))
    if not all(passed):
        raise WakmanError(f"{passed.count(False)} of {len(passed)} checks failed")
    print(f"All {len(passed)} checks passed{', without vLLM' if agents and not vllm else ''}.")


def _passes(check: Callable[..., None], *arguments: Any) -> bool:
    try:
        check(*arguments)
    except Exception as error:
        print(f"  FAILED  {check.__doc__}: {printable(describe_fault(error))}")
        return False
    print(f"  ok      {check.__doc__}")
    return True
