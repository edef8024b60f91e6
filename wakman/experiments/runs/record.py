"""Reads and writes `run.json`, the record of how a run or a sweep was made."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from wakman.errors import WakmanError
from wakman.experiments.runs.provenance import library_versions, provenance
from wakman.files import write_atomically
from wakman.versions import check_version

FORMAT = "wakman-run"
FORMAT_VERSION = 1
RECORD, CONFIG = "run.json", "config.yaml"


def write_record(folder: Path, verb: str, arguments: Sequence[str], **facts: Any) -> None:
    record = {"format": FORMAT, "format_version": FORMAT_VERSION, "verb": verb}
    record |= {**provenance(verb, arguments), "versions": library_versions(), **facts}
    write_atomically(folder / RECORD, json.dumps(record, indent=2) + "\n")


def read_record(folder: Path) -> dict[str, Any]:
    path = folder / RECORD
    try:
        record = json.loads(path.read_bytes())
    except OSError as error:
        raise WakmanError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError):
        record = None
    if not isinstance(record, dict) or record.get("format") != FORMAT:
        raise WakmanError(f"{path} is damaged, or is no record of a wakman run")
    check_version(record.get("format_version"), FORMAT_VERSION, path)
    return record


def record_in(folder: Path) -> dict[str, Any]:
    """Return the folder's record, or an empty dictionary if it has none."""
    return {"finished": False} | read_record(folder) if (folder / RECORD).exists() else {}
