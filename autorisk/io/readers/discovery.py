"""Resolution of a config's `path` to files, and detection of each file's format."""

import glob
import os
import re
from collections.abc import Iterator
from enum import StrEnum, auto
from pathlib import Path, PurePath, PurePosixPath
from typing import NamedTuple
from urllib.parse import unquote

from autorisk.config.paths import is_url
from autorisk.errors import InputError
from autorisk.utils.object_storage import fetch_cached, is_storage_url, list_objects


class FileFormat(StrEnum):
    """The storage format at a location."""

    CSV = auto()  # With any delimiter.
    JSON = auto()
    PARQUET = auto()
    WORKBOOK = auto()
    ZIP = auto()
    DATABASE_SERVER = auto()
    SQLITE = auto()
    DUCKDB = auto()
    DELTA = auto()


SQL_FORMATS = (FileFormat.DATABASE_SERVER, FileFormat.SQLITE, FileFormat.DUCKDB)
DATABASE_FORMATS = (*SQL_FORMATS, FileFormat.DELTA)
FILENAME_COLUMN = "filename"  # The virtual column with each file's name.
SIGNATURE_BYTES = 512  # The length of the file prefix that identifies its format.

_DATA_SUFFIXES_PATTERN = r"(?i)(?:\.(?:csv|tsv|txt|dat|json|jsonl|ndjson|parquet|pq|xls[xmb]?|ods|zip|gz|bz2|xz))+$"
_COPY_SUFFIX_PATTERN = r"(?i)(?: ?\(\d+\)|[-_ ]+(?:copy|kopie|copie|copia|副本)(?: ?\(?\d+\)?)?)$"
_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_HIVE_NULL_VALUE = "__HIVE_DEFAULT_PARTITION__"
_DELTA_PART_MESSAGE = "is a Delta table; give this directory as `path`, and select rows with `where`"
_UNSUPPORTED_TABLE_MESSAGE = (
    "which is not supported, and its files include deleted rows; export it as Parquet, or pass it as a Spark DataFrame"
)
_FORMAT_BY_SUFFIX = {
    ".parquet": FileFormat.PARQUET,
    ".json": FileFormat.JSON,
    ".jsonl": FileFormat.JSON,
    ".ndjson": FileFormat.JSON,
}
_FORMAT_BY_SIGNATURE = {
    rb"PAR1": FileFormat.PARQUET,
    rb"SQLite format 3\0": FileFormat.SQLITE,
    rb"(?s).{8}DUCK.{2}\0\0": FileFormat.DUCKDB,
    rb"\xd0\xcf\x11\xe0": FileFormat.WORKBOOK,
    rb'(?:\xef\xbb\xbf)?\s*(?:\[\s*)?\{\s*"': FileFormat.JSON,
    rb"PK\x03\x04|PK\x05\x06": FileFormat.ZIP,
}
_UNSUPPORTED_FORMAT_BY_SIGNATURE = {
    rb"(?is)(?:\xef\xbb\xbf)?\s*<(?:!doctype html|html|table)": "HTML",
    rb"(?:\xef\xbb\xbf)?\s*(?:OFXHEADER|<OFX>)": "OFX",
    rb"(?:\xef\xbb\xbf)?\s*<(?:\?xml|[\w:]+(?: [\w:]+=|>\s*<))": "XML",
    rb"%PDF": "PDF",
    rb"ORC[^\x20-\x7e]": "ORC",
    rb"Obj\x01": "Avro",
    rb"ARROW1\0|FEA1\0": "Arrow IPC (Feather)",
    rb"\x28\xb5\x2f\xfd": "Zstandard",
    rb"7z\xbc\xaf": "7-Zip",
    rb"Rar!\x1a": "RAR",
    rb"(?s).{257}ustar[\0 ]": "tar",
    rb"\0{12}\xc2\xea\x81\x60|HEADER RECORD\*{7}": "SAS",
    rb"\$FL[23]@": "SPSS",
    rb"\x89HDF": "HDF5",
    rb"\x80[\x02-\x05]": "pickle",
    rb"(?s).{4}Standard (?:Jet|ACE) DB": "Access",
    rb"PGDMP": "a PostgreSQL dump",
}


class FilePartition(NamedTuple):
    """One file of a table, the directory of a Delta table, or the URL of a database."""

    location: str  # A local path, or a URL.
    partition_values: dict[str, str | None]  # From Hive-style directories such as `month=7/`.
    object_size_bytes: int = 0  # Of a file in object storage.

    @property
    def path(self) -> Path:
        """The local path. A partition in object storage is downloaded."""
        return get_local_path(self.location)

    @property
    def size_bytes(self) -> int:
        """The size of a file, or 0 for a directory or a database server."""
        return os.path.getsize(self.location) if os.path.isfile(self.location) else self.object_size_bytes


def get_local_path(location: str) -> Path:
    """Return the path of a local file or directory, or that of a downloaded copy for a URL of object storage."""
    return fetch_cached(location) if is_storage_url(location) else Path(location)


def is_database_url(location: object) -> bool:
    """Return whether `location` is a URL other than one of object storage."""
    return is_url(location) and not is_storage_url(location)


def list_partitions(pattern: str) -> list[FilePartition]:
    """Return the partitions of a table, sorted by path.

    Args:
        pattern: A file, a directory to search recursively, a glob, or a database URL. The first three may be in
            object storage.

    Raises:
        InputError: If no file matches, or the files are internal to a Delta, Iceberg or Hudi table.
    """
    if is_storage_url(pattern):
        return _list_storage_partitions(pattern)
    root = Path(pattern)
    if is_url(pattern) or root.is_file():
        return [FilePartition(pattern, {})]
    while not root.exists():  # The existing prefix is literal, even if it contains glob characters.
        root = root.parent
    relative_pattern = Path(pattern).relative_to(root)
    matches = [root]
    if relative_pattern.parts:
        matches = [root / name for name in glob.glob(str(relative_pattern), root_dir=root, recursive=True)]
    paths = {path for match in matches if not _is_auxiliary(match.relative_to(root)) for path in _walk_files(match, ())}
    if not paths:
        raise InputError(f"{pattern}: no such file; correct `path`, which is relative to the config file")
    for directory in {parent for path in paths for parent in path.parents}:
        _validate_not_lakehouse_table(directory)
    # A symlink such as `latest` may lead to files that also match directly. The direct path sorts last, and wins.
    path_by_target = {path.resolve(): path for path in sorted(paths, key=lambda path: (path.resolve() == path, path))}
    return [
        FilePartition(str(path), _parse_partition_values(path.relative_to(root)))
        for path in sorted(path_by_target.values())
    ]


def detect_format(location: str, name: str | None = None) -> FileFormat:
    """Detect a format from the file's signature, or else from its suffix.

    Args:
        location: The location of a `FilePartition`.
        name: The original name of a file that was extracted from a zip archive. By default, `location`.

    Raises:
        InputError: If the signature is that of an unsupported format.
    """
    if is_database_url(location):
        return FileFormat.DATABASE_SERVER
    path = get_local_path(location)
    if path.is_dir():
        return FileFormat.DELTA
    with path.open("rb") as file:
        prefix = file.read(SIGNATURE_BYTES)
    name = name or location
    validate_signature(prefix, name)
    suffix = Path(re.sub(r"\.(?:gz|bz2|xz)$", "", name.lower())).suffix
    for signature, file_format in _FORMAT_BY_SIGNATURE.items():
        if re.match(signature, prefix):
            is_zipped_workbook = file_format == FileFormat.ZIP and suffix in _WORKBOOK_SUFFIXES
            return FileFormat.WORKBOOK if is_zipped_workbook else file_format
    return _FORMAT_BY_SUFFIX.get(suffix, FileFormat.CSV)


def validate_signature(prefix: bytes, name: str) -> None:
    """Raise `InputError` if the file `name`, which starts with `prefix`, has a known but unsupported format."""
    for signature, format_name in _UNSUPPORTED_FORMAT_BY_SIGNATURE.items():
        if re.match(signature, prefix):
            raise InputError(
                f"{name}: is {format_name}, which is not supported; convert it to CSV, Parquet or JSON Lines"
            )


def extract_path_columns(path: str, file_pattern: str | None) -> dict[str, str | None]:
    """Return the virtual columns of a file: `filename`, and the value of each `{column}` in `file_pattern`."""
    columns: dict[str, str | None] = {FILENAME_COLUMN: re.sub(_DATA_SUFFIXES_PATTERN, "", Path(path).name)}
    if not file_pattern:
        return columns
    tokens = re.split(r"\{([^{}]+)\}", file_pattern)  # Alternating globs and column names.
    glob_patterns = [re.escape(token).replace(r"\*", "[^/]*") for token in tokens[::2]]
    match = re.search(f"(?:^|/){'([^/]+?)'.join(glob_patterns)}$", Path(path).as_posix())
    if not match:
        raise InputError(f"{path}: does not match `file_pattern` {file_pattern!r}; correct that, or narrow `path`")
    return columns | dict(zip(tokens[1::2], match.groups(), strict=True))


def strip_copy_suffix(path: str) -> str:
    """Return the stem that `tx.csv`, `tx (1).csv`, `tx - Copy.csv` and `tx.csv.gz` have in common."""
    return re.sub(_COPY_SUFFIX_PATTERN, "", re.sub(_DATA_SUFFIXES_PATTERN, "", path))


def _list_storage_partitions(url: str) -> list[FilePartition]:
    """Return the partitions at a URL of object storage, by the same rules as for a local path."""
    root_url = re.sub(r"(?<!:/)/[^/]*[*?\[].*", "", url).rstrip("/")  # The segments before the first glob.
    relative_pattern = url.removeprefix(root_url).strip("/") or "*"
    sizes = list_objects(root_url)
    if "" in sizes:
        return [FilePartition(root_url, {}, sizes[""])]
    keys = list(map(PurePosixPath, sizes))
    delta_directories = {parent.parent for key in keys for parent in key.parents if parent.name == "_delta_log"}
    partitions = {}
    for key in keys:
        if key.match("metadata/*.metadata.json*") or ".hoodie" in key.parts:
            raise InputError(f"{root_url}: holds an Iceberg or Hudi table, {_UNSUPPORTED_TABLE_MESSAGE}")
        table_key = next((parent for parent in key.parents if parent in delta_directories), key)
        is_match = any(path.full_match(relative_pattern) for path in [key, *key.parents[:-1]])
        if not is_match or _is_auxiliary(key) or not sizes[str(key)]:
            continue
        location = "/".join([root_url, *table_key.parts])
        is_table_match = any(path.full_match(relative_pattern) for path in [table_key, *table_key.parents[:-1]])
        if not (is_table_match if table_key.parts else url.rstrip("/") == root_url):
            raise InputError(f"{location}: {_DELTA_PART_MESSAGE}")
        partitions[table_key] = FilePartition(
            location, _parse_partition_values(table_key), sizes.get(str(table_key), 0)
        )
    if not partitions:
        raise InputError(f"{url}: no such object; correct `path`")
    return [partitions[key] for key in sorted(partitions)]


def _walk_files(path: Path, resolved_ancestors: tuple[Path, ...]) -> Iterator[Path]:
    """Yield the files and Delta tables at or under `path`. Symlinks are followed, unless they form a cycle."""
    if not path.exists():
        raise InputError(f"{path}: is a broken symbolic link; repair it or remove it")
    if not path.is_dir():
        if path.is_file() and path.stat().st_size:  # Distributed writers leave empty files.
            yield path
    elif _is_delta_table(path):
        yield path
    elif path.resolve() not in resolved_ancestors:
        for child in path.iterdir():
            if not _is_auxiliary(Path(child.name)):
                yield from _walk_files(child, (*resolved_ancestors, path.resolve()))


def _is_auxiliary(relative_path: PurePath) -> bool:
    """Return whether a path is a by-product of a writer, such as _SUCCESS, a checksum or an Excel lock file."""
    return any(name.startswith(("_", ".", "~$")) and "=" not in name for name in relative_path.parts)


def _is_delta_table(directory: Path) -> bool:
    return (directory / "_delta_log").is_dir()


def _validate_not_lakehouse_table(directory: Path) -> None:
    """Reject direct access to the data files of a table format, since they include updated and deleted rows."""
    if _is_delta_table(directory):
        raise InputError(f"{directory}: {_DELTA_PART_MESSAGE}")
    if any((directory / "metadata").glob("*.metadata.json*")):
        description = "an Iceberg table"
    elif (directory / ".hoodie").is_dir():
        description = "a Hudi table"
    else:
        return
    raise InputError(f"{directory}: is {description}, {_UNSUPPORTED_TABLE_MESSAGE}")


def _parse_partition_values(relative_path: PurePath) -> dict[str, str | None]:
    pairs = [directory.split("=", 1) for directory in relative_path.parts[:-1] if "=" in directory]
    return {unquote(key): None if value == _HIVE_NULL_VALUE else unquote(value) for key, value in pairs}
