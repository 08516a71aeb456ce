"""Reading of JSON and JSON Lines files."""

import json
import re
from collections.abc import Iterator
from enum import StrEnum
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa

from autorisk.config import FileConfig
from autorisk.config.columns import normalize_column_names
from autorisk.errors import InputError
from autorisk.io.parsing.nested import to_json_pointer
from autorisk.io.readers.base import FormatReader
from autorisk.io.readers.text_files import MAX_LINE_BYTES, copy_as_utf8, describe_duckdb_error, stream_file_query

_LAYOUT_SAMPLE_CHARACTERS = 2**16
_MULTILINE_OBJECT_START = re.compile(r'\{\s*\n|\{.*[\[{,]\s*\n\s+["{]')
# An escaped backslash, a surrogate pair, or (captured) a lone surrogate.
_SURROGATE_ESCAPE = re.compile(r"\\\\|\\ud[89ab]\w\w\\ud[c-f]\w\w|(\\ud[89a-f]\w\w)", re.IGNORECASE)


class _JsonLayout(StrEnum):
    """The values of the `format` argument of DuckDB's `read_json_objects`."""

    ARRAY = "array"
    NEWLINE_DELIMITED = "newline_delimited"
    UNSTRUCTURED = "unstructured"


class JsonReader(FormatReader):
    """Reads a sequence or an array of JSON objects, with each top-level key as a column.

    All values are read as strings, because types inferred from a sample could round the values of subsequent rows.
    """

    def __init__(
        self, name: str, path: Path, file_config: FileConfig, expected_columns: list[str], temporary_directory: Path
    ) -> None:
        self.name = name
        self._utf8_path = copy_as_utf8(name, path, file_config.encoding, temporary_directory, _replace_lone_surrogates)
        self._layout = _detect_layout(self._utf8_path)
        self.columns = self._list_keys()
        has_expected_column = normalize_column_names(expected_columns) & normalize_column_names(self.columns)
        if not has_expected_column and self._unwrap_envelope():
            self.columns = self._list_keys()

    def iter_batches(self, column_indices: list[int]) -> Iterator[list[pa.Array]]:
        pointers = [to_json_pointer(self.columns[index]) for index in column_indices]
        projection = ", ".join(f"extracted[{index + 1}] AS c{index}" for index in range(len(column_indices)))
        select_clause = "SELECT json_extract_string(json, $pointers) AS extracted"
        return (batch.columns for batch in self._query_objects(select_clause, {"pointers": pointers}, projection))

    def _list_keys(self) -> list[str]:
        keys = r"if(regexp_matches(json, '^\s*\{'), json_keys(json), error('no object'))"
        batches = self._query_objects(f"SELECT DISTINCT unnest({keys}) AS key", {})
        return sorted(key for batch in batches for key in batch["key"].to_pylist())

    def _unwrap_envelope(self) -> bool:
        """If the file is one object with exactly one array of objects, as in an API response, keep only that array.

        Returns:
            Whether the file had such an envelope.
        """
        if self._layout == _JsonLayout.ARRAY or self._utf8_path.stat().st_size > MAX_LINE_BYTES:
            return False
        try:
            envelope = json.loads(self._utf8_path.read_text(encoding="utf-8"))
        except ValueError:  # The file has several objects.
            return False
        object_arrays = [
            value for value in envelope.values() if isinstance(value, list) and value and isinstance(value[0], dict)
        ]
        if len(object_arrays) != 1:
            return False
        self._utf8_path.write_text(json.dumps(object_arrays[0]), encoding="utf-8")
        self._layout = _JsonLayout.ARRAY
        return True

    def _query_objects(
        self, select_clause: str, parameters: dict[str, Any], projection: str = "*"
    ) -> Iterator[pa.RecordBatch]:
        """Run `select_clause` on the file's objects, which are the column `json`, and yield `projection` of that."""
        objects = f"read_json_objects($path, format='{self._layout}', maximum_object_size={MAX_LINE_BYTES})"
        query = f"SELECT {projection} FROM ({select_clause} FROM {objects})"
        try:
            yield from stream_file_query(query, self._utf8_path, parameters)
        except (duckdb.Error, OSError) as error:
            message = self._find_syntax_error() or describe_duckdb_error(error, self._utf8_path)
            raise InputError(f"{self.name}: {message}") from None

    def _find_syntax_error(self) -> str | None:
        """Return a message that locates invalid content, or None. The line numbers that DuckDB reports are wrong."""
        with self._utf8_path.open(encoding="utf-8") as file:
            if self._layout == _JsonLayout.NEWLINE_DELIMITED:
                for line_number, line in enumerate(file, 1):
                    if not _is_object_or_blank(line):
                        return f"line {line_number} is not one JSON object; write one object on each line"
                return None
            try:
                content = json.load(file)
            except json.JSONDecodeError as error:
                return f"line {error.lineno} is not JSON ({error.msg}); write one array of objects, or one per line"
        if isinstance(content, list) and not all(isinstance(item, dict) for item in content):
            return "has an array whose items are not all objects; write one object for each row"
        return None


def _detect_layout(path: Path) -> _JsonLayout:
    with path.open(encoding="utf-8") as file:
        prefix = file.read(_LAYOUT_SAMPLE_CHARACTERS).lstrip()
    if prefix.startswith("["):
        return _JsonLayout.ARRAY
    return _JsonLayout.UNSTRUCTURED if _MULTILINE_OBJECT_START.match(prefix) else _JsonLayout.NEWLINE_DELIMITED


def _replace_lone_surrogates(text: str) -> str:
    """Replace each escaped lone surrogate with U+FFFD. DuckDB rejects the half emoji of a truncated SMS."""
    if "\\ud" not in text and "\\uD" not in text:
        return text
    return _SURROGATE_ESCAPE.sub(lambda match: "\ufffd" if match[1] else match[0], text)


def _is_object_or_blank(line: str) -> bool:
    try:
        return not line.strip() or isinstance(json.loads(line), dict)
    except ValueError:
        return False
