"""The interface through which scoring and search obtain embeddings, and its PyTorch implementation."""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

import numpy as np
import pyarrow as pa

from autorisk.data.dataset import Dataset
from autorisk.errors import InputError
lazy from autorisk.model.embedding_model import EmbeddingModel
lazy from autorisk.model.inference import compute_embeddings

_PRECISIONS = ("fp32", "bf16")


class Embeddings(NamedTuple):
    """The output of an `Embedder`.

    Attributes:
        vectors: float32, shape [sample_count, width].
        event_counts: The number of events that each sample saw, shape [sample_count].
    """

    vectors: np.ndarray
    event_counts: np.ndarray


class Embedder(Protocol):
    """Computes an embedding for each sample of a dataset."""

    def embed(self, dataset: Dataset, precision: str = "fp32") -> Embeddings:
        """Return the embeddings in sample order. `precision` is that of the computation: "fp32" or "bf16"."""


class TorchEmbedder:
    """An `Embedder` that runs `model` on the device that it is on."""

    def __init__(self, model: EmbeddingModel) -> None:
        self.model = model

    def embed(self, dataset: Dataset, precision: str = "fp32") -> Embeddings:
        """Return the embeddings in sample order. `precision` is that of the computation: "fp32" or "bf16"."""
        if precision not in _PRECISIONS:
            raise InputError(f"precision: found {precision!r}; use fp32 or bf16")
        vectors, event_counts = compute_embeddings(
            self.model, dataset.store, dataset.user_indices, dataset.samples.cutoff_times, precision
        )
        return Embeddings(vectors, event_counts)


def iter_embedding_tables(embedder: Embedder, dataset: Dataset, precision: str = "fp32") -> Iterator[pa.Table]:
    """Yield the output of `autorisk embed` in chunks: the key columns of each sample, `events` and `vector`."""

    def compute_table(sample_indices: np.ndarray) -> pa.Table:
        chunk = dataset.select(sample_indices)
        vectors, event_counts = embedder.embed(chunk, precision)
        offsets = np.arange(len(vectors) + 1, dtype=np.int32) * vectors.shape[1]
        vector_column = pa.ListArray.from_arrays(offsets, vectors.ravel())
        return pa.table(chunk.samples.get_key_columns() | {"events": event_counts, "vector": vector_column})

    return dataset.map_chunks(compute_table)
