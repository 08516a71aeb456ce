"""Validation and writing of the output file of `embed`, `features` and `score`."""

import os
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa

from autorisk.artifacts.run_directory import RunDirectory
from autorisk.config import load_config
from autorisk.config.paths import is_url, resolve_path
from autorisk.data.dataset import DataSelection
from autorisk.errors import InputError
from autorisk.io.readers.discovery import list_partitions
from autorisk.io.writers import write_table
from autorisk.utils.object_storage import is_storage_url, open_output


def validate_output_path(
    output: str | os.PathLike[str],
    suffixes: tuple[str, ...],
    run_directory: RunDirectory,
    selection: DataSelection,
    uses_spark: bool,
) -> None:
    """Raise `InputError` if `output` has the wrong file type, or if writing to it would destroy other data.

    Args:
        output: The output path, or a URL in object storage.
        suffixes: The accepted suffixes. `.pq` is always accepted.
        run_directory: The run, whose training files must not be overwritten.
        selection: The command's input files, which must not be overwritten either.
        uses_spark: Allow `output` to be a directory of previous Spark output.
    """
    if is_url(output) and not is_storage_url(output):
        raise InputError(f"{output}: cannot be written; give a local path, or an s3:// or gs:// URL")
    path = Path(output)
    is_protected_directory = path.is_dir() and not (uses_spark and _is_spark_output(path))
    if is_protected_directory or path.suffix.lower() not in (*suffixes, ".pq"):
        raise InputError(f"{output}: is not the name of a {' or '.join(suffixes)} file; pass one as --out")
    if not (is_url(output) or path.exists()):
        return
    for location in _list_input_locations(run_directory, selection):
        if _contains(os.fspath(output), location):
            raise InputError(f"{output}: is one of the input files; choose another --out")


def write_output(tables: Iterator[pa.Table], output: str | os.PathLike[str]) -> int:
    """Write `tables` to one local file or one object in storage, and return the row count."""
    with open_output(output) as path:
        return write_table(tables, path)


def _contains(output: str, location: str) -> bool:
    """Return whether `output` is the file at `location`, or one of its parent directories."""
    if is_url(output) or is_url(location):
        return f"{location}/".startswith(f"{output.rstrip('/')}/")
    return any(Path(output).samefile(path) for path in [Path(location), *Path(location).parents])


def _is_spark_output(directory: Path) -> bool:
    if not (directory / "_SUCCESS").exists():
        return False
    return all(path.name.startswith(("part-", "_", ".")) for path in directory.iterdir())


def _list_input_locations(run_directory: RunDirectory, selection: DataSelection) -> list[str]:
    configs = [load_config(selection.config)] if selection.config else []
    if run_directory.config_path.exists():
        configs.append(run_directory.read_config())
    tables = [selection.samples, *(selection.sources or {}).values()]
    tables += [file.path for config in configs for file in config.iter_files()]
    locations = []
    for pattern in {resolve_path(table) for table in tables if isinstance(table, str | os.PathLike)}:
        try:
            locations += [partition.location for partition in list_partitions(pattern)]
        except InputError:  # the training files may have been deleted
            continue
    return locations
