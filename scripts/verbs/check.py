"""wakman check FILE [FILE ...]: test the policies, selectors, features and workloads in your files.

--no-vllm   leave out the test against the real vLLM, which needs the vllm extra
"""

from collections.abc import Sequence
from pathlib import Path

from wakman.errors import unknown
from wakman.verbs.check import check_files


def run(arguments: Sequence[str]) -> None:
    for word in arguments:
        if word.startswith("-") and word != "--no-vllm":
            raise unknown("option", word, ["--help", "--no-vllm"])
    files = [Path(word) for word in arguments if not word.startswith("-")]
    check_files(files, with_vllm="--no-vllm" not in arguments)
