"""Reads a Parquet file as rows, and checks the size of each batch that pyarrow has unpacked."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from wakman.errors import WakmanError, one_line, require_extra
from wakman.traffic.reading import limits
from wakman.traffic.reading.formats import names_to_read
from wakman.traffic.reading.rows import Row
from wakman.traffic.reading.sources import check_unpacked, open_unpacked

_BATCH_BYTES, _BATCH_ROWS = 2**20, 1024
_MAX_UNREAD_NAMES = 100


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

    file = pq.ParquetFile(
        stream, pre_buffer=False, coerce_int96_timestamp_unit="us", page_checksum_verification=True
    )
    names, stated_rows = file.schema_arrow.names, file.metadata.num_rows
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
    number, unpacked, packed = 0, 0, path.stat().st_size
    # A row can be a whole conversation, so a batch is also limited by its share of the file.
    batch_rows = max(1, min(_BATCH_ROWS, _BATCH_BYTES * stated_rows // packed))
    for stored in file.iter_batches(batch_rows, columns=columns, use_threads=False):
        stored.validate(full=True)
        batch = stored.select(columns).cast(schema)
        check_unpacked(path, unpacked := unpacked + batch.nbytes, packed, "save it as JSON Lines")
        # Python's objects take several times the memory, so a large batch goes a row at a time.
        is_small = batch.nbytes <= limits.MAX_ROW_CHARACTERS // 8
        for part in [batch] if is_small else (batch.slice(at, 1) for at in range(len(batch))):
            if part.nbytes > limits.MAX_ROW_CHARACTERS:
                raise WakmanError(f"{path}, row {number + 1}: {limits.row_too_long()}")
            for values in part.to_pylist():
                yield Row(number := number + 1, unread | values)
    if number != stated_rows:
        raise WakmanError(f"{path} is damaged: it has {number:,} of its {stated_rows:,} rows")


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
        return stored  # A UUID is stored as 16 bytes.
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
