import numpy as np
import pandas as pd
import pytest

from autorisk.features.segment_ops import (
    GroupIndex,
    HistorySegments,
    ScatterIndex,
    Segments,
    compute_segment_positions,
    lookup_token_indices,
)


@pytest.mark.parametrize("group_class", [GroupIndex, Segments, HistorySegments])
@pytest.mark.parametrize("reduction", ["sum", "mean", "min", "max", "first", "last"])
def test_reduction_matches_pandas_with_empty_groups(group_class, reduction):
    rng = np.random.default_rng(0)
    group_indices = np.sort(rng.choice([1, 2, 4], 20))
    values = rng.normal(size=20)
    with np.errstate(all="ignore"):
        result = getattr(group_class(group_indices, 6), reduction)(values)
    empty_value = 0 if reduction == "sum" else np.nan
    expected = pd.Series(values).groupby(group_indices).agg(reduction).reindex(range(6), fill_value=empty_value)
    np.testing.assert_allclose(result, expected)


def test_scatter_index_reduces_terms_by_row_and_column():
    index = ScatterIndex(np.array([0, 0, 1]), np.array([[0, 1], [1, 2], [0, 2]]), row_count=2, column_count=3)
    terms = np.arange(1, 7, dtype=np.float32)
    event_weights = np.array([[1], [10], [100]], np.float32)
    assert index.compute_weighted_sums(terms, event_weights).tolist() == [[1, 32, 40], [500, 0, 600]]
    assert index.compute_maxima(terms).tolist() == [[1, 3, 4], [5, 0, 6]]


@pytest.mark.parametrize(("selected_tokens", "expected"), [([5, 2], [1, 2, 0, 2]), ([], [0, 0, 0, 0])])
def test_lookup_token_indices_maps_other_tokens_to_last_index(selected_tokens, expected):
    assert lookup_token_indices(np.array([2, 3, 5, 900]), selected_tokens).tolist() == expected


def test_compute_segment_positions_restarts_at_each_segment():
    assert compute_segment_positions(np.array([True, False, False, True, True, False])).tolist() == [0, 1, 2, 0, 0, 1]
