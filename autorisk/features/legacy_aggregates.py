"""The fixed set of aggregates that scorers of formats 1 and 2 were fitted on.

Stored estimators address these columns by position, so their values and their order must not change.
"""

from collections.abc import Iterable

import numpy as np
from scipy import sparse

from autorisk.clock import MICROSECONDS_PER_DAY
from autorisk.data.event_store import EventStore
from autorisk.data.point_in_time import EventSequences
from autorisk.features.segment_ops import GroupIndex, HistorySegments, count_sparse, sum_sparse
from autorisk.features.source_events import read_field_numbers, read_field_tokens
from autorisk.features.tfidf import gather_field_tokens
from autorisk.utils.ragged import compute_offsets

_WINDOW_DAYS = (7, 30, 90)
_MAX_MAGNITUDE = 1e30  # Keeps the values finite in float32.


def compute_legacy_aggregates(store: EventStore, sequence_chunks: Iterable[EventSequences]) -> sparse.csr_array:
    """Return the aggregates as a float32 matrix of shape [sequence_count, column_count]."""
    matrices = []
    for sequences in sequence_chunks:
        token_counts = {}
        for (source_index, field_index), coordinates in gather_field_tokens(store, sequences).items():
            vocabulary_size = store.sources[source_index].fitted.fields[field_index].plugin.tokens
            shape = (len(sequences.user_indices), vocabulary_size)
            token_counts[source_index, field_index] = count_sparse(*coordinates, shape)
        blocks = []
        for source_index in range(len(store.sources)):
            with np.errstate(divide="ignore", invalid="ignore"):  # Statistics of an empty history are NaN.
                blocks += _compute_source_blocks(store, source_index, sequences, token_counts)
        matrices.append(sparse.hstack(blocks, "csr", np.float32))
    return sparse.vstack(matrices, "csr")


def _compute_source_blocks(
    store: EventStore,
    source_index: int,
    sequences: EventSequences,
    token_counts: dict[tuple[int, int], sparse.csr_array],
) -> list[sparse.csr_array]:
    """Return one block of dense statistics, followed by the per-token shares and mean amounts of each field."""
    source = store.sources[source_index]
    in_source = sequences.source_indices == source_index
    rows = sequences.row_indices[in_source]
    groups = GroupIndex(sequences.sequence_indices[in_source], len(sequences.user_indices))
    dense_columns = [groups.counts]
    window_masks = []
    if source.read_options.has_time:
        age_days = (sequences.reference_times[groups.index] - sequences.times[in_source]) / MICROSECONDS_PER_DAY
        window_masks = [age_days <= days for days in _WINDOW_DAYS]
        histories = HistorySegments(groups.index, groups.sample_count)
        min_age = histories.min(age_days)
        dense_columns += [min_age, histories.max(age_days) - min_age, *map(groups.sum, window_masks)]

    fields = list(enumerate(source.fitted.declared_fields))
    amounts = [read_field_numbers(source, index, rows) for index, field in fields if field.plugin.reads == "number"]
    for values in amounts:
        is_valid = ~np.isnan(values)
        dense_columns += _compute_amount_statistics(values[is_valid], groups.select(np.flatnonzero(is_valid)))
        dense_columns += [groups.sum(np.where(is_valid & in_window, values, 0)) for in_window in window_masks]

    token_blocks = []
    for field_index, field in fields:
        counts = token_counts.get((source_index, field_index))
        if counts is None or field.plugin.reads == "number":
            continue
        distinct_counts = np.diff(counts.indptr)
        dense_columns.append(distinct_counts)
        shares = counts.copy()
        shares.data *= np.repeat(1 / np.maximum(groups.counts, 1), distinct_counts)
        token_blocks.append(shares)
        if amounts and source.codes[field_index].offsets is None:
            tokens, _ = read_field_tokens(source, field_index, rows)
            mean_amounts = sum_sparse(np.nan_to_num(amounts[0]), groups.index, tokens, counts.shape)
            mean_amounts.data /= counts.data
            token_blocks.append(mean_amounts)
    dense_block = np.column_stack(dense_columns).clip(-_MAX_MAGNITUDE, _MAX_MAGNITUDE)
    return [sparse.csr_array(dense_block), *token_blocks]


def _compute_amount_statistics(values: np.ndarray, groups: GroupIndex) -> list[np.ndarray]:
    """Return the sum, mean, standard deviation, minimum, maximum, median and last value of each group."""
    totals = groups.sum(values)
    means = totals / groups.counts
    stds = np.sqrt(groups.mean(np.square(values - means[groups.index])))
    histories = HistorySegments(groups.index, groups.sample_count)
    extremes = [histories.min(values), histories.max(values)]
    return [totals, means, stds, *extremes, _compute_medians(values, groups), histories.last(values)]


def _compute_medians(values: np.ndarray, groups: GroupIndex) -> np.ndarray:
    """Return float64 medians, unlike `HistorySegments.compute_min_median_max`."""
    value_order = np.argsort(values)
    group_order = value_order[np.argsort(groups.index[value_order], kind="stable")]
    sorted_values = np.append(values[group_order], np.nan)  # Index -1 serves the empty groups.
    counts = groups.counts
    starts = compute_offsets(counts)
    lower_indices = np.where(counts, starts + (counts - 1) // 2, -1)
    upper_indices = np.where(counts, starts + counts // 2, -1)
    return (sorted_values[lower_indices] + sorted_values[upper_indices]) / 2
