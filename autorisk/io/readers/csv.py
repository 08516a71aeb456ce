"""Reading of delimited text files."""

import csv
import os
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import duckdb
import pyarrow as pa
import pyarrow.compute as pc

from autorisk.config import FileConfig
from autorisk.errors import InputError
from autorisk.io.readers.base import FormatReader
from autorisk.io.readers.footer_detection import MAX_FOOTER_SEARCH_LINES, count_footer_lines, is_subtotal_line
from autorisk.io.readers.header_detection import MAX_HEADER_SEARCH_LINES, SplitLine, find_header
from autorisk.io.readers.text_files import (
    MAX_LINE_BYTES,
    MAX_LINE_MEGABYTES,
    copy_as_utf8,
    describe_duckdb_error,
    stream_file_query,
)

_DELIMITERS = ",;\t|"
_MAX_FOOTER_SEARCH_BYTES = 2**16
_MAX_SUBTOTAL_SEARCH_BYTES = 2**21  # The search runs in Python, so larger files are not searched.

# Character sequences that indicate a dialect which needs special handling.
_QUOTE = '"'
_BACKSLASH_QUOTE = '\\"'
_QUOTE_TAB = '"\t'
_FORMULA_QUOTE = '="'


class CsvReader(FormatReader):
    """Reads a delimited text file, with all values as strings.

    DuckDB's sniffer can silently drop rows, so the delimiter and the header are found from the expected columns.
    """

    point_is_decimal = False

    def __init__(
        self, name: str, path: Path, file_config: FileConfig, expected_columns: list[str], temporary_directory: Path
    ) -> None:
        self.name = name
        self._is_quoted = file_config.quoted
        self._escape_character = _QUOTE
        self._quote_sequences: set[str] = set()
        self._utf8_path = copy_as_utf8(
            name, path, file_config.encoding, temporary_directory, self._record_quote_sequences
        )
        with self._utf8_path.open(encoding="utf-8") as file:
            lines = [file.readline(MAX_LINE_BYTES)[: csv.field_size_limit()] for _ in range(MAX_HEADER_SEARCH_LINES)]
        lines_by_delimiter = [[_split_line(line, delimiter) for line in lines] for delimiter in _DELIMITERS]
        header = find_header(name, lines_by_delimiter, expected_columns, file_config.header)
        self._delimiter = _DELIMITERS[header.delimiter_index]
        self._first_row_index = header.first_row_index
        self.columns = header.columns
        self.is_headerless = header.is_missing
        if self.columns:
            self._truncate_footer(data_offset=sum(len(line.encode()) for line in lines[: self._first_row_index]))
            self._clear_subtotal_lines()
            self._resolve_quoting(temporary_directory)

    def iter_batches(self, column_indices: list[int]) -> Iterator[list[pa.Array]]:
        if self._delimiter == "\t" and self._is_quoted and _QUOTE in self._quote_sequences:
            self._validate_no_merged_rows()
        has_formulas = _FORMULA_QUOTE in self._quote_sequences
        try:
            for batch in self._query_rows(", ".join(f"c{index}" for index in column_indices)):
                yield list(map(_unwrap_string_formulas, batch.columns)) if has_formulas else batch.columns
        except (duckdb.Error, OSError) as error:
            raise self._convert_duckdb_error(error) from None

    def describe_row(self, row_index: int) -> str:
        # DuckDB skips blank lines, unless the file has a single column.
        line_numbers = (line_number for line_number, row in self._iter_rows() if row or len(self.columns) == 1)
        return f"row {row_index + 1} (line {next(islice(line_numbers, row_index, None), '?')})"

    def _query_rows(self, projection: str) -> Iterator[pa.RecordBatch]:
        """Yield the SQL `projection` of the file's columns, which are named `c0`, `c1` and so on."""
        query = f"""
            SELECT {projection}
            FROM read_csv($path, columns=$columns, delim=$delimiter, quote=$quote, escape=$escape, skip=$skip,
                header=false, auto_detect=false, strict_mode=true, comment='', hive_partitioning=false,
                new_line='\\n', max_line_size={MAX_LINE_BYTES}, buffer_size={2 * MAX_LINE_BYTES})"""
        parameters = {
            "columns": {f"c{index}": "VARCHAR" for index in range(len(self.columns))},
            "delimiter": self._delimiter,
            "quote": _QUOTE if self._is_quoted else "",
            "escape": self._escape_character if self._is_quoted else "",
            "skip": self._first_row_index,
        }
        return stream_file_query(query, self._utf8_path, parameters)

    def _record_quote_sequences(self, text: str) -> str:
        """Record the quote sequences that occur in `text`, and return it unchanged."""
        if _QUOTE in text:
            sequences = (_QUOTE, _BACKSLASH_QUOTE, _QUOTE_TAB, _FORMULA_QUOTE)
            self._quote_sequences.update(sequence for sequence in sequences if sequence in text)
        return text

    def _resolve_quoting(self, temporary_directory: Path) -> None:
        """If the file is not valid RFC 4180, accept tabs after a closing quote, or Spark's backslash escapes."""
        has_tab_after_quote = _QUOTE_TAB in self._quote_sequences and self._delimiter != "\t"
        may_be_nonstandard = has_tab_after_quote or _BACKSLASH_QUOTE in self._quote_sequences
        if not self._is_quoted or not may_be_nonstandard or self._is_parseable():
            return
        if has_tab_after_quote:
            padded_quote = re.compile(rf'"\t+(?=[{self._delimiter}\n]|\Z)')
            self._utf8_path = copy_as_utf8(
                self.name, self._utf8_path, "utf-8", temporary_directory, lambda text: padded_quote.sub(_QUOTE, text)
            )
            return
        self._escape_character = "\\"
        if not self._is_parseable():  # The error has another cause, which the standard dialect reports more clearly.
            self._escape_character = _QUOTE

    def _is_parseable(self) -> bool:
        try:
            return bool(list(self._query_rows("count(COLUMNS(*))")))
        except duckdb.Error, OSError:
            return False

    def _truncate_footer(self, data_offset: int) -> None:
        """Remove the footer from the UTF-8 copy. `data_offset` is the byte offset of the first data row."""
        with self._utf8_path.open("r+b") as file:
            file_size = file.seek(0, os.SEEK_END)
            tail_offset = file.seek(max(data_offset, file_size - _MAX_FOOTER_SEARCH_BYTES))
            lines = file.readlines()
            if tail_offset > data_offset:  # The first line may be incomplete.
                lines = lines[1:]
            lines = lines[-MAX_FOOTER_SEARCH_LINES:]
            split_lines = [_split_line(line.decode(errors="replace"), self._delimiter) for line in lines]
            footer = lines[len(lines) - count_footer_lines(split_lines, len(self.columns)) :]
            if any(line.count(b'"') % 2 for line in footer):  # These lines are the end of a multi-line value.
                return
            file.truncate(file_size - sum(map(len, footer)))
        self.footer_line_count = sum(bool(line.strip(b" \n" + self._delimiter.encode())) for line in footer)

    def _clear_subtotal_lines(self) -> None:
        """Replace the subtotal lines in the UTF-8 copy with blank lines, which preserves all line numbers."""
        if self._utf8_path.stat().st_size > _MAX_SUBTOTAL_SEARCH_BYTES:
            return
        column_count = len(self.columns)
        lines = self._utf8_path.read_text(encoding="utf-8").split("\n")
        if all(line.count(self._delimiter) >= column_count - 1 for line in lines[self._first_row_index :] if line):
            return
        line_numbers = [line_number for line_number, row in self._iter_rows() if is_subtotal_line(row, column_count)]
        for line_number in line_numbers:
            lines[line_number - 1] = ""
        self._utf8_path.write_text("\n".join(lines), encoding="utf-8", newline="\n")
        self.footer_line_count += len(line_numbers)

    def _iter_rows(self) -> Iterator[tuple[int, SplitLine]]:
        """Yield the one-based number of each row's first line, and its values. This is much slower than DuckDB."""
        csv.field_size_limit(MAX_LINE_BYTES)
        with self._utf8_path.open(encoding="utf-8", newline="") as file:
            reader = csv.reader(
                islice(file, self._first_row_index, None),
                delimiter=self._delimiter,
                quoting=csv.QUOTE_MINIMAL if self._is_quoted else csv.QUOTE_NONE,
                escapechar=None if self._escape_character == _QUOTE else self._escape_character,
            )
            line_number = self._first_row_index + 1
            for row in reader:
                yield line_number, row
                line_number = self._first_row_index + reader.line_num + 1

    def _validate_no_merged_rows(self) -> None:
        """Reject a quoted value that spans entire rows. Many TSV writers never quote, so their quotes are literal."""
        for line_number, row in self._iter_rows():
            if any("\n" in value and value.count("\t") >= len(self.columns) - 1 for value in row):
                raise InputError(
                    f"{self.name}: line {line_number} opens a quote that spans the next rows; "
                    "if quotes are literal characters in this file, set `quoted: false`"
                )

    def _convert_duckdb_error(self, error: Exception) -> InputError:
        """Convert a CSV error to one with a hint. DuckDB exposes the cause and the line only in its message."""
        message = str(error)
        line_match = re.search(r"Line: (\d+)", message)
        location = f"{self.name}: line {line_match[1]}" if line_match else f"{self.name}:"
        if counts_match := re.search(r"Expected Number of Columns: (\d+) Found: (\d+)", message):
            expected_count, actual_count = map(int, counts_match.groups())
            if actual_count > expected_count:
                hint = f"correct the row, and quote any value that contains {self._delimiter!r}"
            else:
                hint = "complete the row, or remove it if it is a note"
            noun = "value" if actual_count == 1 else "values"
            return InputError(f"{location} has {actual_count} {noun} and the header has {expected_count}; {hint}")
        if "Maximum line size" in message:
            return InputError(f"{location} is longer than {MAX_LINE_MEGABYTES} MB; close its quote, or use Parquet")
        if "quote" in message:
            return InputError(f"{location} has a stray or unclosed quote; correct it, or set `quoted: false`")
        return InputError(f"{location} {describe_duckdb_error(error, self._utf8_path)}")


def _split_line(line: str, delimiter: str) -> SplitLine:
    return next(csv.reader([line], delimiter=delimiter))


def _unwrap_string_formulas(strings: pa.Array) -> pa.Array:
    """Replace `="007"` with `007`. Exports use such formulas to make Excel keep leading zeros."""
    return pc.replace_substring_regex(strings, r'^="([^"]*)"$', r"\1")
