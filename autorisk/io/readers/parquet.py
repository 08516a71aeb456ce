"""Reading of Parquet files."""

import base64
import json
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from autorisk.errors import InputError
from autorisk.io.readers.base import MAX_BATCH_ROWS, FormatReader

_PANDAS_EXTENSION_NAMES = {b"pandas.period", b"pandas.interval"}


class ParquetReader(FormatReader):
    """Reads one Parquet file."""

    def __init__(self, name: str, path: Path) -> None:
        self.name = name
        self._path = path
        with self._open_file() as file:
            self._range_by_index_name = _find_range_index(file)
            self.columns = [*file.schema_arrow.names, *self._range_by_index_name]
            self._utc_int96_columns = _find_utc_int96_columns(file)
            if any(
                _PANDAS_EXTENSION_NAMES.intersection((field.metadata or {}).values()) for field in file.schema_arrow
            ):
                # The import registers the extension types. Without them, a period is read as an integer.
                import_module("pandas.core.arrays.arrow.extension_types")

    def iter_batches(self, column_indices: list[int]) -> Iterator[list[pa.Array]]:
        names = [self.columns[index] for index in column_indices]
        stored_names = [name for name in names if name not in self._range_by_index_name]
        row_offset = 0
        with self._open_file() as file:
            for batch in file.iter_batches(_compute_batch_size(file), columns=stored_names or self.columns[:1]):
                yield [self._get_column(batch, name, row_offset) for name in names]
                row_offset += len(batch)

    def _get_column(self, batch: pa.RecordBatch, name: str, row_offset: int) -> pa.Array:
        if name in self._range_by_index_name:
            index = self._range_by_index_name[name][row_offset : row_offset + len(batch)]
            return pa.arange(index.start, index.stop, index.step)
        values = batch[name]
        return values.cast(_add_utc_timezone(values.type)) if name in self._utc_int96_columns else values

    @contextmanager
    def _open_file(self) -> Iterator[pq.ParquetFile]:
        try:
            with (
                pa.OSFile(str(self._path)) as stream,
                # In the default unit, nanoseconds, INT96 timestamps overflow after the year 2262.
                pq.ParquetFile(stream, pre_buffer=False, coerce_int96_timestamp_unit="us") as file,
            ):
                yield file
        except (pa.ArrowException, OSError) as error:
            raise InputError(f"{self.name}: is not readable Parquet ({error}); copy or export it again") from None


def _compute_batch_size(file: pq.ParquetFile) -> int:
    """Return the row count at which a batch has about `MAX_BATCH_ROWS` values, even in a list column."""
    row_groups = map(file.metadata.row_group, range(file.num_row_groups))
    values_per_row = [
        row_group.column(index).num_values // max(1, row_group.num_rows)
        for row_group in row_groups
        for index in range(row_group.num_columns)
    ]
    return max(1, MAX_BATCH_ROWS // max([1, *values_per_row]))


def _find_range_index(file: pq.ParquetFile) -> dict[str, range]:
    """Return the values of a named pandas `RangeIndex` by its name. It is stored only in the metadata."""
    indices = json.loads((file.metadata.metadata or {}).get(b"pandas", b"{}")).get("index_columns", [])
    range_by_name = {
        str(index["name"]): range(index["start"], index["stop"], index["step"])
        for index in indices
        if isinstance(index, dict) and index["name"] is not None and index["name"] not in file.schema_arrow.names
    }
    # A tool that filters or splits the rows copies the metadata unchanged.
    return {name: values for name, values in range_by_name.items() if len(values) == file.metadata.num_rows}


def _find_utc_int96_columns(file: pq.ParquetFile) -> set[str]:
    """Return the columns whose INT96 timestamps, a type without a time zone, are in UTC.

    Spark and Hive write UTC, and Impala writes local time. Arrow and pandas record the time zone in the metadata.
    """
    int96_paths = [column.path for column in file.schema if column.physical_type == "INT96"]
    if not int96_paths or "impala" in (file.metadata.created_by or "").lower():
        return set()
    names = {name for name in file.schema_arrow.names if any(f"{path}.".startswith(f"{name}.") for path in int96_paths)}
    metadata = file.metadata.metadata or {}
    if encoded_schema := metadata.get(b"ARROW:schema"):
        schema = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(encoded_schema)))
        return {field.name for field in schema if field.name in names and "tz=" in str(field.type)}
    pandas_columns = json.loads(metadata.get(b"pandas", b"{}")).get("columns", [])
    return names - {column["name"] for column in pandas_columns if column["pandas_type"] != "datetimetz"}


def _add_utc_timezone(dtype: pa.DataType) -> pa.DataType:
    """Return `dtype` with UTC as the time zone of every timestamp, including those in lists and structs."""
    if pa.types.is_list(dtype):
        return pa.list_(_add_utc_timezone(dtype.value_type))
    if pa.types.is_struct(dtype):
        return pa.struct([field.with_type(_add_utc_timezone(field.type)) for field in dtype])
    return pa.timestamp(dtype.unit, "UTC") if pa.types.is_timestamp(dtype) else dtype
