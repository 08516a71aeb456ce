"""YAML formatting, and the config lines that sources and samples have in common."""

import json
import re
from collections.abc import Iterable, Iterator

from autorisk.autoconfig import name_patterns
from autorisk.autoconfig.column_sample import ColumnSample
from autorisk.autoconfig.infer_times import TimeColumns
from autorisk.autoconfig.table_sample import TableSample
from autorisk.io.parsing.timestamps import TimestampKind

REVIEW_MARKER = "COULD NOT GUESS"  # Marks each line that the user must review.


def format_scalar(text: str) -> str:
    """Return `text` as a YAML scalar, quoted if necessary."""
    if re.fullmatch(r"[\w./][\w./-]*", text) and text.lower() != "null":
        return text
    return json.dumps(text, ensure_ascii=not text.isprintable())


def format_list(items: Iterable[ColumnSample | str]) -> str:
    """Return a YAML flow sequence of strings, or of the names of columns."""
    texts = (item if isinstance(item, str) else item.name for item in items)
    return f"[{', '.join(map(format_scalar, texts))}]"


def indent_lines(lines: Iterable[str], level: int = 1) -> Iterator[str]:
    """Indent `lines` by two spaces per level."""
    return ("  " * level + line for line in lines)


def render_table_keys(table: TableSample, user_column: ColumnSample | None) -> Iterator[str]:
    """Yield the lines that locate `table` and name its user column."""
    for key, value in table.file_settings.items():
        if key == "header":
            comment = "the file has no header; name its columns, here and below"
            yield f"header: {format_list(value)}    # {REVIEW_MARKER}: {comment}"
        else:
            yield f"{key}: {format_scalar(value)}"
    if not user_column:
        comment = f"one of {format_list(table.columns)}, or filename if each file is one user's"
        yield f"user:    # {REVIEW_MARKER}: {comment}"
        return
    name = format_scalar(user_column.name)
    if user_column not in table.columns and user_column.warning:
        yield f"user: {name}    # {REVIEW_MARKER}: {user_column.warning}"
    else:
        yield f"user: {name}"
    if user_column.null_count:
        comment = f"drops the rows without a user: {user_column.null_count:,} of {table.row_count:,}"
        yield f'skip: {{{name}: ""}}    # {comment}'


def render_time_keys(key: str, time: TimeColumns, needs_timezone: bool) -> Iterator[str]:
    """Yield the line that sets `key` to `time`, and then any comments on it.

    Args:
        key: `time`, `known_at` or `as_of`.
        time: The inferred columns.
        needs_timezone: Whether to ask for `timezone` if the times have none, because those of another table do.
    """
    date_column = time.columns[0]
    name = format_scalar(date_column.name)
    line = f"{key}: {format_list(time.columns) if len(time.columns) > 1 else name}"
    if date_column.matches_name(name_patterns.LIFECYCLE_TIME):
        line += f"    # {REVIEW_MARKER}: whether this is when the row was made; if the row came later, it leaks"
    yield line
    if date_column.null_count:
        hint = f'fill them in, or add {name}: "" to `skip`'
        yield f"# {REVIEW_MARKER}: the time of the {date_column.null_count:,} rows that lack it; {hint}"
    if time.combined.warning:
        yield f"# time_format:    # {REVIEW_MARKER}: the column {time.combined.warning}"
    elif needs_timezone and time.combined.timestamp_kind is TimestampKind.NAIVE:
        yield f"# timezone: UTC    # {REVIEW_MARKER}: these times have no zone, and another table's have"
