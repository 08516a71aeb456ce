"""The YAML lines of one source."""

import re
from collections.abc import Iterator

from autorisk.autoconfig import name_patterns
from autorisk.autoconfig.column_sample import ColumnSample, ColumnType
from autorisk.autoconfig.infer_fields import find_deduplication_key, find_exclusion_reason
from autorisk.autoconfig.infer_roles import InferredJoin, TableRoles
from autorisk.autoconfig.infer_snapshots import is_install_time
from autorisk.autoconfig.infer_times import TimeColumns, infer_ingestion_time
from autorisk.autoconfig.table_sample import TableSample
from autorisk.autoconfig.yaml_lines import (
    REVIEW_MARKER,
    format_list,
    format_scalar,
    indent_lines,
    render_table_keys,
    render_time_keys,
)
from autorisk.io.parsing.timestamps import TimestampKind

_MAX_MISSING_TIME_RATE = 0.1  # Above this, an event time that no cutoff needs is not used.
_MAX_VALUES_FOR_SIGN_CHECK = 1000
_MAX_DEBIT_INDICATOR_CARDINALITY = 4
_DEBIT_INDICATORS = {"d", "dr", "dbit", "debit", "withdrawal", "out", "soll", "af", "支出", "借"}


def render_source(
    table: TableSample,
    roles: TableRoles,
    event_time: TimeColumns | None,
    is_snapshot: bool,
    has_cutoffs: bool,
    needs_timezone: bool,
) -> Iterator[str]:
    """Yield the unindented lines under a source's name.

    Args:
        table: The source's table.
        roles: The roles of all tables.
        event_time: The source's inferred event time.
        is_snapshot: Whether `event_time` is the time of a snapshot.
        has_cutoffs: Whether the samples have a possible cutoff column.
        needs_timezone: Whether any table has times with a zone.
    """
    user_column = roles.user_columns[table]
    key_columns = [user_column, *(event_time.columns if event_time else [])]
    yield from render_table_keys(table, user_column)

    if not event_time:
        if has_cutoffs:
            comment = "without a time these rows cannot be cut; say this if known all along"
            yield f"# static: true    # {REVIEW_MARKER}: {comment}"
    elif not has_cutoffs and _compute_missing_time_rate(table, event_time) > _MAX_MISSING_TIME_RATE:
        name = format_scalar(event_time.columns[0].name)
        yield f"# time: {name}    # {REVIEW_MARKER}: many rows have no time, so row order is used"
    else:
        yield from render_time_keys("time", event_time, needs_timezone)
        ingestion_time = infer_ingestion_time(table, event_time)
        if ingestion_time:
            # For a naive event time, the lines above have already asked for the zone.
            is_naive = event_time.combined.timestamp_kind is TimestampKind.NAIVE
            key_line, *comment_lines = render_time_keys("known_at", ingestion_time, needs_timezone and not is_naive)
            yield f"{key_line}    # when the row reached you"
            yield from comment_lines
            key_columns += ingestion_time.columns

    deduplication_key = find_deduplication_key(table)
    if deduplication_key:
        yield f"unique: {format_list([deduplication_key])}    # drops the rows that repeat another in every column"
        key_columns.append(deduplication_key)
    if is_snapshot:
        yield "snapshot: true    # the rows of one time replace the earlier ones, as an app list does"
        yield "ordered: false"
    else:
        yield from _render_list_keys(table, event_time)

    columns = [column for column in table.columns if column not in key_columns]
    join = roles.joins.get(table)
    if join:
        yield _render_join(join)
        columns += [column for column in join.table.columns if not table.find_column(column.name)]
    exclusion_reasons = {
        column: find_exclusion_reason(column, table, user_column, roles.samples, event_time is not None)
        for column in columns
    }
    if is_snapshot:  # An install time was known when its snapshot was taken.
        exclusion_reasons |= {column: None for column in columns if column in table.columns and is_install_time(column)}
    yield from _render_fields(exclusion_reasons)


def _compute_missing_time_rate(table: TableSample, time: TimeColumns) -> float:
    return time.combined.unparsable_rate + time.combined.null_count / table.row_count


def _render_list_keys(table: TableSample, event_time: TimeColumns | None) -> Iterator[str]:
    list_columns = [column for column in table.columns if column.is_list]
    if not list_columns:
        return
    if event_time and not event_time.combined.is_list:
        yield "# snapshot: true    # if a row replaces earlier ones, as an app list does"
    yield "# ordered: false    # if the lists are sets, such as installed apps"


def _render_join(join: InferredJoin) -> str:
    settings = {key: value for key, value in join.table.file_settings.items() if key != "header"}
    settings["key"] = join.key_column.name
    entries = ", ".join(f"{key}: {format_scalar(value)}" for key, value in settings.items())
    return f"join: {{{entries}}}    # it is not cut at `as_of`"


def _render_fields(exclusion_reasons: dict[ColumnSample, str | None]) -> Iterator[str]:
    field_columns = [column for column, reason in exclusion_reasons.items() if not reason]
    if any(column.has_ambiguous_decimal for column in field_columns):
        yield f'# decimal: ","    # {REVIEW_MARKER}: "," if 2.000 is two thousand, and "." if it is two'
    yield "fields:" if field_columns else f"fields:    # {REVIEW_MARKER}: no column is usable"
    yield from indent_lines(_render_field(column, reason) for column, reason in exclusion_reasons.items())
    yield from indent_lines(_render_signed_amount(field_columns))


def _render_field(column: ColumnSample, exclusion_reason: str | None) -> str:
    name = format_scalar(column.name)
    if column.column_type in (ColumnType.UNUSABLE, ColumnType.TIME_OF_DAY):
        return f"# {name} is left out: {exclusion_reason}"
    line = f"{name}: {column.column_type}"
    if exclusion_reason:
        return f"# {line}    # left out: {exclusion_reason}"
    if column.warning and not column.has_ambiguous_decimal:
        return f"{line}    # {REVIEW_MARKER}: it {column.warning}"
    return line


def _render_signed_amount(columns: list[ColumnSample]) -> Iterator[str]:
    """Suggest one signed amount field if debits have their own column, or an indicator column marks them."""
    amount_columns = [column for column in columns if column.column_type is ColumnType.AMOUNT]
    debit_column = next((column for column in amount_columns if column.matches_name(name_patterns.DEBIT)), None)
    credit_column = next((column for column in amount_columns if column.matches_name(name_patterns.CREDIT)), None)
    if debit_column and credit_column and debit_column is not credit_column:
        operator = "plus" if _has_negative_values(debit_column) else "minus"
        entries = f"column: {format_scalar(credit_column.name)}, {operator}: {format_scalar(debit_column.name)}"
        yield f"# signed: {{kind: amount, {entries}}}    # both in one field"
        return
    if not amount_columns or _has_negative_values(amount_columns[0]):
        return
    for column in columns:
        if column.column_type is not ColumnType.CATEGORY or column.cardinality > _MAX_DEBIT_INDICATOR_CARDINALITY:
            continue
        debit_values = [value for value in column.distinct_values.to_pylist() if value.lower() in _DEBIT_INDICATORS]
        if debit_values:
            condition = f"{{{format_scalar(column.name)}: {format_list(debit_values)}}}"
            entries = f"column: {format_scalar(amount_columns[0].name)}, negative_if: {condition}"
            yield f"# signed: {{kind: amount, {entries}}}    # with debits below zero"
            return


def _has_negative_values(column: ColumnSample) -> bool:
    values = column.distinct_values[:_MAX_VALUES_FOR_SIGN_CHECK].to_pylist()
    return any(re.match(r"\D*[-(]\D*\d", value) for value in values)
