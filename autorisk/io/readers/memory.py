"""Reading of in-memory tables: pandas and polars DataFrames, and Arrow tables."""

from collections.abc import Iterator
from datetime import date, datetime, time
from numbers import Number
from typing import Any
from uuid import UUID

import numpy as np
import pyarrow as pa
lazy import pandas as pd

from autorisk.errors import InputError
from autorisk.io.parsing.casting import normalize_array, simplify_array
from autorisk.io.readers.base import MAX_BATCH_ROWS, FormatReader
from autorisk.io.readers.python_values import format_value

_CONVERSION_ERRORS = (pa.ArrowException, OverflowError, TypeError, ValueError)
_SCALAR_TYPES = (str, Number, date, time, UUID, np.datetime64, np.bool_)
# The results of `pandas.api.types.infer_dtype` for which a column may mix kinds of time.
_MIXED_TIME_KINDS = ("date", "datetime", "mixed", "mixed-integer")
# The type of a column that Arrow cannot represent. Like any record, it is an error only if the config names it.
_UNSUPPORTED_TYPE = pa.struct({"unsupported_python_object": pa.bool_()})


class MemoryReader(FormatReader):
    """Reads a DataFrame, or any other table that `pyarrow.table` accepts."""

    def __init__(self, name: str, table: Any) -> None:
        self.name = name
        self._table = to_arrow_table(name, table)
        self.columns = self._table.column_names

    def iter_batches(self, column_indices: list[int]) -> Iterator[list[pa.Array]]:
        return (batch.columns for batch in self._table.select(column_indices).to_batches(MAX_BATCH_ROWS))


def to_arrow_table(name: str, table: Any) -> pa.Table:
    """Convert an in-memory table to an Arrow table that can be saved as Parquet. `name` is used in error messages.

    The named levels of a pandas index become columns.
    """
    if hasattr(table, "iloc") and hasattr(table, "columns"):
        levels = [level for level in table.index.names if level is not None and level not in table.columns]
        all_series = [*table.items(), *((level, table.index.get_level_values(level)) for level in levels)]
        columns = [(str(column), _convert_pandas_series(series)) for column, series in all_series]
    elif hasattr(table, "iter_columns"):
        columns = [(series.name, _convert_polars_series(series)) for series in table.iter_columns()]
    else:
        try:
            arrow_table = pa.table(table)
        except _CONVERSION_ERRORS as error:
            raise InputError(f"{name}: {'; '.join(map(str, error.args))}; give each column one type") from None
        columns = list(zip(arrow_table.column_names, arrow_table.columns, strict=True))
    return pa.table([_make_storable(values) for _, values in columns], names=[column for column, _ in columns])


def _convert_pandas_series(series: Any) -> pa.Array | pa.ChunkedArray:
    # Arrow would convert all values to the kind of the first, which drops UTC offsets and times of day.
    may_mix_kinds = pd.api.types.is_object_dtype(series) and pd.api.types.infer_dtype(series) in _MIXED_TIME_KINDS
    kinds = {_get_time_kind(value) for value in series.dropna()} if may_mix_kinds else set()
    has_one_kind = len(kinds) <= 1 or all(
        isinstance(kind, type) and not issubclass(kind, _SCALAR_TYPES) for kind in kinds
    )
    try:
        if has_one_kind:
            return pa.array(series, from_pandas=True)
    except _CONVERSION_ERRORS:
        pass
    values = np.asarray(series, object)
    return _convert_objects(np.where(pd.isna(values), np.array(None), values).tolist(), has_one_kind)


def _convert_polars_series(series: Any) -> pa.Array | pa.ChunkedArray:
    if not series.dtype.is_object():  # polars would export the addresses of the objects.
        try:
            return pa.chunked_array(series)
        except _CONVERSION_ERRORS:  # Arrow has no 128-bit integer.
            pass
    return _convert_objects(series.to_list(), infers_type=False)


def _get_time_kind(value: Any) -> object:
    """Return a key that is equal for naive times, for times of one zone, and for other values of one type."""
    return str(value.tzinfo) if isinstance(value, datetime) else type(value)


def _convert_objects(values: list[Any], infers_type: bool) -> pa.Array:
    """Convert Python objects to their common type if `infers_type`, and otherwise scalars to strings."""
    if infers_type:
        try:
            return pa.array(values)
        except _CONVERSION_ERRORS:
            pass
    if all(value is None or isinstance(value, _SCALAR_TYPES) for value in values):
        return pa.array([None if value is None else format_value(value) for value in values], pa.string())
    return pa.array([None if value is None else {} for value in values], _UNSUPPORTED_TYPE)


def _make_storable(values: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    """Convert the types that Parquet cannot store."""
    dtype = values.type
    if pa.types.is_union(dtype) or pa.types.is_interval(dtype):
        return _convert_objects(values.to_pylist(), infers_type=False)
    # Such as the intervals of `pd.cut`.
    is_extension_dictionary = pa.types.is_dictionary(dtype) and isinstance(dtype.value_type, pa.BaseExtensionType)
    convert = normalize_array if is_extension_dictionary else simplify_array
    if isinstance(values, pa.Array):
        return convert(values)
    return pa.chunked_array([convert(chunk) for chunk in values.chunks]) if values.chunks else values
