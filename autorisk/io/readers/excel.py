"""Reading of Excel and OpenDocument workbooks, with the same header and footer detection as for CSV."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
lazy from python_calamine import CalamineError, CalamineWorkbook, MergedCellsNotSupported, SheetVisibleEnum

from autorisk.config import FileConfig, JoinConfig, SourceConfig, TableConfig
from autorisk.config.columns import normalize_column_name, normalize_column_names
from autorisk.errors import InputError, suggest_name
from autorisk.io.readers.base import MAX_BATCH_ROWS, FormatReader
from autorisk.io.readers.footer_detection import MAX_FOOTER_SEARCH_LINES, count_footer_lines
from autorisk.io.readers.header_detection import MAX_HEADER_SEARCH_LINES, SplitLine, find_header
from autorisk.io.readers.merged_cells import MergedRange, WorksheetRows, extend_header, fill_merged_rows
from autorisk.io.readers.python_values import format_value, to_arrow_array
from autorisk.io.readers.workbook_xml import find_failed_formulas, has_merged_ods_rows, uses_1904_dates

_MIN_ROUNDED_NUMBER = 1e15  # Excel keeps 15 significant digits, and replaces the others with zeros.


class Worksheet(NamedTuple):
    """The cells of a worksheet. The value of a merged cell is in each of its rows."""

    rows: WorksheetRows
    merged_ranges: list[MergedRange]


class WorkbookReader(FormatReader):
    """Reads one worksheet, which is held in memory."""

    def __init__(self, name: str, path: Path, file_config: FileConfig, expected_columns: list[str]) -> None:
        worksheets = read_worksheets(name, path, file_config.table)
        title = _select_worksheet(name, worksheets, expected_columns)
        rows, merged_ranges = worksheets[title]
        self.name = f"{name}, sheet {title!r}"
        self._failed_formulas = find_failed_formulas(path, title)
        self._id_columns = normalize_column_names(_list_id_columns(file_config))
        if isinstance(file_config, TableConfig) and file_config.time_format == "spreadsheet" and uses_1904_dates(path):
            raise InputError(
                f"{name}: counts days from 1904, and `time_format: spreadsheet` from 1900; format the cells as dates, "
                "and remove `time_format`"
            )

        first_lines = _format_rows(rows[:MAX_HEADER_SEARCH_LINES])
        header = find_header(self.name, [first_lines], expected_columns, file_config.header)
        if header.first_row_index and not header.is_missing:
            header = extend_header(header, rows, merged_ranges)
        self.columns = header.columns
        self.is_headerless = header.is_missing
        self._first_row_index = header.first_row_index
        if len(self.columns) > len(rows[0]):
            raise InputError(
                f"{self.name}: has {len(rows[0])} columns and `header` has {len(self.columns)}; correct `header`"
            )

        last_lines = _format_rows(rows[self._first_row_index :][-MAX_FOOTER_SEARCH_LINES:])
        footer = last_lines[len(last_lines) - count_footer_lines(last_lines, len(self.columns)) :]
        self._rows = rows[self._first_row_index : len(rows) - len(footer)]
        self.footer_line_count = sum(map(any, footer))

    def iter_batches(self, column_indices: list[int]) -> Iterator[list[pa.Array]]:
        self._validate_formulas(column_indices)
        self._validate_ids(column_indices)
        for start in range(0, len(self._rows), MAX_BATCH_ROWS):
            columns = list(zip(*self._rows[start : start + MAX_BATCH_ROWS], strict=True))
            yield [to_arrow_array(columns[index]) for index in column_indices]

    def describe_row(self, row_index: int) -> str:
        return f"row {self._first_row_index + row_index + 1}"

    def _validate_formulas(self, column_indices: list[int]) -> None:
        for row_index, column_index, error_code in self._failed_formulas:
            if column_index in column_indices and 0 <= row_index - self._first_row_index < len(self._rows):
                location = f"{self.name}: row {row_index + 1}: column {self.columns[column_index]!r}"
                if error_code:
                    raise InputError(f"{location} has {error_code!r}; correct it")
                raise InputError(f"{location} has a formula without its result; save it in Excel")

    def _validate_ids(self, column_indices: list[int]) -> None:
        for column_index in column_indices:
            name = self.columns[column_index]
            if normalize_column_name(name) not in self._id_columns:
                continue
            long_ids = {
                row_index: value
                for row_index, row in enumerate(self._rows)
                if isinstance(value := row[column_index], int | float) and abs(value) >= _MIN_ROUNDED_NUMBER
            }
            if long_ids and all(value % 10 == 0 for value in long_ids.values()):
                raise InputError(
                    f"{self.name}: {self.describe_row(min(long_ids))}: column {name!r} has an id that has lost digits, "
                    "since Excel keeps only 15; export the column as text"
                )


def read_worksheets(name: str, path: Path, title: str | None = None) -> dict[str, Worksheet]:
    """Return the non-empty worksheets by title.

    Args:
        name: The file's name in error messages.
        path: The workbook.
        title: The worksheet to read, matched like a column name. None reads all visible worksheets.
    """
    try:
        with path.open("rb") as file, CalamineWorkbook.from_filelike(file) as workbook:
            titles = _list_titles(name, workbook, title)
            worksheets = {key: _read_worksheet(name, path, workbook, key) for key in titles}
    except CalamineError as error:
        raise InputError(f"{name}: is not a readable workbook ({error}); save it again, without a password") from None
    return {key: worksheet for key, worksheet in worksheets.items() if worksheet.rows}


def _read_worksheet(name: str, path: Path, workbook: CalamineWorkbook, title: str) -> Worksheet:
    try:
        sheet = workbook.get_sheet_by_name(title, load_merged_cells=True)
        merged_ranges = [MergedRange(*start, *end) for start, end in sheet.merged_cell_ranges]
    except MergedCellsNotSupported:
        if has_merged_ods_rows(path):
            raise InputError(f"{name}: has merged cells, which cannot be read from .ods; save it as .xlsx") from None
        sheet = workbook.get_sheet_by_name(title, load_merged_cells=False)
        merged_ranges = []
    rows = sheet.to_python(skip_empty_area=False) if sheet.height else []
    fill_merged_rows(rows, merged_ranges)
    return Worksheet(rows, merged_ranges)


def _list_id_columns(file_config: FileConfig) -> list[str]:
    """Return the columns whose values are compared for equality: the user, the join key and those of `unique`."""
    if not isinstance(file_config, TableConfig):
        return [file_config.key] if isinstance(file_config, JoinConfig) else []
    join_columns = [file_config.join.key] if file_config.join else []
    return [file_config.user, *join_columns, *(file_config.unique if isinstance(file_config, SourceConfig) else [])]


def _list_titles(name: str, workbook: CalamineWorkbook, requested_title: str | None) -> list[str]:
    if not requested_title:
        return [metadata.name for metadata in workbook.sheets_metadata if metadata.visible == SheetVisibleEnum.Visible]
    normalized_title = normalize_column_name(requested_title)
    titles = [title for title in workbook.sheet_names if normalize_column_name(title) == normalized_title]
    if not titles:
        hint = suggest_name(requested_title, workbook.sheet_names)
        raise InputError(f"{name}: has no sheet {requested_title!r}; {hint}")
    return titles


def _select_worksheet(name: str, worksheets: dict[str, Worksheet], expected_columns: list[str]) -> str:
    """Return the title of the only worksheet, or of the only one that has the first of `expected_columns`."""
    titles = list(worksheets)
    if not titles:
        raise InputError(f"{name}: is empty; export it again, or correct `path`")
    if len(titles) > 1 and expected_columns:
        # Only the user column is compared, so that every read selects the same worksheet whichever columns it needs.
        titles = [title for title in titles if _has_column(worksheets[title].rows, expected_columns[0])] or titles
    if len(titles) > 1:
        raise InputError(f"{name}: has the sheets {', '.join(map(repr, titles))}; name one as `table`")
    return titles[0]


def _has_column(rows: WorksheetRows, column: str) -> bool:
    lines = _format_rows(rows[:MAX_HEADER_SEARCH_LINES])
    return any(normalize_column_name(column) in normalize_column_names(line) for line in lines)


def _format_rows(rows: WorksheetRows) -> list[SplitLine]:
    return [list(map(format_value, row)) for row in rows]
