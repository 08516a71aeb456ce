"""Heuristic detection of snapshot sources, in which each upload repeats a user's entire set, such as installed apps."""

import numpy as np

from autorisk.autoconfig import name_patterns
from autorisk.autoconfig.column_sample import ColumnSample, ColumnType
from autorisk.autoconfig.infer_times import list_time_columns
from autorisk.autoconfig.table_sample import TableSample
from autorisk.utils.personal_data import tokenize_column_name

_MIN_MEAN_ITEM_COUNT = 3
_MIN_UNIQUE_RATE = 0.95  # Of the items within one snapshot.
_MIN_REPEAT_RATE = 0.6  # Of the items of a snapshot that the user's previous snapshot has too.
_MIN_LATER_ROW_COUNT = 10


def infer_snapshot_time(table: TableSample, user_column: ColumnSample | None) -> ColumnSample | None:
    """Return the column with the time of each snapshot, or None if the table does not look like snapshots."""
    time_columns = [column for column in list_time_columns(table) if not column.is_list and not is_install_time(column)]
    has_install_time = any(map(is_install_time, table.columns))
    list_columns = [column for column in table.columns if column.is_list]
    if list_columns:
        has_snapshot_name = name_patterns.SNAPSHOT.search(tokenize_column_name(table.name)) or any(
            column.matches_name(name_patterns.SNAPSHOT) for column in list_columns + time_columns
        )
        has_event_times = any(column.column_type is ColumnType.TIME for column in list_columns) and not has_install_time
        return time_columns[0] if time_columns and has_snapshot_name and not has_event_times else None
    if not user_column or len(user_column.value_indices) != table.row_count:
        return None
    for time_column in sorted(time_columns, key=lambda column: column.cardinality):
        group_indices = _combine_indices(user_column.value_indices, time_column.value_indices)
        if table.row_count < _MIN_MEAN_ITEM_COUNT * (group_indices.max() + 1):
            continue
        # The update times of apps may also be equal for many rows, but differ between a user's apps.
        is_upload_time = has_install_time and not time_column.matches_name(name_patterns.APP_UPDATE_TIME)
        if is_upload_time or _has_repeated_items(table, user_column, time_column, group_indices):
            return time_column
    return None


def is_install_time(column: ColumnSample) -> bool:
    """Return whether `column` has the time at which an app was installed."""
    tokens = tokenize_column_name(column.name.rpartition(".")[2])
    return column.column_type is ColumnType.TIME and bool(name_patterns.INSTALL_TIME.search(tokens))


def _has_repeated_items(
    table: TableSample, user_column: ColumnSample, time_column: ColumnSample, group_indices: np.ndarray
) -> bool:
    """Return whether most rows of a user's later times repeat a row of an earlier one, apart from times and row ids.

    Repeated measurements and purchases differ in their amounts, or repeat only a minority of the rows.
    """
    item_columns = [
        column
        for column in table.columns
        if column not in (user_column, time_column)
        and column.column_type in (ColumnType.CATEGORY, ColumnType.TEXT, ColumnType.AMOUNT)
        and not column.is_unique
        and not column.matches_name(name_patterns.SNAPSHOT_ATTRIBUTE)
    ]
    if not item_columns:
        return False
    item_indices = _combine_indices(user_column.value_indices, *(column.value_indices for column in item_columns))
    if _combine_indices(group_indices, item_indices).max() + 1 < _MIN_UNIQUE_RATE * table.row_count:
        return False
    # The groups are numbered by user, so each user's first group has the lowest index.
    user_indices = _combine_indices(user_column.value_indices)
    group_users = np.zeros(group_indices.max() + 1, np.int64)
    group_users[group_indices] = user_indices
    has_previous_group = np.diff(group_users, prepend=-1) == 0
    is_later_row = has_previous_group[group_indices]
    pair_keys = item_indices * len(group_users) + group_indices
    is_repeated = np.isin(pair_keys[is_later_row] - 1, pair_keys)
    return len(is_repeated) >= _MIN_LATER_ROW_COUNT and bool(is_repeated.mean() > _MIN_REPEAT_RATE)


def _combine_indices(*index_arrays: np.ndarray) -> np.ndarray:
    """Number the distinct combinations of `value_indices` from 0, in lexicographic order."""
    combined = np.zeros(len(index_arrays[0]), np.int64)
    for indices in index_arrays:
        _, combined = np.unique(combined * (int(indices.max()) + 2) + indices + 1, return_inverse=True)
    return combined
