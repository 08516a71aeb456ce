"""Detection of the delimiter and the header line in files that may start with title lines, such as bank statements."""

import re
from collections import Counter
from typing import NamedTuple

from autorisk.config.columns import normalize_column_names
from autorisk.errors import InputError

MAX_HEADER_SEARCH_LINES = 50

type SplitLine = list[str]  # The values of one line.

_NUMBER_OR_DATE = re.compile(r"\W{0,3}\d[\d\W]*(?:T[\d\W]+Z?)?|\d{1,2}\W?[^\W\d]{3,9}\W{0,2}\d{2,4}")
_TEXT_WITHOUT_DIGITS = re.compile(r"\D*[^\W\d]\D*")


class TableHeader(NamedTuple):
    """The start of a table within a file, and its column names."""

    delimiter_index: int  # Index into `lines_by_delimiter`.
    first_row_index: int  # The zero-based line of the first data row.
    columns: list[str]
    is_missing: bool = False  # The file has no header, so `columns` are generated.


def find_header(
    name: str, lines_by_delimiter: list[list[SplitLine]], expected_columns: list[str], declared_columns: list[str]
) -> TableHeader:
    """Find the line with the most expected column names, or else infer the header from the shape of the lines.

    Args:
        name: The file's name in error messages.
        lines_by_delimiter: The first lines of the file, split by each candidate delimiter.
        expected_columns: The columns that the config refers to. May be empty.
        declared_columns: The `header` setting, which names all columns of a file without a header. May be empty.

    Raises:
        InputError: If columns are expected, and neither the file nor the config has a header.
    """
    names = normalize_column_names(declared_columns or expected_columns)
    # Ties go to the first line, then to the split with the most values, then to the first delimiter.
    match_count, negated_line_index, _, negated_delimiter_index = max(
        (len(names & normalize_column_names(line)), -line_index, len(line), -delimiter_index)
        for delimiter_index, lines in enumerate(lines_by_delimiter)
        for line_index, line in enumerate(lines or [[]])
    )
    if match_count > len(declared_columns) // 2:
        delimiter_index = -negated_delimiter_index
        header_index = -negated_line_index
        lines = lines_by_delimiter[delimiter_index]
        columns = _drop_trailing_blank_names(lines[header_index], lines[header_index + 1 :])
        return TableHeader(delimiter_index, header_index + 1, columns)
    if declared_columns:
        return TableHeader(_select_delimiter(lines_by_delimiter, len(declared_columns)), 0, declared_columns)
    header = _infer_header(lines_by_delimiter)
    if header.is_missing and expected_columns:
        raise InputError(
            f"{name}: has no header with the column {expected_columns[0]!r}; if it has none, name all its "
            f"{len(header.columns)} columns in order with `header: [...]`"
        )
    return header


def is_number_or_date(value: str) -> bool:
    """Return whether `value` looks like data, and not like a column name."""
    return bool(_NUMBER_OR_DATE.fullmatch(value.strip()))


def count_nonblank(line: SplitLine) -> int:
    """Count the values of `line` that are not empty or whitespace."""
    return sum(bool(value.strip()) for value in line)


def _select_delimiter(lines_by_delimiter: list[list[SplitLine]], column_count: int) -> int:
    """Return the index of the delimiter that splits the most lines into `column_count` values."""
    line_counts = [sum(len(line) == column_count for line in lines) for lines in lines_by_delimiter]
    if not any(line_counts):
        return _infer_header(lines_by_delimiter).delimiter_index
    return line_counts.index(max(line_counts))


def _infer_header(lines_by_delimiter: list[list[SplitLine]]) -> TableHeader:
    """Find the header without known names: the table starts at the first dense line of the dominant width."""
    line_counts = Counter(
        (delimiter_index, len(line))
        for delimiter_index, lines in enumerate(lines_by_delimiter)
        for line in lines
        if len(line) > 1
    )
    if not line_counts:  # A single column.
        return TableHeader(0, 1, lines_by_delimiter[0][0] if lines_by_delimiter[0] else [])

    def count_delimiters_and_columns(shape: tuple[int, int]) -> tuple[int, int]:
        _, width = shape
        return line_counts[shape] * (width - 1), width

    delimiter_index, column_count = max(line_counts, key=count_delimiters_and_columns)
    lines = lines_by_delimiter[delimiter_index]
    max_nonblank_count = max(count_nonblank(line) for line in lines if len(line) == column_count)

    def is_dense(line: SplitLine) -> bool:
        return 2 * count_nonblank(line) > max_nonblank_count

    dense_indices = [index for index, line in enumerate(lines) if len(line) == column_count and is_dense(line)]
    if not dense_indices:
        return TableHeader(delimiter_index, 1, [])
    first_index = dense_indices[0]
    second_index = dense_indices[min(1, len(dense_indices) - 1)]
    if not _is_data_row(lines[first_index], lines[second_index]):
        return TableHeader(delimiter_index, first_index + 1, lines[first_index])

    # With a trailing delimiter on only the header or only the rows, the header is a preceding line of another width.
    preceding_indices = [index for index in range(first_index) if count_nonblank(lines[index])]
    if preceding_indices:
        candidate = lines[preceding_indices[-1]]
        has_similar_width = abs(len(candidate) - column_count) <= 1
        if is_dense(candidate) and has_similar_width and not _is_data_row(candidate, lines[first_index]):
            columns = _drop_trailing_blank_names(candidate, lines[first_index:])
            return TableHeader(delimiter_index, preceding_indices[-1] + 1, columns)
    generated_columns = [f"column_{index + 1}" for index in range(column_count)]
    return TableHeader(delimiter_index, first_index, generated_columns, is_missing=True)


def _is_data_row(line: SplitLine, next_line: SplitLine) -> bool:
    """Return whether `line` has a number or date, and no label above a number or date of `next_line`."""
    pairs = [(value.strip(), next_value.strip()) for value, next_value in zip(line, next_line, strict=False)]
    has_label = any(
        _NUMBER_OR_DATE.fullmatch(next_value) and _TEXT_WITHOUT_DIGITS.fullmatch(value) for value, next_value in pairs
    )
    return any(_NUMBER_OR_DATE.fullmatch(value) for value, _ in pairs) and not has_label


def _drop_trailing_blank_names(header: SplitLine, rows: list[SplitLine]) -> SplitLine:
    """Drop the blank names that a trailing delimiter adds to `header`, if a row has no values for them."""
    named_count = max((index + 1 for index, name in enumerate(header) if name.strip()), default=0)
    row_widths = [len(row) for row in rows if len(row) >= named_count and count_nonblank(row)]
    return header[: min([len(header), *row_widths])]
