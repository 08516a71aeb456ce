"""Group-by and segment reductions over flat NumPy arrays, shared by the featurizers that count events."""

from functools import cached_property
from math import prod
from typing import Self

import numpy as np
from numpy.typing import DTypeLike
from scipy import sparse

from autorisk.utils.ragged import find_group_starts

type EventSelection = np.ndarray | slice
"""Ascending event indices, or `slice(None)` for all events."""


class GroupIndex:
    """Assigns each event to one group, and reduces per-event values by group like a pandas `GroupBy`.

    Every reduction takes values of shape [event_count] and returns an array of `shape`. For an empty group the sum
    and the count are 0 and all other statistics are NaN, so call them under `np.errstate(all="ignore")`.

    Args:
        index: The group of each event, as an index into the flattened `shape`.
        shape: Either (sample_count,) or (subgroup_count, sample_count).
    """

    def __init__(self, index: np.ndarray, *shape: int) -> None:
        self.index = index
        self.shape = shape
        self.sample_count = shape[-1]
        self._group_count = prod(shape)

    def select(self, events: EventSelection) -> Self:
        """Return the same groups with only the selected events."""
        if isinstance(events, slice):
            return self
        return type(self)(self.index.take(events), *self.shape)

    @cached_property
    def counts(self) -> np.ndarray:
        """The number of events in each group."""
        return np.bincount(self.index, minlength=self._group_count).reshape(self.shape)

    def sum(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self.index, values, self._group_count).reshape(self.shape)

    def mean(self, values: np.ndarray) -> np.ndarray:
        return self.sum(values) / self.counts

    def std(self, values: np.ndarray, mean: np.ndarray) -> np.ndarray:
        """Return the population standard deviation, where `mean` is the result of `self.mean(values)`."""
        deviations = values - mean.take(self.index)
        std = np.sqrt(self.mean(np.square(deviations, out=deviations)))
        # Rounding errors in the mean would give a constant group a tiny non-zero deviation.
        return std * (std > 1e-12 * np.abs(mean))

    def min(self, values: np.ndarray) -> np.ndarray:
        return self._reduce(np.minimum, values, np.inf) + self._nan_if_empty

    def max(self, values: np.ndarray) -> np.ndarray:
        return self._reduce(np.maximum, values, -np.inf) + self._nan_if_empty

    def first(self, values: np.ndarray) -> np.ndarray:
        return _take_clipped(values, self._first_indices) + self._nan_if_empty

    def last(self, values: np.ndarray) -> np.ndarray:
        return _take_clipped(values, self._last_indices) + self._nan_if_empty

    @cached_property
    def _nan_if_empty(self) -> np.ndarray:
        """NaN for an empty group and 0 otherwise. Adding it is several times faster than `np.where`."""
        return 0 / self.counts

    @cached_property
    def _first_indices(self) -> np.ndarray:
        indices = np.zeros(self._group_count, np.int64)
        indices[self.index[::-1].copy()] = np.arange(len(self.index) - 1, -1, -1)
        return indices.reshape(self.shape)

    @cached_property
    def _last_indices(self) -> np.ndarray:
        indices = np.zeros(self._group_count, np.int64)
        indices[self.index] = np.arange(len(self.index))  # With repeated indices, the last assignment wins.
        return indices.reshape(self.shape)

    def _reduce(self, ufunc: np.ufunc, values: np.ndarray, identity: float) -> np.ndarray:
        result = np.full(self._group_count, identity, values.dtype)
        ufunc.at(result, self.index, values)
        return result.reshape(self.shape)


class Segments(GroupIndex):
    """Groups whose events are contiguous, so that `ufunc.reduceat` can reduce them several times faster."""

    @cached_property
    def counts(self) -> np.ndarray:
        lengths = np.append(self._starts[1:], len(self.index)) - self._starts
        return self._scatter_to_groups(lengths, 0)

    def sum(self, values: np.ndarray) -> np.ndarray:
        sums = np.add.reduceat(values, self._starts, dtype=np.int32 if values.dtype == bool else np.float64)
        return self._scatter_to_groups(sums.astype(np.float64, copy=False), 0)

    @cached_property
    def _starts(self) -> np.ndarray:
        """The index of the first event of each non-empty group."""
        return np.flatnonzero(find_group_starts(self.index))

    @cached_property
    def _nonempty_groups(self) -> np.ndarray:
        return self.index.take(self._starts)

    def _reduce(self, ufunc: np.ufunc, values: np.ndarray, identity: float) -> np.ndarray:
        return self._scatter_to_groups(ufunc.reduceat(values, self._starts), identity)

    def _scatter_to_groups(self, segment_values: np.ndarray, fill_value: float) -> np.ndarray:
        result = np.full(self._group_count, fill_value, segment_values.dtype)
        result[self._nonempty_groups] = segment_values
        return result.reshape(self.shape)


class HistorySegments(Segments):
    """One segment for each sample, in ascending sample order, with its events in chronological order."""

    def split(self, subgroup_indices: np.ndarray, subgroup_count: int) -> GroupIndex:
        """Group by sample and by each event's subgroup, giving the shape [subgroup_count, sample_count]."""
        index = np.multiply(subgroup_indices, self.sample_count, dtype=np.int64)
        return GroupIndex(np.add(index, self.index, out=index), subgroup_count, self.sample_count)

    @cached_property
    def counts(self) -> np.ndarray:
        return self._last_indices + 1 - self._first_indices

    def get_lags(self, values: np.ndarray, lag_count: int) -> np.ndarray:
        """Return each sample's latest values, newest first and padded with NaN, shape [lag_count, sample_count]."""
        lags = np.arange(lag_count)[:, None]
        return np.where(self.counts > lags, _take_clipped(values, self._last_indices - lags), np.nan)

    def compute_slope(self, values: np.ndarray) -> np.ndarray:
        """Return the least-squares slope of `values` against the event's position in its history."""
        midpoints = (self._first_indices + self._last_indices) / 2
        centered_positions = np.arange(len(values)) - np.repeat(midpoints, self.counts)
        return self.sum(centered_positions * values) * 12 / (self.counts * (self.counts**2 - 1.0))

    def compute_min_median_max(self, values: np.ndarray) -> np.ndarray:
        """Return the minimum, median and maximum, shape [3, sample_count].

        Values are rounded to float32, so that the sample index and the value fit in one int64 key, which sorts fast.
        """
        bits = values.astype(np.float32).view(np.int32)
        keys = np.sort((self.index << 32) + _flip_negative_bits(bits))
        index_sum = self._first_indices + self._last_indices
        positions = np.stack([self._first_indices, index_sum // 2, (index_sum + 1) // 2, self._last_indices])
        selected_bits = _flip_negative_bits(_take_clipped(keys, positions).astype(np.int32))
        minimum, lower_median, upper_median, maximum = selected_bits.view(np.float32) + self._nan_if_empty
        return np.stack([minimum, (lower_median + upper_median) / 2, maximum])

    @cached_property
    def _starts(self) -> np.ndarray:
        return self._first_indices[self.counts > 0]

    def _scatter_to_groups(self, segment_values: np.ndarray, fill_value: float) -> np.ndarray:
        if len(segment_values) == self.sample_count:
            return segment_values
        return super()._scatter_to_groups(segment_values, fill_value)

    @cached_property
    def _first_indices(self) -> np.ndarray:
        return self.index.searchsorted(np.arange(self.sample_count))

    @cached_property
    def _last_indices(self) -> np.ndarray:
        return self.index.searchsorted(np.arange(self.sample_count), "right") - 1


class ScatterIndex:
    """Reduces several terms per event into a matrix of shape [row_count, column_count].

    The reductions take `terms` flattened in event-major order, shape [event_count * terms_per_event].

    Args:
        row_indices: The output row of each event, shape [event_count].
        column_indices: The output column of each term, shape [event_count, terms_per_event].
    """

    def __init__(self, row_indices: np.ndarray, column_indices: np.ndarray, row_count: int, column_count: int) -> None:
        event_count, terms_per_event = column_indices.shape
        self._shape = (row_count, column_count)
        self._flat_indices = (row_indices * column_count).repeat(terms_per_event) + column_indices.ravel()
        data = np.ones(column_indices.size, np.float32)
        indptr = np.arange(event_count + 1) * terms_per_event
        self._matrix = sparse.csc_array((data, self._flat_indices, indptr), (row_count * column_count, event_count))

    def compute_weighted_sums(self, terms: np.ndarray, event_weights: np.ndarray) -> np.ndarray:
        """Sum the terms once for each column of `event_weights`, which has shape [event_count, weighting_count].

        Returns:
            Shape [row_count, column_count * weighting_count], with the weighting varying fastest.
        """
        row_count, column_count = self._shape
        self._matrix.data = terms
        return (self._matrix @ event_weights).reshape(row_count, column_count * event_weights.shape[1])

    def compute_maxima(self, terms: np.ndarray) -> np.ndarray:
        """Return the maximum of 0 and the terms of each entry, shape [row_count, column_count]."""
        maxima = np.zeros(self._shape, terms.dtype)
        np.maximum.at(maxima.ravel(), self._flat_indices, terms)
        return maxima


def lookup_token_indices(
    tokens: np.ndarray, selected_tokens: np.ndarray | list[int], dtype: DTypeLike = np.int32
) -> np.ndarray:
    """Return the index of each token in `selected_tokens`, or `len(selected_tokens)` for any other token."""
    selected_count = len(selected_tokens)
    max_token = max(selected_tokens, default=0) if isinstance(selected_tokens, list) else selected_tokens.max(initial=0)
    lookup_table = np.full(max_token + 2, selected_count, dtype)  # Larger tokens are clipped to the last entry.
    lookup_table[selected_tokens] = np.arange(selected_count)
    return lookup_table.take(tokens, mode="clip")


def compute_between_group_variation(group_indices: np.ndarray, values: np.ndarray) -> float:
    """Return the uncentered between-group sum of squares of a one-way ANOVA.

    For the same `values`, the grouping with the larger result explains more of their variance.
    """
    return np.sum(np.bincount(group_indices, values) ** 2 / np.bincount(group_indices).clip(1))


def compute_segment_positions(is_segment_start: np.ndarray) -> np.ndarray:
    """Return the zero-based position of each element within its segment."""
    indices = np.arange(len(is_segment_start))
    return indices - np.maximum.accumulate(indices * is_segment_start)


def compute_group_means(group_indices: np.ndarray, values: np.ndarray, group_count: int) -> np.ndarray:
    """Return the mean of each group, shape [group_count], with NaN and no warning for an empty group."""
    groups = GroupIndex(group_indices, group_count)
    return groups.sum(values) / np.where(groups.counts, groups.counts, np.nan)


def sum_sparse(
    values: np.ndarray, row_indices: np.ndarray, column_indices: np.ndarray, shape: tuple[int, int]
) -> sparse.csr_array:
    """Sum `values` by row and column into a float32 matrix. It is fastest when `row_indices` is ascending."""
    coordinates = (row_indices.astype(np.int32, copy=False), column_indices.astype(np.int32, copy=False))
    # With ascending rows, duplicates are adjacent in CSC order, so summing them needs no sort.
    return sparse.csc_array((values.astype(np.float32, copy=False), coordinates), shape).tocsr()


def count_sparse(row_indices: np.ndarray, column_indices: np.ndarray, shape: tuple[int, int]) -> sparse.csr_array:
    """Count the occurrences of each pair of row and column in a float32 matrix."""
    return sum_sparse(np.ones(len(row_indices), np.float32), row_indices, column_indices, shape)


def _take_clipped(values: np.ndarray, indices: np.ndarray) -> np.ndarray:
    return values.take(indices, mode="clip") if len(values) else np.zeros(indices.shape)


def _flip_negative_bits(bits: np.ndarray) -> np.ndarray:
    """Map float32 bit patterns to int32 values with the same ordering. The map is its own inverse."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)
