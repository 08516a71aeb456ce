"""Writing of a DataFrame as a directory of part files, which the driver verifies.

Executors use the same writer as a local command, so the formats are identical, and object storage needs no Hadoop
connector.
"""

import os
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import pyarrow as pa
from pyarrow.fs import FileSelector, FileSystem, LocalFileSystem
from pyspark import TaskContext
from pyspark.sql import DataFrame

from autorisk.errors import InputError
from autorisk.io.writers import write_table
from autorisk.spark.shards import coalesce_batches
from autorisk.utils.atomic_io import atomic_write
from autorisk.utils.object_storage import get_filesystem, is_storage_url, open_output

_SUCCESS_FILE = "_SUCCESS"


def write_part_files(frame: DataFrame, schema: pa.Schema, output: str) -> None:
    """Write one file for each non-empty partition of `frame`, and replace any previous Spark output.

    Args:
        frame: The rows. The files' names sort in the order of its partitions.
        schema: The Arrow schema of the files.
        output: A directory or a prefix in object storage. Its suffix selects the format.

    Raises:
        InputError: If the driver cannot read back what the executors wrote, or if the prefix holds other objects.
    """
    suffix = Path(output).suffix
    if not is_storage_url(output):
        with atomic_write(Path(output).absolute()) as temporary_directory:
            temporary_directory.mkdir()
            sizes = _write_on_executors(frame, schema, str(temporary_directory), suffix)
            _commit_parts(LocalFileSystem(), str(temporary_directory), sizes, output)
        return

    filesystem, prefix = get_filesystem(output)
    previous_files = filesystem.get_file_info(FileSelector(prefix, allow_not_found=True))
    if not all(file.is_file and file.base_name.startswith(("part-", "_", ".")) for file in previous_files):
        raise InputError(f"{output}: holds objects that are not Spark output; choose another --out")
    # Object storage has no atomic rename. Without the marker, a reader knows that the prefix is incomplete.
    for file in sorted(previous_files, key=lambda file: file.base_name != _SUCCESS_FILE):
        filesystem.delete_file(file.path)
    _commit_parts(filesystem, prefix, _write_on_executors(frame, schema, output, suffix), output)


def _write_on_executors(frame: DataFrame, schema: pa.Schema, directory: str, suffix: str) -> dict[str, int]:
    """Return the size in bytes of each file that the executors wrote, by name."""

    def write_partition(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        context = TaskContext.get()
        assert context
        tables = (pa.table(batch.columns, schema.names).cast(schema) for batch in coalesce_batches(batches))
        first_table = next(tables, None)
        if first_table is None:
            return
        filename = f"part-{context.partitionId():05d}{suffix}"
        with open_output(os.path.join(directory, filename)) as path:
            write_table(chain([first_table], tables), path)
            size = path.stat().st_size
        yield pa.record_batch({"filename": [filename], "size": [size]})

    # `mapInArrow` would resolve a dotted name as a nested field.
    frame = frame.toDF(*(f"column_{index}" for index in range(len(schema))))
    rows = frame.mapInArrow(write_partition, "filename string, size long").collect()
    return {row["filename"]: row["size"] for row in rows}


def _commit_parts(filesystem: FileSystem, directory: str, expected_sizes: dict[str, int], output: str) -> None:
    """Verify that the driver sees every part file in full, and write the marker of a complete output."""
    sizes = {file.base_name: file.size for file in filesystem.get_file_info(FileSelector(directory, True))}
    missing_count = sum(sizes.get(filename) != size for filename, size in expected_sizes.items())
    if missing_count:
        raise InputError(
            f"{output}: the driver cannot read {missing_count} of the {len(expected_sizes)} files that the executors "
            "wrote; give a path on a file system that they share, or an s3:// or gs:// URL"
        )
    filesystem.open_output_stream(f"{directory.rstrip('/')}/{_SUCCESS_FILE}").close()
