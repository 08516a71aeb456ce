"""Selection of the reader for each file's format, and listing of the tables in containers."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from autorisk.config import FileConfig
from autorisk.config.columns import expand_column_names, normalize_column_name, normalize_column_names
from autorisk.config.paths import resolve_path
from autorisk.errors import InputError
from autorisk.io.readers.archives import extract_zip_entries, list_zip_entries
from autorisk.io.readers.base import FormatReader
from autorisk.io.readers.csv import CsvReader
from autorisk.io.readers.databases import fetch_table, list_database_tables
from autorisk.io.readers.discovery import (
    DATABASE_FORMATS,
    SQL_FORMATS,
    FileFormat,
    FilePartition,
    detect_format,
    extract_path_columns,
    get_local_path,
    is_database_url,
    list_partitions,
)
from autorisk.io.readers.excel import WorkbookReader, read_worksheets
from autorisk.io.readers.json import JsonReader
from autorisk.io.readers.parquet import ParquetReader
from autorisk.utils.object_storage import is_storage_url, list_objects


class OpenedFile(NamedTuple):
    """A file's reader, and the constant columns that its path provides and the file itself lacks."""

    reader: FormatReader
    virtual_columns: dict[str, str | None]


def open_partition(
    partition: FilePartition,
    file_config: FileConfig,
    expected_columns: list[str],
    temporary_directory: Path | None,
    max_rows: int | None,
    zip_entry_name: str | None = None,
) -> Iterator[OpenedFile]:
    """Open a partition, which gives one file, or one for each selected entry of a zip archive.

    Args:
        partition: The file, Delta table or database to open.
        file_config: The options for decoding it.
        expected_columns: The columns that identify the header, starting with the user or key column.
        temporary_directory: The directory for decoded copies. Required for CSV, JSON and zip files.
        max_rows: The row count at which a database fetch may stop. None fetches all rows.
        zip_entry_name: The name in error messages, if `partition` was extracted from an archive.
    """
    name = zip_entry_name or partition.location
    file_format = detect_format(partition.location, zip_entry_name)
    if file_config.query and file_format not in DATABASE_FORMATS:
        raise InputError(f"{name}: is not a database, so `query` cannot be run on it; remove `query`")
    if file_format == FileFormat.ZIP:
        if zip_entry_name:
            raise InputError(f"{name}: is a zip inside a zip; unpack the outer one")
        assert temporary_directory, "temporary_directory is required for zip files"
        entry_config = file_config.model_copy(update={"table": None})
        for entry_name, entry_path in extract_zip_entries(name, file_config.table, temporary_directory):
            entry = FilePartition(str(entry_path), partition.partition_values)
            yield from open_partition(entry, entry_config, expected_columns, temporary_directory, max_rows, entry_name)
        return

    reader: FormatReader
    if file_format in DATABASE_FORMATS:
        reader = fetch_table(partition.location, file_config, max_rows)
    elif file_format == FileFormat.PARQUET:
        reader = ParquetReader(name, partition.path)
    elif file_format == FileFormat.WORKBOOK:
        reader = WorkbookReader(name, partition.path, file_config, expand_column_names(expected_columns))
    else:
        assert temporary_directory, "temporary_directory is required for text files"
        reader_class = JsonReader if file_format == FileFormat.JSON else CsvReader
        reader = reader_class(
            name, partition.path, file_config, expand_column_names(expected_columns), temporary_directory
        )
    if not reader.columns:
        raise InputError(f"{name}: is empty; export it again, or correct `path`")

    path_columns = dict(partition.partition_values)
    if file_format != FileFormat.DATABASE_SERVER:
        path_columns |= extract_path_columns(name, file_config.file_pattern)
    stored_names = normalize_column_names(reader.columns)
    yield OpenedFile(
        reader, {key: value for key, value in path_columns.items() if normalize_column_name(key) not in stored_names}
    )


def list_tables(path: str) -> list[str]:
    """Return the tables of a database, the worksheets of a workbook or the files of a zip. Other paths have none."""
    if list_partitions(path)[0].location != path:
        return []
    file_format = detect_format(path)
    if file_format == FileFormat.WORKBOOK:
        return list(read_worksheets(path, get_local_path(path)))
    if file_format == FileFormat.ZIP:
        return list_zip_entries(path)
    return list_database_tables(path) if file_format in SQL_FORMATS else []


def replace_table_path(settings: dict[str, Any], path: Any) -> dict[str, Any]:
    """Return a table's raw `settings` with a new `path`, and without the settings that do not apply to it.

    `query` is cleared unless `path` is a database, since a file that replaces a database holds the query's result.
    `table` is cleared if `path` is a workbook without a worksheet of that name.
    """
    new_settings = {**settings, "path": path}
    location = resolve_path(path) if isinstance(path, str | os.PathLike) else None
    is_file = location and ("" in list_objects(location) if is_storage_url(location) else os.path.isfile(location))
    file_format = detect_format(location) if location and is_file else None
    if not is_database_url(path) and file_format not in SQL_FORMATS:
        new_settings["query"] = None
    if location and file_format == FileFormat.WORKBOOK:
        titles = normalize_column_names(list_tables(location))
        if normalize_column_name(settings.get("table") or "") not in titles:
            new_settings["table"] = None
    return new_settings
