"""Finding the tables at the paths that are passed to `autorisk init`."""

import glob
import os
import re
from collections import defaultdict
from collections.abc import Hashable
from pathlib import Path

from autorisk.autoconfig.infer_roles import find_user_column_by_name
from autorisk.autoconfig.prefixes import find_common_prefix, find_delimited_prefix
from autorisk.autoconfig.table_sample import TableSample, read_table_sample
from autorisk.config import FileConfig
from autorisk.errors import InputError
from autorisk.io.readers.opening import list_tables


def read_tables(
    paths: list[str], encoding: str, temporary_directory: Path
) -> tuple[list[TableSample], list[tuple[str, str]]]:
    """Sample every table at `paths`. The files of one partitioned table are merged into one sample.

    Returns:
        The samples, and the (path, table name) of each empty or unreadable table in a database or workbook.

    Raises:
        InputError: If a path has no readable table.
    """
    tables = []
    unreadable_tables = []
    for path in paths:
        FileConfig.parse({"path": path})  # Rejects a URL with a password before another error could print it.
        file_settings = {"path": path} | ({} if encoding == "utf-8" else {"encoding": encoding})
        table_names = list_tables(path)
        if not table_names:
            tables.append(read_table_sample(file_settings, temporary_directory))
            continue
        errors = {}
        for table_name in table_names:
            try:
                tables.append(read_table_sample(file_settings | {"table": table_name}, temporary_directory))
            except InputError as error:
                errors[table_name] = error
        if len(errors) == len(table_names):
            raise errors[table_names[0]]
        unreadable_tables += [(path, table_name) for table_name in errors]
    return _merge_partitions(tables, temporary_directory), unreadable_tables


def _merge_partitions(tables: list[TableSample], temporary_directory: Path) -> list[TableSample]:
    """Undo the shell's expansion of a glob over the files of one table, such as one file per month or customer."""
    partitions_by_key: dict[Hashable, list[TableSample]] = defaultdict(list)
    for table in tables:
        partitions_by_key[_get_partition_key(table)].append(table)
    merged_tables = []
    for partitions in partitions_by_key.values():
        pattern = _find_glob_pattern([os.path.normpath(partition.file_settings["path"]) for partition in partitions])
        if pattern:
            file_settings = {key: value for key, value in partitions[0].file_settings.items() if key != "header"}
            merged_tables.append(read_table_sample(file_settings | {"path": pattern}, temporary_directory))
        else:
            merged_tables += partitions
    return merged_tables


def _get_partition_key(table: TableSample) -> Hashable:
    """Return a key that is equal for files that may be partitions of one table."""
    if "table" in table.file_settings:
        return table
    path = Path(table.file_settings["path"])
    # Without a user column, the filenames may be user ids, so only the suffix must be equal.
    filename_key = re.sub(r"\d+", "", path.name) if find_user_column_by_name(table, []) else path.suffix
    return path.parent, tuple(column.name for column in table.columns), filename_key


def _find_glob_pattern(paths: list[str]) -> str | None:
    """Return a glob that matches exactly `paths`, which are two or more files of one directory, or None."""
    if len(paths) < 2:
        return None
    filenames = [os.path.basename(path) for path in paths]
    for prefix in (find_delimited_prefix(filenames), find_common_prefix(filenames)):
        pattern = os.path.join(os.path.dirname(paths[0]), f"{prefix}*{Path(filenames[0]).suffix}")
        if set(glob.glob(pattern)) == set(paths):
            return pattern
    return None
