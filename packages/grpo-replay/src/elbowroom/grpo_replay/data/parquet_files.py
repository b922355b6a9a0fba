"""Reading Parquet files, a few rows at a time."""

from collections.abc import Collection, Iterator
from itertools import count
from pathlib import Path
from typing import Any

from ..config.limits import MAX_ROW_SIZE, TOO_LARGE, check_columns
from ..errors import InputError
from .records import Record, json_record

_BATCH_BYTES, _BATCH_ROWS = 2**20, 64


def parquet_records(path: Path, name: str, _: Collection[str]) -> Iterator[Record]:
    """Yield the records of a Parquet file. Errors call the file `name`."""
    import pyarrow
    import pyarrow.parquet

    numbers = count(1)
    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=_BATCH_BYTES, pre_buffer=False) as file:
            check_columns(len(file.schema_arrow), name)
            fits_json = all(_fits_json(field.type) for field in file.schema_arrow)
            for batch in file.iter_batches(_batch_size(file.metadata, name), use_threads=False):
                for index in range(len(batch)):
                    where, row = f"{name}, row {next(numbers)}", batch.slice(index, 1)
                    if batch.get_total_buffer_size() > MAX_ROW_SIZE and row.nbytes > MAX_ROW_SIZE:
                        raise InputError(f"{where}: {TOO_LARGE}.")
                    try:
                        values = row.to_pylist()[0]
                    except (OverflowError, ValueError) as error:
                        raise InputError(f"{where}: a value cannot be read: {error}.") from None
                    yield json_record(where, values) if fits_json else Record(where, _arrow_stream(row))
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"{name}: this cannot be read as Parquet: {error}") from None


def _batch_size(metadata: Any, name: str) -> int:
    """Choose how many rows to read at once, from each row group's mean row size. The file states no other size."""
    largest, first = 1, 1
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        if (largest := max(largest, group.total_byte_size // max(group.num_rows, 1))) > MAX_ROW_SIZE:
            raise InputError(f"{name}, row {first} or one soon after: {TOO_LARGE}.")
        first += group.num_rows
    return max(min(_BATCH_BYTES // largest, _BATCH_ROWS), 1)


def _fits_json(data_type: Any) -> bool:
    """Return whether JSON can hold values of an Arrow type without loss."""
    from pyarrow import types

    if types.is_struct(data_type) or types.is_list(data_type) or types.is_large_list(data_type):
        return all(_fits_json(data_type.field(index).type) for index in range(data_type.num_fields))
    plain = types.is_null, types.is_boolean, types.is_integer, types.is_floating, types.is_string, types.is_large_string
    return any(is_plain(data_type) for is_plain in plain)


def _arrow_stream(row: Any) -> bytes:
    """Serialize a one-row Arrow batch."""
    import pyarrow

    sink = pyarrow.BufferOutputStream()
    with pyarrow.ipc.new_stream(sink, row.schema.remove_metadata()) as writer:
        writer.write_batch(row)
    return bytes(sink.getvalue())
