"""Operations on ragged arrays: variable-length ranges of one flat array."""

import numpy as np

_MAX_RANGES_FOR_LOOP_SEARCH = 24  # Up to this, one `searchsorted` per range is faster than the vectorised search.


def compute_offsets(lengths: np.ndarray) -> np.ndarray:
    """Return the start of each range if the ranges are contiguous: the exclusive cumulative sum of `lengths`."""
    return np.cumsum(lengths) - lengths


def concatenate_ranges(starts: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Concatenate `arange(start, start + length)` over all ranges.

    Returns:
        The concatenated indices, and the index of the range that each came from. Both have shape [lengths.sum()].
    """
    range_indices = np.repeat(np.arange(len(lengths)), lengths)
    indices = np.arange(len(range_indices)) + (starts - compute_offsets(lengths))[range_indices]
    return indices, range_indices


def gather_ragged(values: np.ndarray, offsets: np.ndarray, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Select rows of a ragged array in CSR layout, where row i is `values[offsets[i] : offsets[i + 1]]`.

    Returns:
        The values and the int64 offsets of the rows at `indices`, in that order.
    """
    starts = offsets.take(indices)
    lengths = offsets[1:].take(indices) - starts
    new_offsets = np.zeros(len(indices) + 1, np.int64)
    lengths.cumsum(out=new_offsets[1:])
    value_indices = (starts - new_offsets[:-1]).repeat(lengths) + np.arange(new_offsets[-1])
    return values.take(value_indices, axis=0), new_offsets


def find_group_starts(*keys: np.ndarray) -> np.ndarray:
    """Return a Boolean mask of the first element and of those at which any of `keys` differs from the previous one."""
    is_start = np.ones(len(keys[0]), bool)
    is_start[1:] = keys[0][1:] != keys[0][:-1]
    for key in keys[1:]:
        is_start[1:] |= key[1:] != key[:-1]
    return is_start


def search_sorted_ranges(values: np.ndarray, starts: np.ndarray, ends: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Find the lower bound of a target in each sorted range `values[start:end]`, by binary search.

    Args:
        values: The flat array, ascending within each range.
        starts: Inclusive range starts, shape [range_count].
        ends: Exclusive range ends, shape [range_count].
        targets: Broadcastable to [..., range_count].

    Returns:
        The index in `values` of the range's first element that is not below the target, or the range's end.
    """
    result_shape = np.broadcast_shapes(starts.shape, np.shape(targets))
    if len(starts) <= _MAX_RANGES_FOR_LOOP_SEARCH:
        indices = np.empty(result_shape, np.int64)
        indices[...] = targets  # Each target is overwritten by its result.
        for range_index, (start, end) in enumerate(zip(starts.tolist(), ends.tolist(), strict=True)):
            indices[..., range_index] = start + values[start:end].searchsorted(indices[..., range_index])
        return indices

    # All ranges are searched together, one bit of the result per iteration.
    indices = np.broadcast_to(starts, result_shape).copy()
    last_indices = ends - 1
    max_length = int((ends - starts).max(initial=0))
    for bit in reversed(range(max_length.bit_length())):
        probe_indices = indices + ((1 << bit) - 1)
        indices += (values[np.minimum(probe_indices, last_indices)] < targets) << bit
    return np.maximum(starts, np.minimum(indices, ends))


def allocate_max_min_fair(demands: np.ndarray, capacity: np.ndarray | int) -> np.ndarray:
    """Divide each row's capacity among its columns by max-min fairness.

    Args:
        demands: Requested counts, shape [row_count, column_count].
        capacity: Maximum total allocation, a scalar or shape [row_count].

    Returns:
        Integer allocations with the shape of `demands`. No allocation exceeds its demand.
    """
    row_count, column_count = demands.shape
    row_indices = np.arange(row_count)
    allocations = np.zeros_like(demands)
    remaining_capacity = np.broadcast_to(capacity, row_count)
    # Ascending demand, so that capacity unused by a small demand goes to the larger ones.
    for rank, column_indices in enumerate(np.argsort(demands, axis=1, kind="stable").T):
        equal_share = remaining_capacity // (column_count - rank)
        allocation = np.minimum(demands[row_indices, column_indices], equal_share)
        allocations[row_indices, column_indices] = allocation
        remaining_capacity = remaining_capacity - allocation
    return allocations
