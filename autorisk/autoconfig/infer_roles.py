"""Heuristic inference of each table's user column and role: source, lookup or samples."""

import re
from dataclasses import dataclass, replace
from typing import NamedTuple

import pyarrow.compute as pc

from autorisk.autoconfig import name_patterns
from autorisk.autoconfig.column_sample import ColumnSample, ColumnType
from autorisk.autoconfig.infer_times import infer_event_time, list_time_columns
from autorisk.autoconfig.prefixes import find_delimited_prefix, find_delimited_suffix
from autorisk.autoconfig.table_sample import TableSample
from autorisk.utils.personal_data import tokenize_column_name

_SAMPLES_TABLE_PATTERN = re.compile("loan|sample|label|application|target|outcome", re.IGNORECASE)
_PARTITION_FILENAME_PATTERN = re.compile(r"^(part|chunk|data|export)|(?<!\d)(19|20)\d\d[-_]?[01q]")
_MIN_KEY_OVERLAP = 0.5
_MIN_USER_CARDINALITY = 21  # For a column that is not recognised as an id.
_MIN_EVENTS_PER_USER = 3


class InferredJoin(NamedTuple):
    """A lookup table, and its key column."""

    table: TableSample
    key_column: ColumnSample


@dataclass
class TableRoles:
    """The role of each table.

    Attributes:
        sources: The tables of events.
        samples: The table of samples and labels, if any.
        user_columns: Each table's user column, or None if it was not found.
        joins: The lookup of each source that has one.
        unused: The tables without a role.
    """

    sources: list[TableSample]
    samples: TableSample | None
    user_columns: dict[TableSample, ColumnSample | None]
    joins: dict[TableSample, InferredJoin]
    unused: list[TableSample]


def assign_roles(tables: list[TableSample]) -> TableRoles:
    """Find each table's user column, and from those the lookups and the samples. The other tables are sources."""
    user_columns = {table: find_user_column_by_name(table, tables) for table in tables}
    named_user_columns = [column for column in user_columns.values() if column]
    tables_with_named_user = [table for table in tables if user_columns[table]]
    lookup_keys: dict[TableSample, ColumnSample] = {}
    for table in tables:
        if table in tables_with_named_user:
            continue
        key_column = _find_lookup_key(table, tables_with_named_user)
        if key_column:
            lookup_keys[table] = key_column
        else:
            user_column = _find_user_column_by_values(table, tables, named_user_columns)
            user_columns[table] = user_column or _find_user_in_filenames(table, named_user_columns)

    # A table of events remains a source even without a user column, so that the config asks for one.
    main_tables = [
        table
        for table in tables
        if user_columns[table] or not named_user_columns or (table not in lookup_keys and infer_event_time(table))
    ]
    samples_scores = {table: _score_as_samples(table, user_columns[table]) for table in main_tables}
    samples = None
    if len(main_tables) > 1 and any(samples_scores.values()):
        samples = max(main_tables, key=samples_scores.__getitem__)
    sources = [table for table in main_tables if table is not samples]

    joins: dict[TableSample, InferredJoin] = {}
    for lookup, key_column in lookup_keys.items():
        for source in sources:
            if source.find_column(key_column.name):
                joins.setdefault(source, InferredJoin(lookup, key_column))
    used_tables = [*main_tables, *(join.table for join in joins.values())]
    return TableRoles(sources, samples, user_columns, joins, [table for table in tables if table not in used_tables])


def find_user_column_by_name(table: TableSample, all_tables: list[TableSample]) -> ColumnSample | None:
    """Return the column whose name denotes the user. Of several, prefer the one that most of `all_tables` have."""

    def compute_priority(column: ColumnSample) -> tuple[int, bool, bool, int]:
        table_count = sum(bool(other_table.find_column(column.name)) for other_table in all_tables)
        is_contact_detail = re.search(r"name|mail|phone|address", column.name.lower())
        return table_count, not is_contact_detail, not column.null_count, column.cardinality

    for pattern in name_patterns.USER_BY_PRIORITY:
        candidates = [
            column
            for column in _list_user_candidates(table)
            if column.matches_name(pattern)
            and not column.matches_name(name_patterns.COUNTERPARTY)
            and (column.is_id or pattern.fullmatch(tokenize_column_name(column.name)))
        ]
        if candidates:
            return max(candidates, key=compute_priority)
    return None


def _list_user_candidates(table: TableSample) -> list[ColumnSample]:
    key_types = (ColumnType.CATEGORY, ColumnType.AMOUNT)
    return [column for column in table.columns if column.column_type in key_types and not column.is_list]


def _find_user_column_by_values(
    table: TableSample, all_tables: list[TableSample], named_user_columns: list[ColumnSample]
) -> ColumnSample | None:
    """Return a column that overlaps `named_user_columns` or, without those, an equally named column elsewhere."""
    other_tables = [other_table for other_table in all_tables if other_table is not table]
    candidates = sorted(
        _list_user_candidates(table),
        key=lambda column: (column.matches_name(name_patterns.COUNTERPARTY), -column.cardinality),
    )
    for column in candidates:
        is_high_cardinality = column.column_type is ColumnType.CATEGORY and column.cardinality >= _MIN_USER_CARDINALITY
        if not (column.is_id or is_high_cardinality):
            continue
        for reference in named_user_columns or _find_columns(other_tables, column.name):
            # The size condition excludes columns of a few small integers, which overlap any numeric user ids.
            if _have_overlapping_values(column, reference) and 10 * column.cardinality > reference.cardinality:
                return column
    return None


def _find_user_in_filenames(table: TableSample, named_user_columns: list[ColumnSample]) -> ColumnSample | None:
    """Return the filename as the user column, or its varying substring if that matches `named_user_columns`.

    In the second case, this adds `file_pattern` to the table's `file_settings`.
    """
    if table.reader.file_count < 2:
        return None
    filename_column = replace(table.read_derived_column("filename"), warning="")
    if any(_have_overlapping_values(filename_column, column) for column in named_user_columns):
        return filename_column

    filenames = filename_column.distinct_values.to_pylist()
    prefix = find_delimited_prefix(filenames)
    suffix = find_delimited_suffix(filenames)
    substrings = pc.utf8_slice_codeunits(filename_column.distinct_values, len(prefix), -len(suffix) or None)
    substring_column = replace(filename_column, name="user_in_file_name", distinct_values=substrings)
    if any(_have_overlapping_values(substring_column, column) for column in named_user_columns):
        table.file_settings["file_pattern"] = f"{prefix}{{{substring_column.name}}}{suffix}.*"
        return substring_column
    if any(_PARTITION_FILENAME_PATTERN.search(filename.lower()) for filename in filenames):
        return None
    return replace(filename_column, warning="no column looks like the user; is each file one user's?")


def _find_lookup_key(table: TableSample, event_tables: list[TableSample]) -> ColumnSample | None:
    """Return a unique column of `table` that one of `event_tables` refers to as a foreign key."""
    for column in table.columns:
        if not column.is_unique or column.column_type is ColumnType.TIME:
            continue
        for foreign_key in _find_columns(event_tables, column.name):
            if not foreign_key.is_unique and _have_overlapping_values(column, foreign_key):
                return column
    return None


def _find_columns(tables: list[TableSample], name: str) -> list[ColumnSample]:
    columns = (table.find_column(name) for table in tables)
    return [column for column in columns if column]


def _have_overlapping_values(first: ColumnSample, second: ColumnSample) -> bool:
    """Return whether the overlap coefficient of the columns' distinct values exceeds `_MIN_KEY_OVERLAP`."""
    shared_count = pc.is_in(first.distinct_values, second.distinct_values).true_count
    return shared_count / max(1, min(first.cardinality, second.cardinality)) > _MIN_KEY_OVERLAP


def _score_as_samples(table: TableSample, user_column: ColumnSample | None) -> int:
    """Return a score of the evidence that `table` holds the samples. 0 means none."""
    if any(column.is_list for column in table.columns):
        return 0
    has_target = any(
        column.matches_name(name_patterns.TARGET) and 2 <= column.cardinality <= 4 for column in table.columns
    )
    has_cutoff = any(column.matches_name(*name_patterns.CUTOFF_BY_PRIORITY) for column in list_time_columns(table))
    has_samples_name = bool(_SAMPLES_TABLE_PATTERN.search(table.name))
    if user_column and table.row_count >= _MIN_EVENTS_PER_USER * user_column.cardinality:
        # It has as many rows per user as a source, so one indication is not enough.
        return 4 * (has_target and (has_samples_name or has_cutoff)) + (has_samples_name and has_cutoff)
    return 4 * has_target + 2 * has_samples_name + 2 * has_cutoff + bool(user_column and user_column.is_unique)
