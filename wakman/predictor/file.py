"""The predictor file, which holds a predictor's weights and nothing about any block.

docs/formats.md describes it.
"""

import zlib
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from wakman.errors import WakmanError
from wakman.files import write_atomically
from wakman.predictor.predictor import MAX_UNIT, RELEASES, UNIT, Predictor
from wakman.versions import check_written_version

FORMAT, FORMAT_VERSION = "wakman-predictor", 1

_LARGEST = 1e15  # Products of larger weights would overflow.


def save_predictor(predictor: Predictor, path: str | Path) -> None:
    write_atomically(Path(path), predictor_bytes(predictor))


def predictor_bytes(predictor: Predictor) -> bytes:
    # A server's scheduler goes on learning, so the checksum is taken of a copy.
    tensors = {name: tensor.copy() for name, tensor in _learned(predictor).items()}
    metadata = {"format": FORMAT, "format_version": str(FORMAT_VERSION), "crc32": _crc(tensors)}
    return safetensors.numpy.save(tensors, metadata)


def load_predictor(predictor: Predictor, path: str | Path) -> None:
    """Load a file's weights into a new predictor. An error leaves the predictor unchanged."""
    tensors, metadata = _read(path)
    if damage := _damage(tensors, _learned(predictor), metadata.get("crc32")):
        raise WakmanError(f"{path} is a damaged predictor file: {damage}")
    _take(predictor, tensors)


def copy_predictor(source: Predictor, predictor: Predictor) -> None:
    """Give a new predictor what another's file would hold."""
    _take(predictor, _learned(source))


def _take(predictor: Predictor, tensors: dict[str, NDArray[Any]]) -> None:
    for name, tensor in _learned(predictor).items():
        tensor[:] = tensors[name]
    predictor.model.outputs_by_knot[:] = predictor.model.outputs.T


def releases_in(path: str | Path) -> int:
    """Return how many releases the file's predictor has learned at."""
    return int(np.max(_read(path)[0].get("releases", 0), initial=0))


def _read(path: str | Path) -> tuple[dict[str, NDArray[Any]], dict[str, str]]:
    try:
        if not Path(path).is_file():
            raise WakmanError(f"there is no predictor file at {path}")
        with safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            _check_format(metadata, path)
            return {name: file.get_tensor(name) for name in list(file.keys())}, metadata
    except OSError as error:
        raise WakmanError(f"cannot read {path}: {error.strerror or error}") from None
    except (SafetensorError, TypeError) as error:
        raise WakmanError(f"{path} is cut short, or is no predictor file: {error}") from None


def _learned(predictor: Predictor) -> dict[str, NDArray[Any]]:
    return {
        "embeddings": predictor.model.embeddings,
        "outputs": predictor.model.outputs,
        "squared_gradients": predictor.model.squared_gradients,
        "turnover": predictor.turnover.sums,
        "unit": predictor.counts[UNIT : UNIT + 1],
        "releases": predictor.counts[RELEASES : RELEASES + 1],
    }


def _check_format(metadata: dict[str, str], path: str | Path) -> None:
    if metadata.get("format") != FORMAT:
        raise WakmanError(f"{path} is a safetensors file, but no predictor file")
    check_written_version(metadata.get("format_version"), FORMAT_VERSION, path)


def _damage(
    tensors: dict[str, NDArray[Any]], wanted: dict[str, NDArray[Any]], crc: str | None
) -> str:
    for name, model in wanted.items():
        tensor = tensors.get(name)
        if tensor is None or (tensor.shape, tensor.dtype) != (model.shape, model.dtype):
            return f"it has no {name} of {model.dtype} in the shape {model.shape}"
        lowest = -_LARGEST if name in ("embeddings", "outputs") else 0
        if not np.all((lowest <= tensor) & (tensor <= (MAX_UNIT if name == "unit" else _LARGEST))):
            return f"a number in {name} is out of range"
    return "" if crc == _crc(tensors) else "its numbers do not match their checksum"


def _crc(tensors: dict[str, NDArray[Any]]) -> str:
    return str(zlib.crc32(b"".join(tensors[name].tobytes() for name in sorted(tensors))))
