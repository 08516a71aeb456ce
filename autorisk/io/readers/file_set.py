"""Reading of all files of one `path` as a single table, with columns selected by name."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
lazy from pandas.util import hash_pandas_object

from autorisk.config import FileConfig, SourceConfig, TableConfig
from autorisk.config.columns import (
    DATETIME_COLUMN_SEPARATOR,
    MAX_DATETIME_COLUMNS,
    expand_column_names,
    normalize_column_name,
    normalize_column_names,
)
from autorisk.errors import InputError, suggest_name
from autorisk.io.parsing.arrays import has_match, is_string_array, to_numpy_mask
from autorisk.io.parsing.casting import normalize_array, to_category
from autorisk.io.parsing.dates import combine_datetime_columns
from autorisk.io.parsing.errors import ParseError
from autorisk.io.parsing.nested import extract_record_values, flatten_lists, is_list_array, list_record_keys
from autorisk.io.readers.csv import CsvReader
from autorisk.io.readers.discovery import (
    FILENAME_COLUMN,
    FilePartition,
    extract_path_columns,
    list_partitions,
    strip_copy_suffix,
)
from autorisk.io.readers.excel import WorkbookReader
from autorisk.io.readers.memory import MemoryReader
from autorisk.io.readers.opening import OpenedFile, open_partition
from autorisk.io.readers.row_batch import RowBatch
from autorisk.utils.concurrency import thread_map
from autorisk.utils.hashing import hash_file

_MAX_NESTED_KEY_DEPTH = 6
_NON_RECORD_PATTERN = r"^(?:[^\[{]|\[[^\]{])"  # Neither a JSON object, nor a list that is empty or starts with one.


class _ColumnReference(NamedTuple):
    """A stored column, or a nested key in it."""

    column: str  # In the file's spelling.
    nested_keys: list[str]


class _RawBatch(NamedTuple):
    """Rows under the file's own column names, and the mapping from requested names to those."""

    rows: RowBatch
    stored_columns: list[str]  # The columns of `rows` that are not virtual.
    references_by_name: dict[str, list[_ColumnReference]]  # A composite datetime has several references.


@dataclass
class _NestedKeyTracker:
    """Tracks nested names such as `a.b` across batches. A name is an error only if no batch has it."""

    present_names: set[str] = field(default_factory=set)
    alternatives_by_missing_name: dict[str, list[str]] = field(default_factory=dict)


class FileSetReader:
    """Reads the files of one `path`. Their formats, column orders and column types may differ.

    Attributes:
        name: The table's name in error messages.
        columns: The union of the stored and virtual columns of all files, except `filename`.
        file_count: The number of files, where each selected entry of a zip archive counts as one.
        is_headerless: Whether any file has generated column names.
        footer_line_count: The number of lines with totals or notes that are excluded from the rows.
    """

    def __init__(
        self,
        file_config: FileConfig,
        config_key: str,
        expected_columns: list[str],
        temporary_directory: Path | None,
        max_rows: int | None = None,
    ) -> None:
        """Open all files.

        Args:
            file_config: The table's config. Its `path` may also be a single `FilePartition`.
            config_key: The table's dotted key in the config, for error messages.
            expected_columns: The columns that identify the header, starting with the user or key column.
            temporary_directory: The directory for decoded copies. Required for CSV, JSON and zip files.
            max_rows: The row count at which a database fetch may stop. None fetches all rows.
        """
        path = file_config.path
        self._config_key = config_key
        self._user_column = file_config.user if isinstance(file_config, TableConfig) else None
        self.name = path if isinstance(path, str) else config_key
        if isinstance(path, str | FilePartition):
            partitions = list_partitions(path) if isinstance(path, str) else [path]
            validate_no_duplicate_files(file_config, config_key, partitions, expected_columns, temporary_directory)
            self._files = [
                file
                for partition in partitions
                for file in open_partition(partition, file_config, expected_columns, temporary_directory, max_rows)
            ]
        else:
            self._files = [OpenedFile(MemoryReader(config_key, path), virtual_columns={})]
        stored_columns = [name for file in self._files for name in file.reader.columns]
        virtual_columns = [name for file in self._files for name in file.virtual_columns if name != FILENAME_COLUMN]
        self.columns = list(dict.fromkeys([*stored_columns, *virtual_columns]))
        self.file_count = len(self._files)
        self.is_headerless = any(file.reader.is_headerless for file in self._files)
        self.footer_line_count = sum(file.reader.footer_line_count for file in self._files)

    def has_column(self, name: str) -> bool:
        """Return whether any file has the column `name`, or one that it may be derived from."""
        return not normalize_column_names(expand_column_names([name])).isdisjoint(normalize_column_names(self.columns))

    def list_leaf_columns(self, names: list[str]) -> list[str]:
        """Return `names`, with each column of records expanded to names such as `a.b`, based on the first batch."""
        first_batch = next(self.read(names), None) if names else None
        if first_batch is None:
            return names
        return [leaf for name in names for leaf in _list_leaf_names(name, first_batch.columns[name])]

    def read(self, names: list[str]) -> Iterator[RowBatch]:
        """Yield the non-blank rows, in file order, with `normalize_array` applied to each column.

        Args:
            names: The columns to read, starting with the user or key column. They may be nested (`a.b`) or composite
                (`Date + Time`).

        Raises:
            InputError: If a column is missing. For a nested key, this is only known after the last batch.
        """
        tracker = _NestedKeyTracker()
        raw_batches = (raw_batch for file in self._files for raw_batch in self._iter_raw_batches(file, names))
        yield from thread_map(lambda raw_batch: _build_requested_columns(raw_batch, tracker), raw_batches)
        for name, alternatives in tracker.alternatives_by_missing_name.items():
            if name not in tracker.present_names:
                hint = suggest_name(name, alternatives or self.columns)
                raise InputError(f"{self.name}: has no column {name!r}, which {self._config_key} names; {hint}")

    def _iter_raw_batches(self, file: OpenedFile, names: list[str]) -> Iterator[_RawBatch]:
        reader, virtual_columns = file
        spellings_by_name: dict[str, list[str]] = {}
        for column in [*reader.columns, *virtual_columns]:
            spellings_by_name.setdefault(normalize_column_name(column), []).append(column)
        references_by_name = {name: self._resolve_name(name, spellings_by_name, reader.name) for name in names}
        required_columns = {reference.column for references in references_by_name.values() for reference in references}
        # If the user column is virtual, all columns are needed to distinguish a blank row from one with null values.
        reads_all_columns = references_by_name[names[0]][0].column in virtual_columns
        column_indices = [
            index for index, column in enumerate(reader.columns) if reads_all_columns or column in required_columns
        ]
        stored_columns = [reader.columns[index] for index in column_indices]
        row_offset = 0
        for arrays in reader.iter_batches(column_indices):
            row_count = len(arrays[0])
            columns = dict(zip(stored_columns, arrays, strict=True))
            for column in required_columns.intersection(virtual_columns):
                columns[column] = pa.repeat(pa.scalar(virtual_columns[column], "string"), row_count)
            rows = RowBatch(columns, reader, np.arange(row_offset, row_offset + row_count))
            yield _RawBatch(rows, stored_columns, references_by_name)
            row_offset += row_count

    def _resolve_name(
        self, name: str, spellings_by_name: dict[str, list[str]], filename: str
    ) -> list[_ColumnReference]:
        """Resolve a requested name: as a stored column, else as a composite datetime, else as a nested key."""
        if not spellings_by_name:
            raise InputError(f"{filename}: has no columns; give a table with the columns that the config names")
        if column := _find_column(name, spellings_by_name, filename):
            return [_ColumnReference(column, [])]
        components = name.split(DATETIME_COLUMN_SEPARATOR)
        if 1 < len(components) <= MAX_DATETIME_COLUMNS:
            return [self._resolve_name(component, spellings_by_name, filename)[0] for component in components]
        segments = name.split(".")
        for prefix_length in range(len(segments) - 1, 0, -1):
            if column := _find_column(".".join(segments[:prefix_length]), spellings_by_name, filename):
                return [_ColumnReference(column, segments[prefix_length:])]
        columns = [column for spellings in spellings_by_name.values() for column in spellings]
        hint = suggest_name(name, [column for column in columns if column != FILENAME_COLUMN])
        if self.file_count > 1 and name == self._user_column:
            hint += " (if each file is one user's, write `user: filename`)"
        raise InputError(f"{filename}: has no column {name!r}, which {self._config_key} names; {hint}")


def _find_column(name: str, spellings_by_name: dict[str, list[str]], filename: str) -> str | None:
    """Return the file's spelling of `name`, or None. An exact match takes precedence over a normalized one."""
    spellings = spellings_by_name.get(normalize_column_name(name), [])
    matches = [column for column in spellings if column.strip() == name.strip()] or spellings
    if len(matches) > 1:
        listing = " and ".join(map(repr, spellings))
        raise InputError(f"{filename}: columns {listing} both match {name!r}; rename one of them")
    return matches[0] if matches else None


def _build_requested_columns(raw_batch: _RawBatch, tracker: _NestedKeyTracker) -> RowBatch:
    """Normalize a raw batch, drop its blank rows, and compute the requested columns."""
    rows, stored_columns, references_by_name = raw_batch
    for name in rows.columns:
        with rows.open_column(name) as values:
            rows.columns[name] = normalize_array(values)
    _validate_no_repeated_header(rows, stored_columns)
    if all(rows.columns[name].null_count for name in stored_columns):  # Otherwise no row can be blank.
        has_value = np.any([to_numpy_mask(rows.columns[name].is_valid()) for name in stored_columns], axis=0)
        rows = rows.take(np.flatnonzero(has_value))
    columns = {}
    for name, references in references_by_name.items():
        components = [_extract_reference(rows, reference, tracker) for reference in references]
        if len(components) == 1:
            columns[name] = components[0]
        else:
            with rows.open_column(references[0].column):
                columns[name] = combine_datetime_columns(*components)
    return RowBatch(columns, rows.reader, rows.row_indices)


def _extract_reference(rows: RowBatch, reference: _ColumnReference, tracker: _NestedKeyTracker) -> pa.Array:
    """Return the referenced values, or nulls if no record in this batch has the nested key."""
    column, nested_keys = reference
    dotted_name = ".".join([column, *nested_keys])
    with rows.open_column(column) as values:
        for depth, key in enumerate(nested_keys):
            nested_values = extract_record_values(values, key)
            if nested_values is None:
                alternatives = [".".join([column, *nested_keys[:depth], other]) for other in list_record_keys(values)]
                strings = _convert_scalars_to_category(flatten_lists(values) if is_list_array(values) else values)
                # A batch of only nulls, empty lists and empty records is no evidence that the key is wrong.
                if alternatives or has_match(strings, _NON_RECORD_PATTERN):
                    tracker.alternatives_by_missing_name[dotted_name] = alternatives
                return pa.nulls(len(values), pa.string())
            values = nested_values
    tracker.present_names.add(dotted_name)
    return values


def _list_leaf_names(name: str, values: pa.Array, depth: int = 0) -> list[str]:
    keys = list_record_keys(values) if depth < _MAX_NESTED_KEY_DEPTH else []
    try:
        children = {f"{name}.{key}": extract_record_values(values, key) for key in keys if "." not in key}
    except ParseError:  # Only some of the strings are JSON.
        return [name]
    leaves = [leaf for child_name, child in children.items() for leaf in _list_leaf_names(child_name, child, depth + 1)]
    return leaves or [name]


def _validate_no_repeated_header(rows: RowBatch, stored_columns: list[str]) -> None:
    """Reject concatenated files. If all fields are text, a repeated header would otherwise be read as an event."""
    if len(stored_columns) < 2 or not isinstance(rows.reader, CsvReader | WorkbookReader):
        return
    is_header = np.ones(rows.row_count, bool)
    for name in stored_columns:
        if not is_string_array(rows.columns[name]) or not is_header.any():
            return
        is_header &= to_numpy_mask(pc.equal(rows.columns[name], name.strip()))
    if is_header.any():
        location = rows.describe_row(int(is_header.argmax()))
        raise InputError(f"{location} repeats the header; remove it, or give the separate files as a glob")


def _convert_scalars_to_category(values: pa.Array) -> pa.Array:
    """Apply `to_category`, or return null strings if `values` has a nested type."""
    return pa.nulls(len(values), pa.string()) if pa.types.is_nested(values.type) else to_category(values)


def validate_no_duplicate_files(
    file_config: FileConfig,
    config_key: str,
    partitions: list[FilePartition],
    expected_columns: list[str],
    temporary_directory: Path | None,
) -> None:
    """Raise `InputError` if two `partitions` share a row, and are identical or named like copies of each other.

    A source with `unique` is exempt, since it drops duplicate rows. The other arguments are those of `FileSetReader`.
    """
    if len(partitions) < 2 or (isinstance(file_config, SourceConfig) and file_config.unique):
        return
    for group in _group_possible_duplicates(partitions, file_config.file_pattern, expected_columns):
        hashes_by_location: dict[str, np.ndarray] = {}
        for partition in group:
            partition_config = file_config.model_copy(update={"path": partition})
            hashes = _hash_rows(FileSetReader(partition_config, config_key, expected_columns, temporary_directory))
            for previous_location, previous_hashes in hashes_by_location.items():
                if shared_count := int(np.isin(hashes, previous_hashes).sum()):
                    raise InputError(
                        f"{partition.location}: repeats {shared_count:,} of the rows of {previous_location}, which "
                        "would count twice; remove one of the files, or give a source `unique`"
                    )
            if len(hashes):
                hashes_by_location[partition.location] = hashes


def _group_possible_duplicates(
    partitions: list[FilePartition], file_pattern: str | None, expected_columns: list[str]
) -> list[list[FilePartition]]:
    """Return the groups of files that are named like copies, or have the same content and virtual column values."""
    uses_filename = FILENAME_COLUMN in normalize_column_names(expected_columns)
    groups_by_stem = defaultdict(list)
    groups_by_metadata = defaultdict(list)
    for partition in partitions:
        path_columns = extract_path_columns(partition.location, file_pattern)
        used_values = [value for name, value in path_columns.items() if name != FILENAME_COLUMN or uses_filename]
        groups_by_stem[strip_copy_suffix(partition.location)].append(partition)
        if size_bytes := partition.size_bytes:
            groups_by_metadata[size_bytes, *partition.partition_values.items(), *used_values].append(partition)
    groups_by_content = defaultdict(list)
    for metadata, group in groups_by_metadata.items():
        if len(group) > 1:  # Only files of equal size are hashed.
            for partition in group:
                groups_by_content[metadata, hash_file(partition.path)].append(partition)
    return [group for group in [*groups_by_stem.values(), *groups_by_content.values()] if len(group) > 1]


def _hash_rows(reader: FileSetReader) -> np.ndarray:
    """Return a uint64 hash of the scalar values of each row, independent of column order and storage types."""
    hashes = [np.zeros(0, np.uint64)]
    for batch in reader.read(sorted(name for name in reader.columns if name.strip())):
        table = pa.table({name: _convert_scalars_to_category(values) for name, values in batch.columns.items()})
        hashes.append(hash_pandas_object(table.to_pandas(), index=False).to_numpy())
    return np.concatenate(hashes)
