import numpy as np
import pytest

from autorisk.utils.ragged import allocate_max_min_fair, compute_offsets, search_sorted_ranges


@pytest.mark.parametrize("range_count", [5, 100])
def test_search_sorted_ranges_matches_searchsorted(range_count):
    rng = np.random.default_rng(0)
    lengths = rng.integers(12, size=range_count)
    ranges = [np.sort(rng.integers(20, size=length)) for length in lengths]
    starts = compute_offsets(lengths)
    targets = rng.integers(-1, 22, size=range_count)
    expected = starts + [values.searchsorted(target) for values, target in zip(ranges, targets, strict=True)]
    np.testing.assert_array_equal(
        search_sorted_ranges(np.concatenate(ranges), starts, starts + lengths, targets), expected
    )


def test_allocate_max_min_fair_redistributes_unused_capacity():
    allocations = allocate_max_min_fair(np.array([[1, 20, 20], [2, 3, 0]]), 11)
    assert allocations.tolist() == [[1, 5, 5], [2, 3, 0]]
