"""Prefix sharing: samples of one user share a sequence if each one's events are a prefix of the next one's.

A causal model then computes all their embeddings in one forward pass. A sample starts a new sequence if it has lost an
old event (to `max_events`, a look-back or a newer snapshot), if a late-arriving event precedes events that the previous
sample saw, or if any source that is not on the timeline has changed. This module does not import torch.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from autorisk.clock import MAX_TIMESTAMP, MIN_TIMESTAMP
from autorisk.data.event_store import EventStore
from autorisk.data.point_in_time import (
    CutoffTimes,
    EventSequences,
    VisibleRanges,
    find_sample_ranges,
    gather_sample_sequences,
    iter_bounded_ranges,
    iter_sample_chunks,
)
from autorisk.features.segment_ops import compute_segment_positions
from autorisk.model.inputs.tiling import Tiling, count_sequence_tiles
from autorisk.utils.ragged import find_group_starts

_MAX_SAMPLES_PER_SEQUENCE = 64  # Bounds the arrays of shape [sequences, cut-offs per sequence, ...].
_TILES_PER_CUTOFF = 0.25  # The cost of one read-out, for sizing batches.


class SharedSequences(NamedTuple):
    """Sequences and the samples that share them. There is one sample for each cut-off."""

    sequences: EventSequences
    cutoffs: CutoffTimes
    sample_indices: np.ndarray  # [cutoffs]: the sample's index in the caller's order
    event_counts: np.ndarray  # [cutoffs]: the number of events visible to the sample

    def split_into_batches(self, max_tile_count: int, tiling: Tiling) -> Iterator[SharedSequences]:
        """Split into consecutive groups that cost at most `max_tile_count` tiles, or that have a single sequence."""
        sequence_indices, times, timeline_ends = self.cutoffs
        readout_costs = np.bincount(sequence_indices) * _TILES_PER_CUTOFF
        costs = np.maximum(count_sequence_tiles(self.sequences, tiling), readout_costs)
        for start, stop in iter_bounded_ranges(costs, max_tile_count):
            selection = slice(*np.searchsorted(sequence_indices, [start, stop]))
            event_offset = np.searchsorted(self.sequences.sequence_indices, start)
            yield SharedSequences(
                self.sequences.slice_sequences(start, stop),
                CutoffTimes(
                    sequence_indices[selection] - start, times[selection], timeline_ends[selection] - event_offset
                ),
                self.sample_indices[selection],
                self.event_counts[selection],
            )


def iter_shared_sequences(
    store: EventStore, user_indices: np.ndarray, cutoff_times: np.ndarray, max_events: int
) -> Iterator[SharedSequences]:
    """Yield the sequences of all samples, sorted by user and cut-off, in chunks with a bounded event count.

    Args:
        store: The events of the users.
        user_indices: Each sample's index in the store, or -1 for a user without events. Shape [samples].
        cutoff_times: Microseconds since 1970, or `MAX_TIMESTAMP` for no cut-off. Shape [samples].
        max_events: The maximum number of events visible to a sample.
    """
    order = np.lexsort((cutoff_times, user_indices))
    user_indices = user_indices[order]
    cutoff_times = cutoff_times[order]

    extends_previous = np.zeros(len(order), bool)
    event_counts = np.zeros_like(order)
    timeline_event_counts = np.zeros_like(order)
    for chunk in iter_sample_chunks(store, user_indices, max_events):
        source_ranges = find_sample_ranges(store, user_indices[chunk], cutoff_times[chunk], max_events)
        extends_previous[chunk][1:] = _find_prefix_extensions(store, source_ranges)
        for source, ranges in zip(store.sources, source_ranges, strict=True):
            event_counts[chunk] += ranges.counts
            if source.read_options.is_on_timeline:
                timeline_event_counts[chunk] += ranges.counts
    # A sample without a cut-off measures ages from its last event, so it shares only with others like it.
    extends_previous &= ~find_group_starts(user_indices, cutoff_times == MAX_TIMESTAMP)
    extends_previous &= compute_segment_positions(~extends_previous) % _MAX_SAMPLES_PER_SEQUENCE > 0

    # A shared sequence is the sequence of its last sample.
    first_samples = np.flatnonzero(~extends_previous)
    last_samples = np.append(first_samples[1:], len(order)) - 1
    for chunk in iter_sample_chunks(store, user_indices[last_samples], max_events):
        chunk_last_samples = last_samples[chunk]
        sequences = gather_sample_sequences(
            store, user_indices[chunk_last_samples], cutoff_times[chunk_last_samples], max_events
        )
        samples = slice(first_samples[chunk][0], chunk_last_samples[-1] + 1)
        sequence_indices = np.cumsum(~extends_previous[samples]) - 1
        timeline_starts, _ = sequences.timeline_bounds
        cutoffs = CutoffTimes(
            sequence_indices,
            np.minimum(cutoff_times[samples], sequences.reference_times[sequence_indices]),
            timeline_starts[sequence_indices] + timeline_event_counts[samples],
        )
        yield SharedSequences(sequences, cutoffs, order[samples], event_counts[samples])


def _find_prefix_extensions(store: EventStore, source_ranges: list[VisibleRanges]) -> np.ndarray:
    """Return, for each sample but the first, whether it only appends strictly later events to the previous sample's.

    The result is valid for two samples of one user in cut-off order. Every event known at the first cut-off is also
    known at the second, so two ranges that agree in their first and last common rows agree in all rows between.
    """
    pair_count = len(source_ranges[0].starts) - 1
    is_prefix = np.ones(pair_count, bool)
    last_common_times = np.full(pair_count, MIN_TIMESTAMP)
    first_added_times = np.full(pair_count, MAX_TIMESTAMP)
    for source, ranges in zip(store.sources, source_ranges, strict=True):
        is_on_timeline = source.read_options.is_on_timeline
        previous_counts = ranges.counts[:-1]
        next_counts = ranges.counts[1:]
        is_prefix &= previous_counts <= next_counts if is_on_timeline else previous_counts == next_counts
        candidates = np.flatnonzero(is_prefix & (previous_counts > 0))
        for position in (0, previous_counts[candidates] - 1):
            previous_rows = ranges.get_rows(ranges.starts[candidates] + position)
            next_rows = ranges.get_rows(ranges.starts[candidates + 1] + position)
            is_prefix[candidates] &= previous_rows == next_rows
        if is_on_timeline:
            last_times = source.time[ranges.get_rows(ranges.ends[candidates] - 1)]
            last_common_times[candidates] = np.maximum(last_common_times[candidates], last_times)
            extended = np.flatnonzero(previous_counts < next_counts)
            added_times = source.time[ranges.get_rows(ranges.starts[extended + 1] + previous_counts[extended])]
            first_added_times[extended] = np.minimum(first_added_times[extended], added_times)
    return is_prefix & (last_common_times < first_added_times)
