"""Caches in the run's `fits` directory, which fine-tuning, `evaluate` and `score` share.

Each file is named by a hash of everything that its content depends on, so a stale file is never found. It also
holds a checksum of its content, and a damaged file is a cache miss.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Self

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file
from scipy import sparse

from autorisk.artifacts.embedder import Embeddings
from autorisk.artifacts.model_artifacts import ModelArtifacts
from autorisk.data.dataset import Dataset
from autorisk.data.event_store import DiskEventStore
from autorisk.estimators.base import Estimator, Matrix
from autorisk.estimators.ensembles import deserialize_estimators, serialize_estimators
from autorisk.estimators.row_views import iter_row_slices
from autorisk.utils.array_io import save_arrays
from autorisk.utils.atomic_io import atomic_write, remove_path
from autorisk.utils.hashing import compute_cache_key, hash_array, hash_json
from autorisk.version import __version__

_CACHE_DIRECTORY = "fits"
_CHECKSUM_KEY = "checksum"
_CACHE_FORMAT = 4  # Part of every key. Increment it when the names of the stored arrays change.


@dataclass(frozen=True)
class EstimatorCacheEntry:
    """The cache file of the fold models of one base estimator, for one target."""

    name: str
    path: Path

    @classmethod
    def from_inputs(
        cls, artifacts: ModelArtifacts, target: str, name: str, x: Matrix, dependencies: Sequence[np.ndarray]
    ) -> Self:
        """Locate the entry of the base estimator `name`, given its features `x` and all its other `dependencies`."""
        arrays = chain(dependencies, _iter_matrix_arrays(x))
        path = _build_cache_path(artifacts, hash_json([target, name]), str(x.shape), arrays)
        return cls(name, path)

    def load(self) -> list[Estimator] | None:
        """Return the cached models, or None on a cache miss."""
        arrays = _read_cache_file(self.path)
        return deserialize_estimators(self.name, arrays) if arrays else None

    def save(self, estimators: list[Estimator]) -> None:
        """Store the models, and evict the previous ones."""
        _replace_cache_file(self.path, serialize_estimators(self.name, estimators))


def load_or_compute_embeddings(artifacts: ModelArtifacts, dataset: Dataset) -> Embeddings:
    """Return the pretrained embeddings of `dataset`. They are cached only if its events are the run's own store."""
    store = dataset.store
    if not isinstance(store, DiskEventStore) or store.directory != artifacts.run_directory.store_directory:
        return artifacts.embedder.embed(dataset)
    key_prefix = f"{artifacts.fingerprint} {store.fingerprint}"
    path = _build_cache_path(artifacts, "vectors", key_prefix, [dataset.user_indices, dataset.samples.cutoff_times])
    if cached := _read_cache_file(path):
        return Embeddings(cached["embeddings"], cached["event_counts"])
    embeddings = artifacts.embedder.embed(dataset)
    with suppress(OSError, SafetensorError):  # The run may be read-only.
        _replace_cache_file(path, {"embeddings": embeddings.vectors, "event_counts": embeddings.event_counts})
    return embeddings


def _build_cache_path(
    artifacts: ModelArtifacts, subdirectory: str, key_prefix: str, arrays: Iterable[np.ndarray]
) -> Path:
    key = compute_cache_key(f"{__version__} {_CACHE_FORMAT} {key_prefix}", arrays)
    return artifacts.path / _CACHE_DIRECTORY / subdirectory / f"{key}.safetensors"


def _replace_cache_file(path: Path, arrays: dict[str, np.ndarray]) -> None:
    """Write `arrays` to `path`, as the only file in its directory."""
    remove_path(path.parent)
    with atomic_write(path) as temporary_path:
        save_arrays(temporary_path, arrays | {_CHECKSUM_KEY: _compute_checksum(arrays)})


def _read_cache_file(path: Path) -> dict[str, np.ndarray] | None:
    """Return the arrays that `_replace_cache_file` wrote, or None if the file is absent or damaged."""
    try:
        arrays = load_file(path)
        checksum = arrays.pop(_CHECKSUM_KEY)
    except OSError, SafetensorError, KeyError:
        return None
    return arrays if np.array_equal(checksum, _compute_checksum(arrays)) else None


def _compute_checksum(arrays: Mapping[str, np.ndarray]) -> np.ndarray:
    digest = hash_json({name: hash_array(arrays[name]) for name in sorted(arrays)})
    return np.frombuffer(digest.encode(), np.uint8)


def _iter_matrix_arrays(x: Matrix) -> Iterator[np.ndarray]:
    if sparse.issparse(x):
        yield from (x.data, x.indices, x.indptr)
    else:
        yield from (x[rows] for rows in iter_row_slices(x))
