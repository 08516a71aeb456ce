"""Pretrained text vectors in the event store. Each unique input of the text encoder is computed once."""

from hashlib import blake2b
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.lib.format import open_memmap
lazy from rich.console import Console
lazy from rich.progress import Progress

from autorisk.batch import ArrayCodes
from autorisk.plugins import Vectorizer
from autorisk.utils.array_io import memory_map_array

_COPY_CHUNK_SIZE = 16_384  # rows
_KEY_SIZE_BYTES = 16
_MIN_TEXTS_FOR_PROGRESS_BAR = 1000


def write_text_vectors(
    directory: Path, field_index: int, vectorizer: Vectorizer, column: pa.ChunkedArray, cache_directory: Path | None
) -> None:
    """Write the vectors of a field's unique texts, their hashes, and each event's row among them.

    Args:
        directory: The source's directory in the store that is being built.
        field_index: The field's position in the source.
        vectorizer: The field's vectorizer.
        column: The text of each event.
        cache_directory: The same source's directory in a store with the same schema, whose vectors are reused.
    """
    prefix = f"codes{field_index}"
    texts, event_rows = _factorize_texts(vectorizer, column)
    np.save(directory / f"{prefix}_rows.npy", event_rows)
    digests = (blake2b(text.encode(), digest_size=_KEY_SIZE_BYTES).digest() for text in texts)
    key_bytes = np.frombuffer(b"".join(digests), np.uint8)
    np.save(directory / f"{prefix}_keys.npy", key_bytes)

    vectors = open_memmap(directory / f"{prefix}_vectors.npy", "w+", np.float32, (len(texts), vectorizer.width + 1))
    is_missing = np.ones(len(texts), bool)
    if cache_directory:
        cached_keys = _to_key_array(memory_map_array(cache_directory / f"{prefix}_keys.npy"))
        cached_vectors = memory_map_array(cache_directory / f"{prefix}_vectors.npy")
        output_rows = pc.index_in(cached_keys, _to_key_array(key_bytes)).fill_null(-1).to_numpy()
        cache_hits = np.flatnonzero(output_rows >= 0)
        for start in range(0, len(cache_hits), _COPY_CHUNK_SIZE):
            cached_rows = cache_hits[start : start + _COPY_CHUNK_SIZE]
            vectors[output_rows[cached_rows]] = cached_vectors[cached_rows]
        is_missing[output_rows[cache_hits]] = False

    missing_rows = np.flatnonzero(is_missing)
    is_quick = len(missing_rows) < _MIN_TEXTS_FOR_PROGRESS_BAR
    with Progress(console=Console(stderr=True), disable=is_quick, refresh_per_second=2) as progress:
        task = progress.add_task(f"Encoding {len(missing_rows):,} texts", total=len(missing_rows))
        for indices, batch_vectors in vectorizer.compute_vectors([texts[row] for row in missing_rows]):
            vectors[missing_rows[indices]] = batch_vectors
            progress.advance(task, len(indices))
    vectors.flush()


def add_text_vectors(codes: ArrayCodes, vectorizer: Vectorizer, column: pa.ChunkedArray) -> ArrayCodes:
    """Return `codes` with the vectors of the texts in `column`, for a store in memory."""
    texts, event_rows = _factorize_texts(vectorizer, column)
    vectors = np.empty((len(texts), vectorizer.width + 1), np.float32)
    for indices, batch_vectors in vectorizer.compute_vectors(texts):
        vectors[indices] = batch_vectors
    return codes._replace(rows=event_rows, vectors=vectors)


def _factorize_texts(vectorizer: Vectorizer, column: pa.ChunkedArray) -> tuple[list[str], np.ndarray]:
    """Return the unique preprocessed texts, and the index of each event's text among them."""
    column = column.cast(pa.large_string()).fill_null("")
    unique_values = pc.unique(column)
    index_by_text: dict[str, int] = {}
    text_indices = [
        index_by_text.setdefault(text, len(index_by_text)) for text in vectorizer.preprocess_values(unique_values)
    ]
    return list(index_by_text), np.array(text_indices, np.int32)[pc.index_in(column, unique_values).to_numpy()]


def _to_key_array(key_bytes: np.ndarray) -> pa.Array:
    key_count = len(key_bytes) // _KEY_SIZE_BYTES
    return pa.Array.from_buffers(pa.binary(_KEY_SIZE_BYTES), key_count, [None, pa.py_buffer(key_bytes)])
