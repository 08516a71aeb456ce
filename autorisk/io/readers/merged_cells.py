"""Merged cells of a worksheet, whose value is stored only in their top left cell."""

from collections import Counter
from typing import Any, NamedTuple

from autorisk.io.readers.header_detection import TableHeader, is_number_or_date
from autorisk.io.readers.python_values import format_value

type WorksheetRows = list[list[Any]]


class MergedRange(NamedTuple):
    """The zero-based, inclusive bounds of a merged cell."""

    top: int
    left: int
    bottom: int
    right: int


def fill_merged_rows(rows: WorksheetRows, ranges: list[MergedRange]) -> None:
    """Copy the value of each merged cell to all rows that it spans, in place. Its other columns stay empty."""
    for top, left, bottom, _ in ranges:
        for row in rows[top + 1 : bottom + 1]:
            if left < len(row):
                row[left] = rows[top][left]


def extend_header(header: TableHeader, rows: WorksheetRows, ranges: list[MergedRange]) -> TableHeader:
    """Return the header that spans all rows which merged cells connect to the detected one.

    A column is named by its lowest label. If several columns share that, the labels above it precede it: `Fee Debit`.
    """
    header_index = header.first_row_index - 1
    crossing_ranges = [cell for cell in ranges if cell.top <= header_index <= cell.bottom]
    top = min((cell.top for cell in crossing_ranges), default=header_index)
    bottom = min(max((cell.bottom for cell in crossing_ranges), default=header_index), len(rows) - 1)
    group_rows = {cell.bottom for cell in ranges if cell.right > cell.left}
    if top - 1 in group_rows:
        top -= 1
    if bottom in group_rows and bottom + 2 < len(rows) and _has_labels_above_data(*rows[bottom + 1 : bottom + 3]):
        bottom += 1
    if top == bottom:
        return header

    lines = [[format_value(value).strip() for value in row] for row in rows[top : bottom + 1]]
    for cell in ranges:
        if top <= cell.bottom < bottom:
            line = lines[cell.bottom - top]
            for index in range(cell.left + 1, min(cell.right + 1, len(line))):
                line[index] = line[cell.left]
    labels_by_column = [list(dict.fromkeys(filter(None, labels))) or [""] for labels in zip(*lines, strict=True)]
    name_counts = Counter(labels[-1] for labels in labels_by_column)
    columns = [" ".join(labels) if name_counts[labels[-1]] > 1 else labels[-1] for labels in labels_by_column]
    return header._replace(first_row_index=bottom + 1, columns=columns)


def _has_labels_above_data(row: list[Any], next_row: list[Any]) -> bool:
    def has_number_or_date(values: list[Any]) -> bool:
        return any(is_number_or_date(format_value(value)) for value in values)

    return any(row) and not has_number_or_date(row) and has_number_or_date(next_row)
