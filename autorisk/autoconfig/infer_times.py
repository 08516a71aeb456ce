"""Heuristic selection of the columns for the event time, the ingestion time and the cutoff."""

from dataclasses import dataclass

from autorisk.autoconfig import name_patterns
from autorisk.autoconfig.column_sample import ColumnSample, ColumnType
from autorisk.autoconfig.infer_columns import has_time_of_day, is_time_of_day_column
from autorisk.autoconfig.prefixes import find_common_prefix
from autorisk.autoconfig.table_sample import TableSample
from autorisk.io.parsing.timestamps import TimestampKind


@dataclass
class TimeColumns:
    """The columns that together give one time per row.

    Attributes:
        columns: One time column, or a date, a time of day and optionally a time zone.
        combined: The column that the reader makes of them.
    """

    columns: list[ColumnSample]
    combined: ColumnSample


def list_time_columns(table: TableSample) -> list[ColumnSample]:
    """Return the time columns, except birth dates. Times of day are returned only if there are no others."""
    columns = [
        column
        for column in table.columns
        if column.column_type is ColumnType.TIME and not column.matches_name(name_patterns.BIRTH_DATE)
    ]
    return [column for column in columns if not is_time_of_day_column(column)] or columns


def infer_event_time(table: TableSample) -> TimeColumns | None:
    """Return the event time of a source. A lifecycle date is a last resort, even if the others have nulls."""
    time_columns = list_time_columns(table)
    if not time_columns:
        return None
    candidates = [column for column in time_columns if not column.matches_name(name_patterns.LIFECYCLE_TIME)]

    def compute_penalty(column: ColumnSample) -> tuple[bool, bool, bool, int]:
        is_mostly_null = 2 * column.null_count > table.row_count
        is_counter = column.timestamp_kind is TimestampKind.COUNTER
        is_after_event = column.matches_name(name_patterns.UPDATE_TIME, name_patterns.INGESTION_TIME)
        return is_mostly_null, is_counter, is_after_event, column.null_count

    return combine_time_columns(table, min(candidates or time_columns, key=compute_penalty))


def infer_ingestion_time(table: TableSample, event_time: TimeColumns) -> TimeColumns | None:
    """Return the time at which a source's rows became available (`known_at`), if a column's name denotes it."""
    for column in list_time_columns(table):
        if column.matches_name(name_patterns.INGESTION_TIME) and column not in event_time.columns:
            return combine_time_columns(table, column)
    return None


def find_cutoff_candidates(table: TableSample) -> tuple[list[ColumnSample], bool]:
    """Return the columns that may be the cutoff (`as_of`) of the samples, and whether there is one certain choice."""
    time_columns = list_time_columns(table)
    for pattern in name_patterns.CUTOFF_BY_PRIORITY:
        candidates = [
            column
            for column in time_columns
            if column.matches_name(pattern) and not column.matches_name(name_patterns.LIFECYCLE_TIME)
        ]
        if candidates:
            return candidates, len(candidates) == 1
    if len(time_columns) != 1:
        return time_columns, False
    return time_columns, not time_columns[0].matches_name(name_patterns.LIFECYCLE_TIME, name_patterns.UPDATE_TIME)


def combine_time_columns(table: TableSample, date_column: ColumnSample) -> TimeColumns:
    """Join `date_column` with the table's matching time-of-day and time zone columns, if it has any."""
    time_of_day_column = _find_time_of_day_column(table, date_column)
    if not time_of_day_column:
        return TimeColumns([date_column], date_column)
    zone_columns = [
        column for column in table.columns if column.matches_name(name_patterns.TIMEZONE) and column.cardinality
    ]
    columns = [date_column, time_of_day_column, *zone_columns[:1]]
    return TimeColumns(columns, table.read_derived_column(*(column.name for column in columns)))


def _find_time_of_day_column(table: TableSample, date_column: ColumnSample) -> ColumnSample | None:
    """Return the time-of-day column whose name is most similar, unless it is more similar to another date's name."""
    candidates = [column for column in table.columns if column is not date_column and is_time_of_day_column(column)]
    is_counter = date_column.timestamp_kind is TimestampKind.COUNTER
    if not candidates or date_column.is_list or is_counter or has_time_of_day(date_column):
        return None
    best_candidate = max(candidates, key=lambda column: _compute_name_similarity(date_column, column))
    similarity_threshold = max(2, _compute_name_similarity(date_column, best_candidate))
    for column in list_time_columns(table):
        if not has_time_of_day(column) and _compute_name_similarity(column, best_candidate) > similarity_threshold:
            return None
    return best_candidate


def _compute_name_similarity(first: ColumnSample, second: ColumnSample) -> int:
    return len(find_common_prefix([first.name.lower(), second.name.lower()]))
