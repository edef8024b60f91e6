"""Reads a Parquet file as rows, within the limits that hold for text."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from wakman.errors import WakmanError, one_line, require_extra
from wakman.traffic.reading import limits
from wakman.traffic.reading.formats import names_to_read
from wakman.traffic.reading.rows import Row
from wakman.traffic.reading.sources import check_unpacked, open_unpacked

_VALUE_BYTES = 8
"""A number, or a reference to some text, takes this much once it is unpacked."""
_CONTAINER_BYTES = limits.MAX_ROW_CHARACTERS // limits.MAX_BRACKETS + 1
"""At this size, a row within the limit of its length is within that of its objects and lists."""
_BATCH_BYTES, _BATCH_ROWS = 8 * 2**20, 1024
_MAX_UNREAD_NAMES = 100
_ADVICE = "save it as JSON Lines"


def is_parquet(path: Path) -> bool:
    with open_unpacked(path) as stream:
        if stream.read(4) != b"PAR1":
            return False
        if not stream.seekable():
            raise WakmanError(f"{path} is a gzipped Parquet file; unpack it first")
        return True


def read_parquet_rows(path: Path) -> Iterator[Row]:
    """Yield the rows, numbered from 1. A column that no format uses is not unpacked."""
    require_extra("pyarrow", "parquet", f"{path} is a Parquet file, and reading it")
    import pyarrow as pa

    try:
        with path.open("rb") as stream:  # Given a name, pyarrow would take some for addresses.
            yield from _rows(path, stream)
    except WakmanError:
        raise
    except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
        raise WakmanError(
            f"{path} is a Parquet file that cannot be read: {one_line(error)}"
        ) from None


def _rows(path: Path, stream: Any) -> Iterator[Row]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    file, packed = pq.ParquetFile(stream, pre_buffer=False), path.stat().st_size
    names, footer = file.schema_arrow.names, file.metadata
    columns = names_to_read(names)
    if len(set(columns)) < len(columns):
        raise WakmanError(f"{path}: two columns are named {max(columns, key=columns.count)}")
    kinds = dict(zip(names, file.schema_arrow.types, strict=True))
    schema = pa.schema((name, _plain_type(f"{path}: {name}", kinds[name])) for name in columns)
    # The names of the other columns tell what a file that we cannot use is.
    unread = dict.fromkeys(names[:_MAX_UNREAD_NAMES])
    if not columns:
        yield Row(1, unread)
        return
    leaves = {
        place: leaf
        for place, leaf in enumerate(map(file.schema.column, range(footer.num_columns)))
        if leaf.path.partition(".")[0] in columns
    }
    batch_rows, texts = _plan(path, file, leaves)
    # Text stays in dictionaries until it is measured, since every row may repeat a long one.
    file = pq.ParquetFile(
        stream,
        metadata=footer,
        read_dictionary=texts,
        pre_buffer=False,
        coerce_int96_timestamp_unit="us",
        page_checksum_verification=True,
    )
    number = unpacked = 0
    for group, rows in enumerate(batch_rows):
        for batch in file.iter_batches(rows, [group], columns, use_threads=False):
            batch.validate(full=True)
            for part, size in _parts(batch):
                if size > limits.MAX_ROW_CHARACTERS:
                    raise WakmanError(f"{path}, row {number + 1}: {limits.row_too_long()}")
                check_unpacked(path, unpacked := unpacked + size, packed, _ADVICE)
                for values in part.select(columns).cast(schema).to_pylist():
                    yield Row(number := number + 1, unread | values)
    if number != footer.num_rows:
        raise WakmanError(f"{path} is damaged: it has {number:,} of its {footer.num_rows:,} rows")


def _plan(path: Path, file: Any, leaves: dict[int, Any]) -> tuple[list[int], list[int]]:
    """Refuse a file whose footer is over the limits, before any of it is unpacked.

    Return the rows of a batch in each row group, and the columns to read as dictionaries.
    """
    footer = file.metadata
    if footer.num_rows > limits.MAX_REQUESTS:
        raise WakmanError(f"{path} is over the limit of {limits.MAX_REQUESTS:,} requests")
    texts = {place for place, leaf in leaves.items() if leaf.physical_type == "BYTE_ARRAY"}
    batch_rows, total = [], 0
    for number in range(footer.num_row_groups):
        # Damaged metadata aborts the process in `column`. A batch of no rows raises for it first.
        next(file.reader.iter_batches(0, [number], list(leaves), use_threads=False), None)
        group, size, longest = footer.row_group(number), 0, 0
        for place, leaf in leaves.items():
            chunk = group.column(place)
            width = max(_VALUE_BYTES, leaf.length)
            size += max(0, chunk.total_uncompressed_size, chunk.num_values * width)
            # Each such text may repeat the one before it, and pyarrow unpacks them all at once.
            if "DELTA_BYTE_ARRAY" in chunk.encodings and leaf.physical_type == "BYTE_ARRAY":
                if leaf.max_repetition_level:
                    raise WakmanError(
                        f"{path}: {leaf.path} is a list of texts in DELTA_BYTE_ARRAY, whose size "
                        f"cannot be checked; use another encoding, or {_ADVICE}"
                    )
                texts.discard(place)
                longest += max(0, chunk.total_uncompressed_size)
            if "DELTA_LENGTH_BYTE_ARRAY" in chunk.encodings:
                texts.discard(place)
        total += size
        usual = _BATCH_BYTES * group.num_rows // (size + 1)
        batch_rows.append(
            max(1, min(_BATCH_ROWS, usual, limits.MAX_ROW_CHARACTERS // (longest + 1)))
        )
    check_unpacked(path, total, path.stat().st_size, _ADVICE)
    return batch_rows, sorted(texts)


def _parts(batch: Any) -> Iterator[tuple[Any, int]]:
    """Yield the batch in parts that are small or have one row, each with its unpacked bytes."""
    size, half = sum(map(_unpacked_bytes, batch.columns)), len(batch) // 2
    if size <= min(2 * _BATCH_BYTES, limits.MAX_ROW_CHARACTERS) or not half:
        yield batch, size
    else:
        yield from _parts(batch.slice(0, half))
        yield from _parts(batch.slice(half))


def _unpacked_bytes(values: Any) -> int:
    import pyarrow as pa
    import pyarrow.compute as pc

    if pa.types.is_dictionary(values.type):
        if not pa.types.is_primitive(values.type.value_type):
            lengths = pc.binary_length(values.dictionary).take(values.indices)
            return _VALUE_BYTES * len(values) + (pc.sum(lengths).as_py() or 0)
    elif pa.types.is_struct(values.type):
        return _CONTAINER_BYTES * len(values) + sum(map(_unpacked_bytes, values.flatten()))
    elif values.type.num_fields:
        return _CONTAINER_BYTES * len(values) + _unpacked_bytes(values.flatten())
    return max(_VALUE_BYTES * len(values), values.nbytes)


def _plain_type(column: str, kind: Any, depth: int = 1) -> Any:
    """Return the type in which a column's values come as they would in JSON."""
    import pyarrow as pa

    types = pa.types
    if depth >= limits.MAX_NESTING:
        raise WakmanError(f"{column} is nested beyond the limit of {limits.MAX_NESTING} levels")
    if types.is_struct(kind):
        return pa.struct((each.name, _plain_type(column, each.type, depth + 1)) for each in kind)
    if types.is_list(kind) or types.is_large_list(kind):
        return pa.large_list(_plain_type(column, kind.value_type, depth + 1))
    if types.is_dictionary(kind):
        return _plain_type(column, kind.value_type, depth)
    if types.is_fixed_size_binary(stored := getattr(kind, "storage_type", kind)):
        return stored  # A UUID is one of these.
    if kind in (pa.binary(), pa.large_binary(), pa.binary_view()):
        return pa.large_binary()
    is_spelled = types.is_timestamp(kind) or types.is_date(kind) or types.is_decimal(kind)
    if is_spelled or kind in (pa.string(), pa.large_string(), pa.string_view()):
        return pa.large_string()
    if types.is_integer(kind) or types.is_floating(kind) or kind in (pa.null(), pa.bool_()):
        return kind
    raise WakmanError(
        f"{column} has the type {str(kind)[:60]}; we read numbers, texts, timestamps, lists and "
        "structs"
    )
