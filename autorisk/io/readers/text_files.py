"""Support for the CSV and JSON readers: transcoding a text file to UTF-8, and streaming it through DuckDB."""

import bz2
import gzip
import lzma
import re
import uuid
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa

from autorisk.errors import InputError
from autorisk.io.readers.base import MAX_BATCH_ROWS
from autorisk.io.readers.discovery import SIGNATURE_BYTES, validate_signature
from autorisk.io.sql import connect_duckdb

MAX_LINE_MEGABYTES = 16
MAX_LINE_BYTES = MAX_LINE_MEGABYTES * 2**20
_TARGET_BATCH_BYTES = 2**25
_LINE_LENGTH_SAMPLE_BYTES = 2**20
_COPY_CHUNK_CHARACTERS = 2**16
_OPENER_BY_SIGNATURE: dict[bytes, Any] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh\d(?:1AY|\x17rE)": bz2.open,
    rb"\xfd7zXZ": lzma.open,
}
_BINARY_CONTENT = re.compile(rb"\0\0\0\0|\0[\x01-\x08]\0\0")
_WHITESPACE_ONLY_LINE = re.compile(r"\n[ \t]+(?=\n|\Z)")


def copy_as_utf8(
    name: str, path: Path, encoding: str, temporary_directory: Path, transform: Callable[[str], str]
) -> Path:
    """Decompress a text file to a temporary UTF-8 file with `\\n` line endings, and return the new path.

    DuckDB needs this copy, because it supports neither other encodings, mixed line endings nor whitespace-only lines,
    and it interprets a file name as a glob.

    Args:
        name: The file's name in error messages.
        path: The file, optionally compressed with gzip, bzip2 or xz.
        encoding: The encoding of the decompressed content.
        temporary_directory: The directory for the copy.
        transform: Applied to each chunk of complete lines before it is written.
    """
    output_path = temporary_directory / uuid.uuid4().hex
    open_input = _select_opener(path)
    try:
        with open_input(path, "rb") as binary_file:
            prefix = binary_file.read(SIGNATURE_BYTES)
        validate_signature(prefix, name)
        if _BINARY_CONTENT.search(prefix) and not encoding.startswith("utf-32"):
            raise InputError(f"{name}: is in a binary format that is not supported; convert it to CSV or Parquet")
        with (
            open_input(path, "rt", encoding="utf-8-sig" if encoding == "utf-8" else encoding) as input_file,
            output_path.open("w", encoding="utf-8", newline="\n") as output_file,
        ):
            while chunk := input_file.read(_COPY_CHUNK_CHARACTERS) + input_file.readline(MAX_LINE_BYTES):
                # The temporary leading newline lets the pattern match the first line of the chunk.
                output_file.write(transform(_WHITESPACE_ONLY_LINE.sub("\n", "\n" + chunk)[1:]))
    except UnicodeError:
        raise InputError(
            f"{name}: is not {encoding} text; set `encoding` to the one it was saved in, "
            "such as gb18030, windows-1252 or utf-16"
        ) from None
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        if getattr(error, "errno", None):  # A system error, such as a full disk, is not an error in the input.
            raise
        raise InputError(f"{name}: is a truncated or corrupt compressed file; copy or export it again") from None
    return output_path


def stream_file_query(query: str, path: Path, parameters: dict[str, Any]) -> Iterator[pa.RecordBatch]:
    """Yield the result of a DuckDB query on the text file `$path`. Long lines reduce the rows per batch."""
    with path.open("rb") as file:
        sample = file.read(_LINE_LENGTH_SAMPLE_BYTES)
    batch_size = min(MAX_BATCH_ROWS, 1 + _TARGET_BATCH_BYTES * sample.count(b"\n") // max(1, len(sample)))
    with connect_duckdb() as connection:
        yield from connection.sql(query, params={"path": str(path), **parameters}).to_arrow_reader(batch_size)


def describe_duckdb_error(error: Exception, temporary_path: Path) -> str:
    """Return a message for an error of `stream_file_query`, without the path of the temporary copy."""
    message = str(error).splitlines()[0].replace(str(temporary_path), "it")
    if "maximum_object_size" in message:  # DuckDB has no exception class for this limit.
        return f"has an object of over {MAX_LINE_MEGABYTES} MB; write one object for each row, or use Parquet"
    return f"cannot be read ({message}); export it again, as Parquet if you can"


def _select_opener(path: Path) -> Any:
    """Return the `open` function for the file's compression format."""
    with path.open("rb") as file:
        prefix = file.read(SIGNATURE_BYTES)
    return next((opener for signature, opener in _OPENER_BY_SIGNATURE.items() if re.match(signature, prefix)), open)
