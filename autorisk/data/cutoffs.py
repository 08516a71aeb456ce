"""Periodic samples, which `samples.every` generates from the events alone."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from autorisk.clock import MIN_TIMESTAMP
from autorisk.config import Config
from autorisk.data.calendar import Calendar
from autorisk.data.event_store import EventStore, StoredSource
from autorisk.data.external_sort import EventTables
from autorisk.data.samples import (
    SampleKeys,
    TimestampKinds,
    get_common_timestamp_kind,
    get_local_timezone,
    read_samples,
)
from autorisk.errors import InputError
from autorisk.utils.ragged import concatenate_ranges, find_group_starts

_MAX_SAMPLE_COUNT = 100_000_000
_EVENT_CHUNK_SIZE = 4_000_000


class _SourceTimes(NamedTuple):
    """The time columns of one source. User u has the rows from `offsets[u]` up to `offsets[u + 1]`."""

    offsets: np.ndarray
    event_times: np.ndarray
    known_times: np.ndarray


def load_samples(config: Config, store: EventStore) -> SampleKeys:
    """Return the config's samples, whether they are a table or are generated from the events."""
    assert config.samples
    if config.samples.every:
        return generate_periodic_samples(config, store)
    return read_samples(config.samples, config.split.column if config.split else None)


def generate_periodic_samples(config: Config, store: EventStore, cutoff_time: int | None = None) -> SampleKeys:
    """Return a sample for each active user at each cutoff of `samples.every`, or only at `cutoff_time` if it is set."""
    sources = [
        _SourceTimes(source.offsets, source.time, _compute_activation_times(source))
        for source in store.sources
        if source.read_options.has_time
    ]
    return _generate_active_samples(config, store.user_ids, sources, store.timestamp_kinds, cutoff_time)


def generate_provisional_samples(config: Config, events: EventTables) -> SampleKeys:
    """Return the samples of `samples.every` before the store exists, to determine what pretraining may see.

    Every event counts as known at its own time. The result is therefore a superset of `generate_periodic_samples`, and
    no user's first cutoff is too late.
    """
    sources = []
    for name, source_events in events.sources.items():
        if config.sources[name].time:
            event_times = source_events.table["time"].to_numpy()
            known_times = event_times - 1 if config.sources[name].include_as_of else event_times
            sources.append(_SourceTimes(events.compute_offsets(name), event_times, known_times))
    samples = _generate_active_samples(config, events.user_ids, sources, events.timestamp_kinds, None)
    if not len(samples):
        raise InputError("samples.every: no cut-off falls between the first event and the last; choose a shorter step")
    return samples


def _compute_activation_times(source: StoredSource) -> np.ndarray:
    """Return for each event the last timestamp before the first cutoff at which it is visible."""
    if not source.read_options.include_as_of:
        return source.known
    is_visible_at_once = source.read_options.get_visible_mask(source.time, source.known, source.time)
    return np.where(is_visible_at_once, source.time, source.known) - 1


def _generate_active_samples(
    config: Config,
    user_ids: pa.Array,
    sources: Sequence[_SourceTimes],
    timestamp_kinds: TimestampKinds,
    cutoff_time: int | None,
) -> SampleKeys:
    """Return the samples ordered by cutoff time, then by user."""
    assert config.samples and config.samples.every
    calendar = Calendar(get_local_timezone(config), get_common_timestamp_kind(timestamp_kinds))
    sources = [source for source in sources if len(source.event_times)]
    if not sources:
        return SampleKeys(user_ids[:0], as_of=np.zeros(0, np.int64), timestamp_kind=calendar.timestamp_kind)

    if cutoff_time is None:
        first_event_time = min(int(source.event_times.min()) for source in sources)
        coverage_end = max(calendar.compute_coverage(source.event_times)[1] for source in sources)
        cutoff_times = calendar.list_period_starts(config.samples.every, first_event_time, coverage_end)
    else:
        cutoff_times = np.array([cutoff_time])
    if config.samples.active_within:
        window_starts = calendar.shift(cutoff_times, config.samples.active_within, -1)
    else:
        window_starts = np.full(len(cutoff_times), MIN_TIMESTAMP)

    pair_indices = _find_active_pairs(sources, cutoff_times, window_starts)
    user_indices, cutoff_indices = np.divmod(pair_indices, max(1, len(cutoff_times)))
    order = np.argsort(cutoff_indices, kind="stable")
    return SampleKeys(
        user_ids.take(user_indices[order]),
        as_of=cutoff_times[cutoff_indices[order]],
        timestamp_kind=calendar.timestamp_kind,
    )


def _find_active_pairs(
    sources: Sequence[_SourceTimes], cutoff_times: np.ndarray, window_starts: np.ndarray
) -> np.ndarray:
    """Find the (user, cutoff) pairs at which the user has a known event since the cutoff's window start.

    An event makes its user active at a range of consecutive cutoffs, so the result is the union of those ranges.

    Returns:
        Ascending flat indices `user_index * len(cutoff_times) + cutoff_index`.
    """
    start_chunks = []
    stop_chunks = []
    for offsets, event_times, known_times in sources:
        for first_row in range(0, len(event_times), _EVENT_CHUNK_SIZE):
            rows = np.arange(first_row, min(len(event_times), first_row + _EVENT_CHUNK_SIZE))
            user_bases = (np.searchsorted(offsets, rows, "right") - 1) * len(cutoff_times)
            starts = user_bases + np.searchsorted(cutoff_times, known_times[rows], "right")
            stops = user_bases + np.searchsorted(window_starts, event_times[rows], "right")
            is_distinct = find_group_starts(starts, stops)
            start_chunks.append(starts[is_distinct])
            stop_chunks.append(stops[is_distinct])

    starts = np.concatenate(start_chunks)
    order = np.argsort(starts, kind="stable")
    starts = starts[order]
    stops = np.concatenate(stop_chunks)[order]
    # Trim from each range what the preceding ranges cover.
    starts[1:] = np.maximum(starts[1:], np.maximum.accumulate(stops)[:-1])
    lengths = np.maximum(stops - starts, 0)
    if lengths.sum() > _MAX_SAMPLE_COUNT:
        raise InputError(
            f"samples.every: makes {lengths.sum():,} samples, and the limit is {_MAX_SAMPLE_COUNT:,}; "
            "choose a longer step, or set `active_within`"
        )
    return concatenate_ranges(starts, lengths)[0]
