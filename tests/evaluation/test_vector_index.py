import importlib
import sys

import numpy as np
import pytest

from autorisk.evaluation import vector_index
from autorisk.evaluation.vector_index import VectorIndex, normalize_vectors, search_exact


@pytest.mark.integration
@pytest.mark.parametrize("cluster_count", [40, 1])
def test_approximate_search_matches_exact_search(tmp_path, monkeypatch, cluster_count):
    importlib.import_module("torch")  # As in the `similar` command. Its OpenMP runtime conflicts with FAISS's on macOS.
    monkeypatch.setattr(vector_index, "MAX_EXACT_SEARCH_ELEMENTS", 0)
    rng = np.random.default_rng(3)
    centroids = 3 * rng.normal(size=(cluster_count, 30))
    vectors = np.float32(centroids[rng.integers(cluster_count, size=4000)])
    vectors += rng.normal(size=vectors.shape)
    vectors[:100] = 0
    VectorIndex.build(np.array_split(vectors, 3), tmp_path / "index")
    index = VectorIndex(tmp_path / "index")
    assert index.search_parameters.candidate_count < 1000

    recalls = []
    for a, b, d in rng.integers(100, len(vectors), size=(100, 3)):
        query = vectors[a] - vectors[b] + vectors[d]
        expected = vectors @ query / np.linalg.norm(query) / np.linalg.norm(vectors, axis=1).clip(1e-30)
        indices, similarities = index.search(query, 10, excluded_indices=[a, b, d])
        np.testing.assert_allclose(similarities, expected[indices], atol=1e-5)
        expected[[a, b, d]] = -np.inf
        recalls.append(np.isin(np.argsort(-expected)[:10], indices).mean())
    assert np.mean(recalls) >= 0.95

    all_indices, _ = index.search(vectors[-1], 10**12, excluded_indices=[0])
    assert sorted(all_indices) == list(range(1, len(vectors)))
    assert "faiss" not in sys.modules


@pytest.mark.parametrize("k", [4, 500])
def test_search_exact_merges_chunks(monkeypatch, k):
    monkeypatch.setattr(vector_index, "_SIMILARITY_CHUNK_SIZE", 21)
    unit_vectors = normalize_vectors(np.random.default_rng(0).normal(size=(50, 8)))
    queries = unit_vectors[:3]
    indices, _ = search_exact(unit_vectors, queries, k)
    np.testing.assert_array_equal(indices, np.argsort(-queries @ unit_vectors.T)[:, :k])
