"""The number of slots and tiles that sequences occupy in a batch. This module does not import torch.

A slot is one position of the encoder's input. A tile is a fixed-size block of slots of one segment.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from autorisk.batch import TILE_SIZE
from autorisk.data.point_in_time import EventSequences, iter_bounded_ranges
from autorisk.utils.ragged import find_group_starts


class Tiling(NamedTuple):
    """The rule that assigns events to slots and tiles."""

    tile_size: int = TILE_SIZE
    # [sources]: whether the source's simultaneous events share a slot. With None, every event has its own slot.
    merged_sources: np.ndarray | None = None


DEFAULT_TILING = Tiling()


class SegmentBounds(NamedTuple):
    """The location of each non-empty segment among the events of several sequences."""

    is_start: np.ndarray  # [events]: whether the event is the first of its segment
    starts: np.ndarray  # [segments]: the index of the first event
    lengths: np.ndarray  # [segments]: the event count


def find_segments(sequences: EventSequences) -> SegmentBounds:
    """Locate the non-empty segments of `sequences`."""
    is_start = find_group_starts(sequences.sequence_indices, sequences.segments)
    starts = np.flatnonzero(is_start)
    return SegmentBounds(is_start, starts, np.diff(starts, append=len(is_start)))


def find_slot_starts(sequences: EventSequences, tiling: Tiling) -> np.ndarray:
    """Return a mask, shape [events], of the events that are the first of their slot."""
    if tiling.merged_sources is None:
        return np.ones(len(sequences.sequence_indices), bool)
    is_merged = tiling.merged_sources[sequences.source_indices]
    return find_group_starts(sequences.sequence_indices, sequences.times, is_merged) | ~is_merged


def count_segment_slots(is_slot_start: np.ndarray, segments: SegmentBounds) -> np.ndarray:
    """Return the slot count of each segment, given the result of `find_slot_starts`."""
    return np.add.reduceat(is_slot_start, segments.starts, dtype=np.int64)


def count_tiles(slot_counts: np.ndarray | int, tile_size: int = TILE_SIZE) -> np.ndarray:
    """Return `slot_counts / tile_size`, rounded up."""
    return -(-np.asarray(slot_counts) // tile_size)


def count_sequence_tiles(sequences: EventSequences, tiling: Tiling = DEFAULT_TILING) -> np.ndarray:
    """Return the tile count of each sequence.

    An empty sequence takes one tile, so that a batch never has more sequences than tiles.
    """
    segments = find_segments(sequences)
    if tiling.merged_sources is None:
        slot_counts = segments.lengths
    else:
        slot_counts = count_segment_slots(find_slot_starts(sequences, tiling), segments)
    tile_counts = np.bincount(
        sequences.sequence_indices[segments.starts],
        count_tiles(slot_counts, tiling.tile_size),
        len(sequences.user_indices),
    )
    return tile_counts.clip(1).astype(np.int64)


def split_by_tile_count(
    sequences: EventSequences, max_tile_count: int, tiling: Tiling = DEFAULT_TILING
) -> Iterator[EventSequences]:
    """Split `sequences` into consecutive groups of at most `max_tile_count` tiles, or of a single sequence."""
    for start, stop in iter_bounded_ranges(count_sequence_tiles(sequences, tiling), max_tile_count):
        yield sequences.slice_sequences(start, stop)
