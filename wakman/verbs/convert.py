"""The verb `convert`, which turns a log of chat requests into a trace of keyed hashes."""

import gzip
import json
import os
import shlex
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from tqdm import tqdm

from wakman.conf.traffic_schema import Convert
from wakman.control.settings import RECORD_KEY_VARIABLE
from wakman.display.plain_text import printable
from wakman.errors import WakmanError
from wakman.experiments.runs.invocation import Invocation
from wakman.experiments.runs.new_file import already_exists, new_file
from wakman.inputs.telling import tell
from wakman.rig.ask import can_ask_vllm
from wakman.rig.renderer import VllmRenderer
from wakman.traffic.converting.chat_logs import Converter
from wakman.traffic.converting.templates import load_tokenizer
from wakman.traffic.reading.sources import find_files, open_text


def run(invocation: Invocation[Convert]) -> Path:
    settings = invocation.settings
    if not (settings.log and settings.model and settings.out):
        raise WakmanError("name the log, the model and the trace, as log=PATH model=NAME out=FILE")
    findings: list[str] = []
    files, out = find_files(Path(settings.log), findings), Path(settings.out)
    with open_text(files[0]):  # A bad log is refused before the tokenizer takes time to load.
        pass
    if os.access(out, os.F_OK):
        if not out.is_file() or any(file.resolve() == out.resolve() for file in files):
            raise WakmanError(f"out must name a new file, and {out} is a folder or the log")
        if not settings.overwrite:
            raise already_exists(out)

    secret = os.environ.get(RECORD_KEY_VARIABLE) or None
    tokenizer = load_tokenizer(settings.model)
    by_vllm = VllmRenderer(settings.model, findings).tokens if _asks_vllm(settings) else None
    converter = Converter(
        tokenizer, settings.block_size, secret, settings.time_unit, settings.skip_bad_rows, by_vllm
    )
    rows = tqdm(converter.rows(files, findings), unit="request", leave=False, disable=None)
    with new_file(out, settings.overwrite) as partial:
        count = _write(rows, partial)
        for finding in findings:
            tell(finding)
        if not count:
            raise WakmanError(f"{settings.log} holds no requests")
    following = shlex.quote(f"trace={out}")
    print(printable(f"Wrote {count:,} requests. Next: wakman analyze {following}"))
    return out


def _asks_vllm(settings: Convert) -> bool:
    if settings.renderer == "vllm" and not can_ask_vllm():
        raise WakmanError("renderer=vllm needs vLLM; run: pip install 'wakman[vllm]'")
    return settings.renderer != "transformers" and can_ask_vllm()


def _write(rows: Iterable[dict[str, Any]], path: Path) -> int:
    """Write the rows for their owner alone to read, as a recording is, and return their number."""
    count = 0
    path.touch(0o600)
    with ExitStack() as stack:
        file: Any = stack.enter_context(path.open("wb"))
        if path.suffix == ".gz":
            file = stack.enter_context(gzip.GzipFile("trace", "wb", 1, file))
        for row in rows:
            file.write(json.dumps(row, separators=(",", ":")).encode() + b"\n")
            count += 1
    return count
