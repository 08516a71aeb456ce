"""Collation of event sequences into batches of tiles."""

from collections.abc import Iterator

import numpy as np
import torch

from autorisk.batch import Batch, FieldBatch, Layout, SourceBatch, round_up_size
from autorisk.data.event_store import EventStore
from autorisk.data.point_in_time import EventSequences, iter_sample_sequences
from autorisk.model.inputs.tiling import (
    DEFAULT_TILING,
    SegmentBounds,
    Tiling,
    count_segment_slots,
    count_tiles,
    find_segments,
    find_slot_starts,
    split_by_tile_count,
)
from autorisk.plugins import Timing
from autorisk.utils.ragged import compute_offsets, concatenate_ranges


def collate_sequences(
    store: EventStore,
    sequences: EventSequences,
    tile_count: int | None = None,
    sizes_per_doubling: int = 4,
    tiling: Tiling = DEFAULT_TILING,
) -> Batch:
    """Pack sequences into one batch.

    Args:
        store: The store that `sequences` refers to.
        sequences: The sequences of the batch.
        tile_count: The exact number of tiles, including padding tiles. By default the required number, rounded up.
        sizes_per_doubling: Granularity of that rounding; see `round_up_size`.
        tiling: The rule that assigns events to slots and tiles.
    """
    segments = find_segments(sequences)
    lengths = sequences.lengths
    layout, slots = _build_layout(sequences, segments, lengths, tile_count, sizes_per_doubling, tiling)

    reference_times = np.repeat(sequences.reference_times, lengths)
    # Events that are not on the timeline have no meaningful predecessor.
    is_first = segments.is_start | (sequences.segments > 0)
    previous_times = np.where(is_first, sequences.times, np.roll(sequences.times, 1))

    sources = []
    for source_index, source in enumerate(store.sources):
        events = sequences.find_source_events(source_index, len(store.sources))
        rows = sequences.row_indices[events]
        timing = Timing(
            previous_time=torch.from_numpy(previous_times[events]),
            is_first=torch.from_numpy(is_first[events]),
            cut_off=torch.from_numpy(reference_times[events]),
        )
        fields = [
            FieldBatch(
                field.plugin.in_sequence(codes.take(rows).to_tensors(), timing),
                field.plugin.positional,
                field.is_identifying,
            )
            for field, codes in zip(source.fitted.fields, source.codes, strict=True)
        ]
        times = torch.from_numpy(sequences.times[events])
        sources.append(SourceBatch(torch.from_numpy(slots[events]), torch.from_numpy(rows), fields, times))
    return Batch(layout, sources, torch.tensor(sequences.user_indices), torch.from_numpy(lengths), {})


def _build_layout(
    sequences: EventSequences,
    segments: SegmentBounds,
    lengths: np.ndarray,
    tile_count: int | None,
    sizes_per_doubling: int,
    tiling: Tiling,
) -> tuple[Layout, np.ndarray]:
    """Return the layout and the slot of each event. The arguments are those of `collate_sequences`."""
    is_slot_start = find_slot_starts(sequences, tiling)
    segment_slot_counts = count_segment_slots(is_slot_start, segments)
    segment_tile_counts = count_tiles(segment_slot_counts, tiling.tile_size)
    # An empty sequence has no segment but takes one tile.
    tile_sums = np.bincount(sequences.sequence_indices[segments.starts], segment_tile_counts, len(lengths))
    sequence_tile_counts = tile_sums.clip(1).astype(np.int64)
    tile_count = tile_count or round_up_size(int(sequence_tile_counts.sum()), sizes_per_doubling)
    preceding_empty_counts = np.cumsum(lengths == 0)[sequences.sequence_indices[segments.starts]]
    first_tiles = compute_offsets(segment_tile_counts) + preceding_empty_counts
    occupied_slots, _ = concatenate_ranges(first_tiles * tiling.tile_size, segment_slot_counts)
    slots = np.repeat(occupied_slots, np.diff(np.flatnonzero(is_slot_start), append=len(is_slot_start)))
    valid = np.zeros(tile_count * tiling.tile_size, bool)
    valid[occupied_slots] = True

    # Each padding tile gets a sequence index and a segment id of its own.
    sequence_count = len(lengths)
    padding_indices = sequence_count + np.arange(tile_count - sequence_tile_counts.sum())
    tile_sequence_indices = np.concatenate(
        [np.repeat(np.arange(sequence_count), sequence_tile_counts), padding_indices]
    )
    segment_ids = np.arange(tile_count)
    occupied_tiles, segment_indices = concatenate_ranges(first_tiles, segment_tile_counts)
    segment_ids[occupied_tiles] = first_tiles[segment_indices]
    layout = Layout(
        torch.from_numpy(valid).view(tile_count, -1),
        torch.from_numpy(tile_sequence_indices),
        torch.from_numpy(segment_ids),
        max_sequence_tiles=int(sequence_tile_counts.max(initial=1)),
    )
    return layout, slots


def iter_batches(store: EventStore, sequences: EventSequences, max_tile_count: int) -> Iterator[Batch]:
    """Yield `sequences` as non-causal batches, each with up to `max_tile_count` tiles before padding."""
    for group in split_by_tile_count(sequences, max_tile_count):
        yield collate_sequences(store, group)


def iter_sample_batches(
    store: EventStore, user_indices: np.ndarray, cutoff_times: np.ndarray, max_events: int, max_tile_count: int
) -> Iterator[Batch]:
    """Yield the sequences of `iter_sample_sequences` as the batches of `iter_batches`."""
    for sequences in iter_sample_sequences(store, user_indices, cutoff_times, max_events):
        yield from iter_batches(store, sequences, max_tile_count)
