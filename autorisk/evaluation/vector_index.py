"""An on-disk index of user embeddings, searched by cosine similarity."""

import logging
import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from autorisk.artifacts.model_artifacts import ModelArtifacts
from autorisk.data.build import compute_sources_fingerprint, compute_split_fingerprint
from autorisk.data.dataset import Dataset
from autorisk.data.samples import SampleKeys
from autorisk.evaluation.faiss_process import NORMS_FILE, UNIT_VECTORS_FILE, IvfIndexClient
from autorisk.utils.array_io import append_array, memory_map_array
from autorisk.utils.atomic_io import atomic_write
from autorisk.utils.ragged import find_group_starts
from autorisk.utils.serialization import read_json, write_json
from autorisk.version import __version__

MAX_EXACT_SEARCH_ELEMENTS = 25_000_000  # Vector count times width. A scan of this size takes milliseconds.
_SIMILARITY_CHUNK_SIZE = 2**23
_TIE_TOLERANCE = 1e-6
_TUNING_K = 10
_TUNING_MIN_RECALL = 0.98
_TUNING_QUERY_COUNT = 200  # Of each type: neighbors and analogies.
_TUNING_CANDIDATE_COUNTS = [100 * 2**exponent for exponent in range(9)]
_RERANK_COST = 100  # Reranking one vector exactly costs about as much as scanning this many quantized codes.
_SEARCH_FILE = "search.json"
_SEARCH_PARAMETERS_KEY = "depth"
_CACHE_KEY_FILE = "made_from.json"

logger = logging.getLogger(__name__)


class SearchParameters(NamedTuple):
    """The trade-off between recall and speed in approximate search."""

    probe_count: int  # The number of inverted lists to scan (`nprobe` in FAISS).
    candidate_count: int  # The number of results that are then reranked exactly.


def normalize_vectors(vectors: np.ndarray) -> np.ndarray:
    """Scale the last axis to unit L2 norm, as float32. A zero vector stays zero, so its similarities are 0."""
    norms = np.linalg.norm(vectors, axis=-1, keepdims=True)
    return (vectors / np.where(norms > 0, norms, 1)).astype(np.float32, copy=False)


def search_exact(unit_vectors: np.ndarray, queries: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    """Find each query's nearest neighbors by brute force, in bounded memory.

    Args:
        unit_vectors: Normalized vectors, shape [vector_count, width].
        queries: Shape [query_count, width], of any norm.
        k: The maximum number of results for each query.

    Returns:
        Indices and cosine similarities, each of shape [query_count, min(k, vector_count)], most similar first.
    """
    queries = normalize_vectors(queries)
    chunk_size = max(1, _SIMILARITY_CHUNK_SIZE // len(queries))
    index_chunks = []
    similarity_chunks = []
    for start in range(0, len(unit_vectors), chunk_size):
        similarities = queries @ unit_vectors[start : start + chunk_size].T
        chunk_k = min(k, similarities.shape[1])
        top_indices = np.argpartition(similarities, -chunk_k, axis=1)[:, -chunk_k:]
        index_chunks.append(start + top_indices)
        similarity_chunks.append(np.take_along_axis(similarities, top_indices, axis=1))
    indices = np.hstack(index_chunks)
    similarities = np.hstack(similarity_chunks)
    order = np.lexsort((indices, -similarities))[:, :k]
    return np.take_along_axis(indices, order, axis=1), np.take_along_axis(similarities, order, axis=1)


def compute_recall(similarities: np.ndarray, exact_similarities: np.ndarray) -> float:
    """Return one query's recall from the descending similarities of its results. Tied vectors are interchangeable."""
    return np.count_nonzero(similarities >= exact_similarities[-1] - _TIE_TOLERANCE) / len(exact_similarities)


class VectorIndex:
    """Memory-mapped vectors. A small index is searched exactly, and a large one by FAISS with exact reranking.

    Attributes:
        unit_vectors: The normalized vectors, shape [vector_count, width].
        norms: Their original L2 norms, shape [vector_count].
        search_parameters: The tuned parameters of approximate search, or None for exact search.
    """

    def __init__(self, directory: Path) -> None:
        self.unit_vectors = memory_map_array(directory / UNIT_VECTORS_FILE)
        self.norms = memory_map_array(directory / NORMS_FILE)
        self.search_parameters: SearchParameters | None = None
        stored_parameters = read_json(directory / _SEARCH_FILE)[_SEARCH_PARAMETERS_KEY]
        if stored_parameters:
            self.search_parameters = SearchParameters(*stored_parameters)
            self._ivf_index = IvfIndexClient(directory)

    @classmethod
    def build(cls, chunks: Iterable[np.ndarray], directory: Path) -> Self:
        """Index `chunks`, each of shape [chunk_size, width], in `directory`, which must not exist."""
        directory.mkdir()
        for chunk in chunks:
            append_array(directory / UNIT_VECTORS_FILE, normalize_vectors(chunk))
            append_array(directory / NORMS_FILE, np.linalg.norm(chunk, axis=1))
        write_json(directory / _SEARCH_FILE, {_SEARCH_PARAMETERS_KEY: None})
        index = cls(directory)
        nonzero_indices = np.flatnonzero(index.norms)
        if len(nonzero_indices) * index.unit_vectors.shape[1] > MAX_EXACT_SEARCH_ELEMENTS:
            logger.info("Building an approximate index of %s vectors", f"{len(index.unit_vectors):,}")
            index._ivf_index = IvfIndexClient.build(directory)
            index.search_parameters = index._tune_parameters(nonzero_indices)
            write_json(directory / _SEARCH_FILE, {_SEARCH_PARAMETERS_KEY: index.search_parameters})
        return index

    def get_vectors(self, indices: Sequence[int] | np.ndarray) -> np.ndarray:
        """Return the vectors at `indices` with their original norms."""
        return self.unit_vectors[indices] * self.norms[indices, None]

    def search(self, query: np.ndarray, k: int, excluded_indices: Sequence[int] = ()) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices and cosine similarities of at most `k` neighbors of `query`, most similar first."""
        result_count = min(k + len(excluded_indices), len(self.unit_vectors))
        indices = similarities = np.empty(0)
        if self.search_parameters:
            # The parameters are tuned for `_TUNING_K` results, so they grow in proportion to a larger `k`.
            scale = math.ceil(min(k, result_count) / _TUNING_K)
            parameters = SearchParameters(*(scale * value for value in self.search_parameters))
            indices, similarities = self._search_approximate(query, parameters, result_count)
        if len(indices) < result_count:
            [indices], [similarities] = search_exact(self.unit_vectors, query[None], result_count)
        positions = np.flatnonzero(~np.isin(indices, excluded_indices))[:k]
        return indices[positions], similarities[positions].clip(-1, 1)

    def _search_approximate(
        self, query: np.ndarray, parameters: SearchParameters, k: int
    ) -> tuple[np.ndarray, np.ndarray]:
        query = normalize_vectors(query)
        candidate_count = min(parameters.candidate_count, len(self.unit_vectors))
        candidates = np.sort(self._ivf_index.search(query, parameters.probe_count, candidate_count))
        # Not `@`: the threads of BLAS would compete with those of FAISS.
        similarities = np.einsum("ij,j->i", self.unit_vectors[candidates], query)
        order = np.argsort(-similarities, kind="stable")[:k]
        return candidates[order], similarities[order]

    def _tune_parameters(self, nonzero_indices: np.ndarray) -> SearchParameters | None:
        """Return the cheapest parameters that reach the recall target on both neighbor and analogy queries, if any."""
        a, b, d = np.random.default_rng(0).choice(nonzero_indices, (3, _TUNING_QUERY_COUNT))
        analogy_queries = self.get_vectors(a) - self.get_vectors(b) + self.get_vectors(d)
        queries = np.concatenate([self.get_vectors(d), analogy_queries])
        excluded_indices = np.concatenate([np.stack([d, d, d], axis=1), np.stack([a, b, d], axis=1)])
        result_count = _TUNING_K + excluded_indices.shape[1]

        def drop_excluded(query_index: int, indices: np.ndarray, similarities: np.ndarray) -> np.ndarray:
            return similarities[~np.isin(indices, excluded_indices[query_index])][:_TUNING_K]

        exact_results = zip(*search_exact(self.unit_vectors, queries, result_count), strict=True)
        exact_similarities = [drop_excluded(query_index, *result) for query_index, result in enumerate(exact_results)]

        def has_target_recall(parameters: SearchParameters) -> bool:
            max_total_error = (1 - _TUNING_MIN_RECALL) * _TUNING_QUERY_COUNT
            total_errors = [0.0, 0.0]  # Of the neighbor queries, and of the analogy queries.
            for query_index in reversed(range(len(queries))):  # Analogies first, because they fail sooner.
                result = self._search_approximate(queries[query_index], parameters, result_count)
                recall = compute_recall(drop_excluded(query_index, *result), exact_similarities[query_index])
                total_errors[query_index // _TUNING_QUERY_COUNT] += 1 - recall
                if max(total_errors) > max_total_error:
                    return False
            return True

        list_count = self._ivf_index.list_count

        def estimate_cost(parameters: SearchParameters) -> float:
            scanned_code_count = parameters.probe_count * len(nonzero_indices) / list_count
            return scanned_code_count + _RERANK_COST * parameters.candidate_count

        grid = [
            SearchParameters(max(1, list_count >> exponent), candidate_count)
            for exponent in range(8)
            for candidate_count in _TUNING_CANDIDATE_COUNTS
        ]
        return next(filter(has_target_recall, sorted(grid, key=estimate_cost)), None)


def find_latest_sample_indices(samples: SampleKeys) -> np.ndarray:
    """Return the index of each user's latest sample, ascending. Among equal cutoffs, the last row is used."""
    user_indices = samples.user_ids.dictionary_encode().indices.to_numpy()
    order = np.lexsort((samples.cutoff_times, user_indices))[::-1]
    return np.sort(order[find_group_starts(user_indices[order])])


def load_or_build_index(artifacts: ModelArtifacts, dataset: Dataset) -> VectorIndex:
    """Return the index of the embeddings of `dataset`, which has one sample for each user.

    The index is cached in the run directory, and rebuilt if the model, the events or the samples have changed.
    """
    directory = artifacts.path / "index"
    cache_key = {
        "autorisk": __version__,
        "model": artifacts.fingerprint,
        "sources": compute_sources_fingerprint(dataset.config),
        "samples": compute_split_fingerprint(dataset.config),
    }
    with suppress(OSError, ValueError, EOFError, RuntimeError):  # Absent, or corrupted by an interrupted copy.
        if read_json(directory / _CACHE_KEY_FILE) == cache_key:
            return VectorIndex(directory)
    logger.info("Embedding %s users; later commands reuse their vectors", f"{len(dataset.samples):,}")
    with artifacts.run_directory.lock(), atomic_write(directory) as temporary_directory:
        chunks = (artifacts.embedder.embed(dataset.select(rows)).vectors for rows in dataset.get_chunk_slices())
        VectorIndex.build(chunks, temporary_directory)
        write_json(temporary_directory / _CACHE_KEY_FILE, cache_key)
    return VectorIndex(directory)
