"""Reading the first rows of a table."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa

from autorisk.autoconfig.column_sample import ColumnSample, ColumnType
from autorisk.autoconfig.infer_columns import infer_column
from autorisk.config import FileConfig
from autorisk.config.columns import DATETIME_COLUMN_SEPARATOR, normalize_column_name
from autorisk.config.paths import is_url, resolve_path
from autorisk.errors import InputError
from autorisk.io.readers.file_set import FileSetReader
from autorisk.utils.concurrency import thread_map
from autorisk.utils.progress import log_progress

_MAX_SAMPLED_ROWS = 2_000_000


@dataclass(eq=False)
class TableSample:
    """The first rows of a file, a set of files, a worksheet or a database table. Instances compare by identity.

    Attributes:
        file_settings: The config keys that locate the table: `path`, and optionally `table`, `encoding`, `header`
            and `file_pattern`.
        reader: Reads further columns on demand.
        columns: All named columns.
        row_count: The number of sampled rows.
    """

    file_settings: dict[str, Any]
    reader: FileSetReader
    columns: list[ColumnSample]
    row_count: int

    @property
    def name(self) -> str:
        """The name of the table, or else of its file or directory. It has no dots, which separate config keys."""
        location = self.file_settings["path"]
        table_name = self.file_settings.get("table")
        if table_name and Path(location).suffix.lower() != ".zip":
            return table_name.rpartition(".")[2] if is_url(location) else table_name.replace(".", "_")
        path = Path(table_name or location)
        stem = path.name.partition(".")[0]
        return (path.parent.name if "*" in stem else stem) or "events"

    def find_column(self, name: str) -> ColumnSample | None:
        """Return the column `name`, compared as the readers compare column names, or None."""
        normalized_name = normalize_column_name(name)
        return next((column for column in self.columns if normalize_column_name(column.name) == normalized_name), None)

    def read_derived_column(self, *names: str) -> ColumnSample:
        """Read a column that the reader computes: `filename`, or the join of date, time-of-day and zone columns."""
        name = DATETIME_COLUMN_SEPARATOR.join(names)
        chunks_by_name, point_is_decimal = _read_first_rows(self.reader, [name])
        return infer_column(name, chunks_by_name[name], point_is_decimal)


def read_table_sample(file_settings: dict[str, Any], temporary_directory: Path) -> TableSample:
    """Read the first rows of the table at `file_settings`, and infer the type of each column."""
    location = file_settings["path"]
    file_config = FileConfig.parse(file_settings | {"path": resolve_path(location)})
    reader = FileSetReader(file_config, location, [], temporary_directory, max_rows=_MAX_SAMPLED_ROWS)
    stored_names = [name for name in reader.columns if name.strip()]
    unreadable_names = []
    try:
        chunks_by_name, point_is_decimal = _read_first_rows(reader, reader.list_leaf_columns(stored_names))
    except InputError:
        unreadable_names = [name for name in stored_names if not _is_readable(reader, name)]
        readable_names = [name for name in stored_names if name not in unreadable_names]
        if not readable_names:
            raise
        chunks_by_name, point_is_decimal = _read_first_rows(reader, reader.list_leaf_columns(readable_names))
    row_count = sum(map(len, next(iter(chunks_by_name.values()), [])))
    if not row_count:
        raise InputError(f"{location}: has no rows; export it again")

    results = thread_map(
        lambda name: infer_column(name.strip(), chunks_by_name[name], point_is_decimal), chunks_by_name
    )
    columns = list(log_progress(results, "Inferring types", "columns", len(chunks_by_name), lambda _: 1))
    warning = "cannot be read; name it as a field, and `autorisk check` says why"
    no_values = pa.array([], pa.string())
    columns += [
        ColumnSample(name, ColumnType.UNUSABLE, no_values, row_count, warning=warning) for name in unreadable_names
    ]
    header_settings = {"header": reader.columns} if reader.is_headerless else {}
    return TableSample(file_settings | header_settings, reader, columns, row_count)


def _is_readable(reader: FileSetReader, column_name: str) -> bool:
    try:
        _read_first_rows(reader, [column_name])
    except InputError:
        return False
    return True


def _read_first_rows(reader: FileSetReader, column_names: list[str]) -> tuple[dict[str, list[pa.Array]], bool]:
    """Return the chunks of each column, and the file format's `point_is_decimal`."""
    chunks_by_name: dict[str, list[pa.Array]] = {name: [] for name in column_names}
    point_is_decimal = True
    if not column_names:
        return chunks_by_name, point_is_decimal
    row_count = 0
    for batch in reader.read(column_names):
        for name in column_names:
            chunks_by_name[name].append(batch.columns[name])
        point_is_decimal = batch.reader.point_is_decimal
        row_count += batch.row_count
        if row_count >= _MAX_SAMPLED_ROWS:
            break
    return chunks_by_name, point_is_decimal
