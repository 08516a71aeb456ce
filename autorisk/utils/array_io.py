"""Writing NumPy arrays and Arrow tables to disk, and reading them through memory maps."""

import os
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.lib import format as npy
from safetensors.numpy import save

from autorisk.utils.ragged import compute_offsets

# Up to this many copied rows per requested row, concatenating chunks is faster than grouping the indices by chunk.
_MAX_COPY_RATIO = 8


def append_array(path: Path, chunk: np.ndarray) -> int:
    """Append `chunk` along axis 0 to a .npy file, creating it if necessary, and return the new length.

    NumPy pads the header so that it can be rewritten in place with a larger shape.
    """
    if not path.exists():
        np.save(path, np.ascontiguousarray(chunk))
        return len(chunk)
    with path.open("r+b") as file:
        npy.read_magic(file)
        shape, _, dtype = npy.read_array_header_1_0(file)
        new_shape = (shape[0] + len(chunk), *shape[1:])
        header = {"descr": npy.dtype_to_descr(dtype), "fortran_order": False, "shape": new_shape}
        file.seek(0)
        npy.write_array_header_1_0(file, header)
        file.seek(0, os.SEEK_END)
        file.write(np.ascontiguousarray(chunk, dtype).data)
    return new_shape[0]


def save_arrays(path: Path, arrays: dict[str, np.ndarray], metadata: dict[str, str] | None = None) -> None:
    """Write a safetensors file. Unlike `safetensors.numpy.save_file`, this raises `OSError` when the disk is full."""
    path.write_bytes(save({name: np.ascontiguousarray(array) for name, array in arrays.items()}, metadata))


def memory_map_array(path: Path) -> np.ndarray:
    """Return a read-only, memory-mapped view of a .npy file."""
    return np.asarray(np.load(path, mmap_mode="r"))


def write_record_batches(path: Path, schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> None:
    """Write `batches` as an Arrow IPC file."""
    with pa.OSFile(str(path), "wb") as file, pa.ipc.new_file(file, schema) as writer:
        for batch in batches:
            writer.write_batch(batch)


def memory_map_table(path: Path) -> pa.Table:
    """Return a memory-mapped view of an Arrow IPC file."""
    return pa.ipc.open_file(pa.memory_map(str(path))).read_all()


def take_rows(column: pa.ChunkedArray, row_indices: np.ndarray) -> pa.Array:
    """Return the values at `row_indices`, in that order. `ChunkedArray.take` would first copy the entire column."""
    if column.num_chunks == 1:
        return column.chunk(0).take(row_indices)
    if not len(row_indices):
        return pa.chunked_array([], column.type).combine_chunks()

    first_index = row_indices.min()
    covering_slice = column[first_index : row_indices.max() + 1]
    if covering_slice.num_chunks == 1:
        return covering_slice.chunk(0).take(row_indices - first_index)
    if len(covering_slice) <= _MAX_COPY_RATIO * len(row_indices):
        return covering_slice.combine_chunks().take(row_indices - first_index)

    chunk_starts = compute_offsets(np.array([len(chunk) for chunk in column.chunks], np.int64))
    chunk_indices = np.searchsorted(chunk_starts, row_indices, "right") - 1
    order = np.argsort(chunk_indices, kind="stable")
    values_by_chunk = []
    for positions in np.split(order, np.flatnonzero(np.diff(chunk_indices[order])) + 1):
        chunk_index = chunk_indices[positions[0]]
        values_by_chunk.append(column.chunk(chunk_index).take(row_indices[positions] - chunk_starts[chunk_index]))
    inverse_order = np.argsort(order, kind="stable")
    return pa.chunked_array(values_by_chunk, column.type).take(inverse_order).combine_chunks()
