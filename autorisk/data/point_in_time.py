"""Point-in-time lookup: which events are visible at a cutoff, and in what order.

Every rule against leakage from the future is applied here. Throughout, `user_indices` has -1 for a user without events,
and a cutoff time of `MAX_TIMESTAMP` means that there is no cutoff.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from autorisk.clock import MAX_TIMESTAMP, MIN_TIMESTAMP
from autorisk.data.event_store import EventStore, StoredSource
from autorisk.utils.ragged import allocate_max_min_fair, compute_offsets, concatenate_ranges, search_sorted_ranges

UNLIMITED_EVENTS = 2**40  # A `max_events` that no history reaches.
_EVENT_CHUNK_SIZE = 500_000


class EventSequences(NamedTuple):
    """The events of several sequences, sorted by sequence, then by segment, then by position in the segment.

    Attributes:
        user_indices: Shape [sequence_count].
        cutoff_times: Shape [sequence_count]. Event ages count from it, or from the last event if it is `MAX_TIMESTAMP`.
        sequence_indices: The sequence of each event, shape [event_count] like the attributes below.
        segments: 0 for the timeline, which merges the ordered sources with times, or 1 + the index of any other source.
        source_indices: The source of each event.
        row_indices: The event's row in its source.
        times: Microseconds since 1970, or `MIN_TIMESTAMP` in a source without times.
    """

    user_indices: np.ndarray
    cutoff_times: np.ndarray
    sequence_indices: np.ndarray
    segments: np.ndarray
    source_indices: np.ndarray
    row_indices: np.ndarray
    times: np.ndarray

    @property
    def lengths(self) -> np.ndarray:
        """The number of events in each sequence."""
        return np.diff(_compute_group_offsets(self.sequence_indices, len(self.user_indices)))

    @property
    def reference_times(self) -> np.ndarray:
        """The time from which ages count in each sequence: its cutoff or, without one, its last event."""
        has_cutoff = self.cutoff_times != MAX_TIMESTAMP
        if has_cutoff.all():
            return self.cutoff_times.copy()
        last_event_times = np.full(len(self.user_indices), MIN_TIMESTAMP)
        np.maximum.at(last_event_times, self.sequence_indices, self.times)
        return np.where(has_cutoff, self.cutoff_times, last_event_times)

    @property
    def timeline_bounds(self) -> tuple[np.ndarray, np.ndarray]:
        """The start and the exclusive end of each sequence's timeline segment, as event indices."""
        starts = compute_offsets(self.lengths)
        timeline_offsets = _compute_group_offsets(self.sequence_indices[self.segments == 0], len(self.user_indices))
        return starts, starts + np.diff(timeline_offsets)

    def find_source_events(self, source_index: int, source_count: int) -> np.ndarray | slice:
        """Return an index of one source's events. With a single source it is a slice, which avoids a copy."""
        return slice(None) if source_count == 1 else np.flatnonzero(self.source_indices == source_index)

    def take_events(self, events: np.ndarray | slice) -> EventSequences:
        """Return all sequences with only the `events` that an index array, a mask or a slice selects."""
        return EventSequences(
            self.user_indices,
            self.cutoff_times,
            self.sequence_indices[events],
            self.segments[events],
            self.source_indices[events],
            self.row_indices[events],
            self.times[events],
        )

    def filter_sequences(self, mask: np.ndarray) -> EventSequences:
        """Return the sequences for which `mask` is True, renumbered from 0."""
        selected = self.take_events(mask[self.sequence_indices])
        return selected._replace(
            user_indices=self.user_indices[mask],
            cutoff_times=self.cutoff_times[mask],
            sequence_indices=(mask.cumsum() - 1)[selected.sequence_indices],
        )

    def slice_sequences(self, start: int, stop: int) -> EventSequences:
        """Return the sequences from `start` up to `stop`, renumbered from 0."""
        selected = self.take_events(slice(*np.searchsorted(self.sequence_indices, [start, stop])))
        return selected._replace(
            user_indices=self.user_indices[start:stop],
            cutoff_times=self.cutoff_times[start:stop],
            sequence_indices=selected.sequence_indices - start,
        )


class CutoffTimes(NamedTuple):
    """Cutoffs within `EventSequences`, sorted by sequence and time. Every sequence has at least one.

    Attributes:
        sequence_indices: The sequence of each cutoff, shape [cutoff_count] like the attributes below.
        times: Microseconds since 1970.
        timeline_ends: The event index that follows the last visible event of the sequence's timeline.
    """

    sequence_indices: np.ndarray
    times: np.ndarray
    timeline_ends: np.ndarray


class VisibleRanges(NamedTuple):
    """The rows of one source that are visible at each of several cutoffs, as half-open ranges.

    Attributes:
        starts: Shape [cutoff_count].
        ends: Shape [cutoff_count].
        row_indices: If set, the ranges index this array instead of the source's rows. It is needed where the visible
            rows are not contiguous, as when some become known late.
    """

    starts: np.ndarray
    ends: np.ndarray
    row_indices: np.ndarray | None = None

    @property
    def counts(self) -> np.ndarray:
        """The number of visible rows at each cutoff."""
        return self.ends - self.starts

    def get_rows(self, positions: np.ndarray) -> np.ndarray:
        """Convert positions within the ranges to rows of the source."""
        return positions if self.row_indices is None else self.row_indices[positions]


class PreviousSnapshots(NamedTuple):
    """For each of several samples, the snapshot that precedes the visible one.

    Attributes:
        sequences: Its items, with one sequence for each sample.
        exists: Whether there is such a snapshot, which may be empty. Shape [sample_count].
        gaps: The microseconds from it to the visible snapshot, where it exists. Shape [sample_count].
    """

    sequences: EventSequences
    exists: np.ndarray
    gaps: np.ndarray


def gather_sample_sequences(
    store: EventStore, user_indices: np.ndarray, cutoff_times: np.ndarray, max_events: int
) -> EventSequences:
    """Return the latest `max_events` visible events of each sample. Both arrays have shape [sample_count]."""
    ranges = find_sample_ranges(store, user_indices, cutoff_times, max_events)
    return _merge_sources(store, user_indices, ranges)._replace(cutoff_times=cutoff_times)


def find_sample_ranges(
    store: EventStore, user_indices: np.ndarray, cutoff_times: np.ndarray, max_events: int
) -> list[VisibleRanges]:
    """Return the events of `gather_sample_sequences` as row ranges of each source."""
    last_event_times = np.full(len(user_indices), MIN_TIMESTAMP)
    for source in store.sources:
        if source.read_options.has_time:
            starts, ends = source.get_row_ranges(user_indices)
            has_rows = ends > starts
            last_event_times[has_rows] = np.maximum(last_event_times[has_rows], source.time[ends[has_rows] - 1])
    lookback_origins = np.where(cutoff_times == MAX_TIMESTAMP, last_event_times, cutoff_times)
    source_cutoff_times = np.repeat(cutoff_times[:, None], len(store.sources), axis=1)
    return _find_latest_ranges(store, user_indices, source_cutoff_times, max_events, lookback_origins)


def gather_sequences(
    store: EventStore,
    user_indices: np.ndarray,
    cutoff_times: np.ndarray,
    max_events: int,
    lookback_origins: np.ndarray | None = None,
) -> EventSequences:
    """Return the latest visible events of each sequence, with a separate cutoff for each source.

    Args:
        store: The events.
        user_indices: Shape [sequence_count].
        cutoff_times: Shape [sequence_count, source_count].
        max_events: The limit for each sequence, which the sources share by max-min fairness.
        lookback_origins: The times from which `lookback` counts, shape [sequence_count]. None disables `lookback`.

    Returns:
        Sequences whose `cutoff_times` are `MAX_TIMESTAMP`, so that ages count from the last event.
    """
    ranges = _find_latest_ranges(store, user_indices, cutoff_times, max_events, lookback_origins)
    return _merge_sources(store, user_indices, ranges)


def gather_previous_snapshots(
    source: StoredSource, user_indices: np.ndarray, cutoff_times: np.ndarray, lookback_origins: np.ndarray
) -> PreviousSnapshots:
    """Return the second latest known snapshot within `lookback`. The arrays have shape [sample_count].

    `source` must be a snapshot source with times. In the result, it has the source index 0.
    """
    starts, known_ends, ends = _find_candidate_ranges(source, user_indices, cutoff_times, lookback_origins)
    if len(source.time):
        latest_starts = search_sorted_ranges(source.time, starts, known_ends, source.time[known_ends - 1])
        starts = search_sorted_ranges(source.time, starts, latest_starts, source.time[latest_starts - 1])
    rows, sample_indices = _list_known_rows(source, starts, ends, cutoff_times)
    gaps = np.zeros(len(user_indices), np.int64)
    gaps[sample_indices] = source.time[rows]  # With repeated indices, the last assignment wins.

    is_earlier = ~_get_latest_snapshot_mask(source, rows, sample_indices)
    rows = rows[is_earlier]
    sample_indices = sample_indices[is_earlier]
    exists = np.bincount(sample_indices, minlength=len(user_indices)) > 0
    gaps[sample_indices] -= source.time[rows]

    is_item = _get_latest_snapshot_mask(source, rows, sample_indices) & ~source.empty[rows]
    rows = rows[is_item]
    zeros = np.zeros(len(rows), np.int64)
    sequences = EventSequences(
        user_indices, cutoff_times, sample_indices[is_item], zeros, zeros, rows, source.time[rows]
    )
    return PreviousSnapshots(sequences, exists, gaps)


def iter_sample_sequences(
    store: EventStore, user_indices: np.ndarray, cutoff_times: np.ndarray, max_events: int
) -> Iterator[EventSequences]:
    """Yield `gather_sample_sequences` for consecutive chunks of the samples, each with a bounded number of events."""
    for chunk in iter_sample_chunks(store, user_indices, max_events):
        yield gather_sample_sequences(store, user_indices[chunk], cutoff_times[chunk], max_events)


def iter_sample_chunks(store: EventStore, user_indices: np.ndarray, max_events: int) -> Iterator[slice]:
    """Yield consecutive slices of the samples, such that the lookup of each reads a bounded number of rows."""
    row_counts = np.ones(len(user_indices), np.int64)
    for source in store.sources:
        starts, ends = source.get_row_ranges(user_indices)
        row_counts += ends - starts if source.max_delay else np.minimum(ends - starts, max_events)
    return (slice(start, stop) for start, stop in iter_bounded_ranges(row_counts, _EVENT_CHUNK_SIZE))


def count_visible_events(
    store: EventStore, user_indices: np.ndarray, cutoff_times: np.ndarray, max_events: int
) -> np.ndarray:
    """Return the length of each sample's sequence, which is at most `max_events`."""
    chunks = iter_sample_sequences(store, user_indices, cutoff_times, max_events)
    return np.concatenate([sequences.lengths for sequences in chunks])


def iter_bounded_ranges(sizes: np.ndarray, max_total: int) -> Iterator[tuple[int, int]]:
    """Yield consecutive (start, stop) ranges whose `sizes` sum to at most `max_total`, or that have one element."""
    cumulative_sizes = np.cumsum(sizes)
    start = 0
    while start < len(sizes):
        limit = cumulative_sizes[start] - sizes[start] + max_total
        stop = max(start + 1, int(np.searchsorted(cumulative_sizes, limit, "right")))
        yield start, stop
        start = stop


def _compute_group_offsets(sorted_group_indices: np.ndarray, group_count: int) -> np.ndarray:
    """Return CSR offsets of shape [group_count + 1]."""
    return np.searchsorted(sorted_group_indices, np.arange(group_count + 1))


def _find_latest_ranges(
    store: EventStore,
    user_indices: np.ndarray,
    cutoff_times: np.ndarray,
    max_events: int,
    lookback_origins: np.ndarray | None,
) -> list[VisibleRanges]:
    ranges_by_source = [
        _find_visible_ranges(source, user_indices, cutoff_times[:, source_index], max_events, lookback_origins)
        for source_index, source in enumerate(store.sources)
    ]
    allocations = allocate_max_min_fair(np.stack([ranges.counts for ranges in ranges_by_source], axis=1), max_events)
    return [
        ranges._replace(starts=ranges.ends - allocation)
        for ranges, allocation in zip(ranges_by_source, allocations.T, strict=True)
    ]


def _merge_sources(
    store: EventStore, user_indices: np.ndarray, ranges_by_source: list[VisibleRanges]
) -> EventSequences:
    columns_by_source = []
    for source_index, (source, ranges) in enumerate(zip(store.sources, ranges_by_source, strict=True)):
        positions, sequence_indices = concatenate_ranges(ranges.starts, ranges.counts)
        rows = ranges.get_rows(positions)
        if not source.read_options.ordered:
            rows = rows[np.lexsort((source.rank[rows], sequence_indices))]
        times = source.time[rows] if source.read_options.has_time else np.full(len(rows), MIN_TIMESTAMP)
        segments = np.full(len(rows), 0 if source.read_options.is_on_timeline else 1 + source_index)
        columns_by_source.append((sequence_indices, segments, np.full(len(rows), source_index), rows, times))

    cutoff_times = np.full(len(user_indices), MAX_TIMESTAMP)
    if len(store.sources) == 1:
        return EventSequences(user_indices, cutoff_times, *columns_by_source[0])
    sequences = EventSequences(user_indices, cutoff_times, *map(np.concatenate, zip(*columns_by_source, strict=True)))
    # The sort is stable, so equal times keep the order of the sources and of their files.
    timeline_times = np.where(sequences.segments == 0, sequences.times, 0)
    segment_keys = sequences.sequence_indices * (1 + len(store.sources)) + sequences.segments
    return sequences.take_events(np.lexsort((timeline_times, segment_keys)))


def _find_candidate_ranges(
    source: StoredSource, user_indices: np.ndarray, cutoff_times: np.ndarray, lookback_origins: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Find the rows whose times are within `lookback` and not past each cutoff.

    Returns:
        The start of each range; the end of its rows that are older than the longest delay, and so are known without a
        check; and its end.
    """
    options = source.read_options
    starts, ends = source.get_row_ranges(user_indices)
    if options.has_time:
        lookback = options.lookback_microseconds
        if lookback and lookback_origins is not None:
            starts = search_sorted_ranges(source.time, starts, ends, lookback_origins - lookback)
        ends = search_sorted_ranges(source.time, starts, ends, cutoff_times + options.include_as_of)
    else:
        ends = np.where(cutoff_times > MIN_TIMESTAMP, ends, starts)
    if not source.max_delay:
        return starts, ends, ends
    return starts, search_sorted_ranges(source.time, starts, ends, cutoff_times - source.max_delay), ends


def _find_visible_ranges(
    source: StoredSource,
    user_indices: np.ndarray,
    cutoff_times: np.ndarray,
    max_events: int,
    lookback_origins: np.ndarray | None,
) -> VisibleRanges:
    """Return only visible rows, which include at least the latest `max_events` at each cutoff."""
    options = source.read_options
    starts, known_ends, ends = _find_candidate_ranges(source, user_indices, cutoff_times, lookback_origins)

    # Rows that cannot be among the latest are skipped, so that the cost does not grow with the length of the history.
    if options.snapshot:
        if options.has_time and len(source.time):
            starts = search_sorted_ranges(source.time, starts, known_ends, source.time[known_ends - 1])
        rows, cutoff_indices = _list_known_rows(source, starts, ends, cutoff_times)
        is_latest = _get_latest_snapshot_mask(source, rows, cutoff_indices) & ~source.empty[rows]
        return _create_indirect_ranges(rows[is_latest], cutoff_indices[is_latest], len(user_indices))
    starts = np.maximum(starts, known_ends - max_events)
    if not source.max_delay:
        return VisibleRanges(starts, ends)

    recent_rows, cutoff_indices = concatenate_ranges(known_ends, ends - known_ends)
    is_known = source.get_visible_mask(recent_rows, cutoff_times[cutoff_indices])
    contiguous_ends = known_ends + np.bincount(cutoff_indices[is_known], minlength=len(user_indices))
    if (is_known == (recent_rows < contiguous_ends[cutoff_indices])).all():  # no unknown row precedes a known one
        return VisibleRanges(starts, contiguous_ends)
    rows, cutoff_indices = _list_known_rows(source, starts, ends, cutoff_times)
    return _create_indirect_ranges(rows, cutoff_indices, len(user_indices))


def _list_known_rows(
    source: StoredSource, starts: np.ndarray, ends: np.ndarray, cutoff_times: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows of each range that are known at its cutoff, and the cutoff index of each."""
    rows, cutoff_indices = concatenate_ranges(starts, ends - starts)
    if not source.max_delay:
        return rows, cutoff_indices
    is_known = source.get_visible_mask(rows, cutoff_times[cutoff_indices])
    return rows[is_known], cutoff_indices[is_known]


def _get_latest_snapshot_mask(source: StoredSource, rows: np.ndarray, cutoff_indices: np.ndarray) -> np.ndarray:
    """Return True for the `rows` in the last snapshot of their cutoff."""
    last_rows = rows[np.searchsorted(cutoff_indices, cutoff_indices, "right") - 1]
    is_latest = source.snapshot[rows] == source.snapshot[last_rows]
    if source.read_options.has_time:
        is_latest &= source.time[rows] == source.time[last_rows]
    return is_latest


def _create_indirect_ranges(rows: np.ndarray, cutoff_indices: np.ndarray, cutoff_count: int) -> VisibleRanges:
    offsets = _compute_group_offsets(cutoff_indices, cutoff_count)
    return VisibleRanges(offsets[:-1], offsets[1:], rows)
