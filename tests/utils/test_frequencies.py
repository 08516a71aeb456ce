import numpy as np
from sklearn.feature_extraction.text import TfidfTransformer

from autorisk.utils.frequencies import compute_idf, find_top_values


def test_find_top_values_excludes_zero_counts():
    counts = np.array([2, 0, 5, 2])
    assert find_top_values(counts).tolist() == [2, 0, 3]
    assert find_top_values(counts, 2).tolist() == [2, 0]
    assert find_top_values(counts, 9).tolist() == [2, 0, 3]


def test_compute_idf_matches_sklearn():
    counts = np.random.default_rng(0).poisson(0.5, (30, 8))
    idf = compute_idf(np.count_nonzero(counts, axis=0), len(counts))
    np.testing.assert_allclose(idf, TfidfTransformer().fit(counts).idf_)
