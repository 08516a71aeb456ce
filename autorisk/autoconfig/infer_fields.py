"""Heuristics for the columns of a source that should not be fields: labels, leaks, row ids and protected attributes."""

import numpy as np

from autorisk.autoconfig import name_patterns
from autorisk.autoconfig.column_sample import ColumnSample, ColumnType
from autorisk.autoconfig.table_sample import TableSample
from autorisk.utils.personal_data import is_person_column

_MAX_CLASSES = 12
_MIN_USERS_FOR_CONSTANCY = 5  # Fewer users may each have a constant value by chance.
_MIN_ROWS_FOR_ROW_ID = 20


def find_exclusion_reason(
    column: ColumnSample,
    source: TableSample,
    user_column: ColumnSample | None,
    samples: TableSample | None,
    has_event_time: bool,
) -> str | None:
    """Return why `column`, of `source` or of its lookup, should not be a field, or None if it should be one."""
    if column.column_type is ColumnType.UNUSABLE:
        return f"it {column.warning}"
    if column.matches_name(name_patterns.PROTECTED, name_patterns.BIRTH_DATE):
        return "it may be protected"
    if column.matches_name(name_patterns.TARGET) or (samples and _is_possible_target(column.name, samples)):
        return "it may be a label"
    if column.column_type is ColumnType.TIME_OF_DAY:
        return "it is a time of day, and belongs to no date that is used"
    if column.column_type is ColumnType.TIME:
        return "it may have been filled in later"

    has_outcome_name = column.matches_name(name_patterns.OUTCOME)
    if column not in source.columns:
        return "the lookup has today's value, which may follow the outcome" if has_outcome_name else None
    if _is_row_id(column, source):
        return "a row id. Its values are nearly unique, so they carry no signal"
    if not has_event_time:
        return "it may have been written after the outcome" if samples and has_outcome_name else None
    if user_column and _is_constant_per_user(column, user_column):
        if is_person_column(column.name):
            return "it is the user's own name or number, which a model does not store"
        if samples or has_outcome_name:
            return "all of a user's rows have one value, so it may be today's, written after the outcome"
    return None


def is_possible_class_label(column: ColumnSample) -> bool:
    """Return whether a column of the samples has the type and cardinality of a class label."""
    has_label_type = column.column_type in (ColumnType.CATEGORY, ColumnType.AMOUNT)
    return has_label_type and 2 <= column.cardinality <= _MAX_CLASSES and not column.is_id


def find_deduplication_key(source: TableSample) -> ColumnSample | None:
    """Return a row id that has duplicates, all of which are in rows that are equal in every column."""
    if any(column.is_list for column in source.columns):
        return None
    all_value_indices = [column.value_indices for column in source.columns if len(column.value_indices)]
    for column in source.columns:
        if not column.is_id or is_person_column(column.name) or not _has_high_cardinality(column, min_ratio=0.5):
            continue
        rows = np.flatnonzero(column.value_indices >= 0)
        if len(rows) <= column.cardinality:
            continue
        key_indices = column.value_indices[rows]
        _, first_occurrences = np.unique(key_indices, return_index=True)
        first_rows = rows[first_occurrences][key_indices]
        if all((indices[rows] == indices[first_rows]).all() for indices in all_value_indices):
            return column
    return None


def _is_possible_target(name: str, samples: TableSample) -> bool:
    """Return whether the samples have a possible label `name`, and no possible label with a typical target name."""
    labels = [column for column in samples.columns if is_possible_class_label(column)]
    return samples.find_column(name) in labels and not any(label.matches_name(name_patterns.TARGET) for label in labels)


def _is_row_id(column: ColumnSample, source: TableSample) -> bool:
    if column.column_type is not ColumnType.CATEGORY or column.is_list:
        return False
    if column.is_id and not is_person_column(column.name):
        return _has_high_cardinality(column, min_ratio=0.9)
    return column.is_unique and source.row_count >= _MIN_ROWS_FOR_ROW_ID


def _has_high_cardinality(column: ColumnSample, min_ratio: float) -> bool:
    """Return whether the ratio of distinct values to non-null rows exceeds `min_ratio`."""
    return column.cardinality > max(1, min_ratio * np.count_nonzero(column.value_indices >= 0))


def _is_constant_per_user(column: ColumnSample, user_column: ColumnSample) -> bool:
    """Return whether users with a value other than the mode have only that value.

    That happens when an export joins a user's current status to all of their past rows.
    """
    if column.is_list:
        return False
    has_user = user_column.value_indices >= 0
    user_indices = user_column.value_indices[has_user]
    value_indices = column.value_indices[has_user] + 1  # Null counts as the value 0.
    row_counts = np.bincount(user_indices)
    representative_values = np.zeros(len(row_counts), value_indices.dtype)
    representative_values[user_indices] = value_indices
    is_varying = np.bincount(user_indices, value_indices != representative_values[user_indices]) > 0
    mode = np.bincount(value_indices).argmax()
    has_non_modal_value = (np.bincount(user_indices, value_indices != mode) > 0) & (row_counts > 1)
    if column.matches_name(name_patterns.OUTCOME):  # A status per loan varies for a user with several loans.
        return bool(has_non_modal_value.any() and is_varying[has_non_modal_value].mean() < 0.5)
    return bool(has_non_modal_value.sum() >= _MIN_USERS_FOR_CONSTANCY and is_varying[has_non_modal_value].mean() < 0.05)
