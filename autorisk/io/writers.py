"""Writing of result tables as Parquet, CSV or Arrow IPC."""

from collections.abc import Iterator
from functools import partial
from itertools import chain
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from autorisk.utils.atomic_io import atomic_write

_FORMULA_PATTERN = r"(?s)^[=@\t\r]|^[-+].*[^\d.]"  # A signed number is not a formula.
_WRITER_BY_SUFFIX = {".csv": pyarrow.csv.CSVWriter, ".arrow": pa.ipc.new_file}


def write_table(tables: Iterator[pa.Table], output_path: Path) -> int:
    """Write tables to one file atomically, and return the row count.

    Args:
        tables: At least one table, all with the same schema.
        output_path: The file to write. The suffix `.csv` selects CSV, `.arrow` Arrow IPC, and any other Parquet.
    """
    first_table = next(tables)
    suffix = output_path.suffix.lower()
    is_csv = suffix == ".csv"
    open_writer = _WRITER_BY_SUFFIX.get(suffix, partial(pq.ParquetWriter, use_dictionary=False))
    row_count = 0
    with (
        atomic_write(output_path) as temporary_path,
        temporary_path.open("wb") as file,
        open_writer(file, first_table.schema) as writer,
    ):
        for table in chain([first_table], tables):
            writer.write_table(escape_csv_formulas(table) if is_csv else table)
            row_count += len(table)
    return row_count


def escape_csv_formulas(table: pa.Table) -> pa.Table:
    """Prefix an apostrophe to each string that a spreadsheet would evaluate as a formula (CSV injection)."""
    return pa.table([_escape_column(column) for column in table.columns], schema=table.schema)


def _escape_column(column: pa.ChunkedArray) -> pa.ChunkedArray:
    if not pa.types.is_string(column.type):
        return column
    is_formula = pc.match_substring_regex(column, _FORMULA_PATTERN)
    return pc.if_else(is_formula, pc.utf8_replace_slice(column, 0, 0, "'"), column)
