"""Compute the per-sample statistics of events and of user features.

Only a sample's most recent events are measured, so a long history neither costs more nor dilutes a recent change.
"""

import numpy as np
import pyarrow as pa

from autorisk.batch import ArrayCodes
from autorisk.clock import MAX_TIMESTAMP, MICROSECONDS_PER_DAY, MIN_TIMESTAMP
from autorisk.data.dataset import Dataset
from autorisk.data.event_store import EventStore, StoredSource
from autorisk.data.point_in_time import EventSequences
from autorisk.drift.statistics import RECENT_WINDOW_MICROSECONDS, Measurements, Observations, Statistic
from autorisk.features.segment_ops import compute_group_means
from autorisk.features.user_features import UserFeatureSpecs, get_column_slices, is_numeric
from autorisk.fields.tokens import MISSING_TOKEN, RESERVED_TOKEN_COUNT, UNKNOWN_TOKEN
from autorisk.utils.array_io import take_rows
from autorisk.utils.concurrency import thread_map

_MAX_EVENTS_PER_SOURCE = 100
_HASH_BITS = 40  # of a 64-bit sort key; the other 24 bits hold the sample index
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # 2**64 / golden ratio (Fibonacci hashing)


def measure_events(dataset: Dataset, keep_observations: bool = False) -> Measurements:
    """Compute the statistics of every source and field for each sample of `dataset`.

    Args:
        dataset: The samples and their events.
        keep_observations: Also return the raw values. Histograms need them, and they take much more memory.
    """
    sources = dataset.store.sources

    def measure_chunk(sequences: EventSequences) -> Measurements:
        measurements = Measurements()
        for source_index, source in enumerate(sources):
            events = sequences.take_events(sequences.find_source_events(source_index, len(sources)))
            _measure_source(source, events, measurements)
        return measurements if keep_observations else Measurements(measurements.statistics)

    chunks = dataset.iter_sequences(_MAX_EVENTS_PER_SOURCE * len(sources))
    return Measurements.concatenate(list(thread_map(measure_chunk, chunks)))


def get_last_event_times(store: EventStore) -> dict[str, int]:
    """Return the timestamp of each source's last event, or `MIN_TIMESTAMP` if it has no events or no times."""
    last_times = {}
    for source in store.sources:
        last_time = MIN_TIMESTAMP
        if source.read_options.has_time:
            last_rows = source.offsets[1:][np.diff(source.offsets) > 0] - 1
            last_time = int(source.time[last_rows].max(initial=MIN_TIMESTAMP))
        last_times[source.fitted.name] = last_time
    return last_times


def measure_user_features(specs: UserFeatureSpecs, matrices: dict[str, np.ndarray]) -> Measurements:
    """Compute the statistics of the user's features and baseline.

    Args:
        specs: The encoding of each column, by role.
        matrices: The encoded columns by role, as `read_user_features` returns them, shape [sample_count, width].
    """
    measurements = Measurements()
    columns = [
        (name, matrices[role][:, column_slice], role_specs[name])
        for role, role_specs in specs.items()
        for name, column_slice in get_column_slices(role_specs).items()
    ]
    if not columns:
        return measurements

    # One vectorised pass, since a request may have hundreds of columns. The results of categorical ones are unused.
    numbers = np.array([block[:, 0] for _, block, _ in columns], np.float64)
    flat_statistics = _compute_numeric_statistics(Observations.from_column(numbers.ravel()), numbers.size)
    del flat_statistics[Statistic.MAX_MAGNITUDE]  # equals MAGNITUDE for a single value
    flat_statistics[Statistic.MISSING_RATE] = np.isnan(numbers).astype(np.float64)
    numeric_statistics = {name: values.reshape(numbers.shape) for name, values in flat_statistics.items()}

    template = Observations.from_column(numbers[0])
    for column_index, (subject, block, spec) in enumerate(columns):
        if is_numeric(spec):
            values = numbers[column_index]
            statistics = {name: matrix[column_index] for name, matrix in numeric_statistics.items()}
            if spec:  # a special code such as "no hit" is not a missing value
                statistics[Statistic.MISSING_RATE] *= ~block[:, 1:].any(axis=1)
        else:  # one-hot, with the missing indicator in the last column
            is_missing = block[:, -1] > 0
            tokens = np.where(block.any(axis=1), RESERVED_TOKEN_COUNT + block.argmax(axis=1), UNKNOWN_TOKEN)
            values = np.where(is_missing, MISSING_TOKEN, tokens)
            statistics = {
                Statistic.UNKNOWN_RATE: np.where(is_missing, np.nan, values == UNKNOWN_TOKEN),
                Statistic.MISSING_RATE: is_missing.astype(np.float64),
            }
        measurements.observations[subject] = template._replace(values=values)
        measurements.statistics[subject] = statistics
    return measurements


def _measure_source(source: StoredSource, events: EventSequences, measurements: Measurements) -> None:
    """Add the statistics of `source` and of each of its fields to `measurements`."""
    sample_count = len(events.user_indices)
    sample_indices = events.sequence_indices
    last_times = np.full(sample_count, MIN_TIMESTAMP)
    np.maximum.at(last_times, sample_indices, events.times)
    is_recent = events.times >= last_times[sample_indices] - RECENT_WINDOW_MICROSECONDS
    source_statistics = _compute_activity_statistics(events, last_times, source.read_options.has_time)
    measurements.statistics[source.fitted.name] = source_statistics

    event_hashes = _mix_bits(events.times.view(np.uint64))
    for field, stored_codes in zip(source.fitted.declared_fields, source.codes, strict=False):
        subject = f"{source.fitted.name}.{field.name}"
        column = source.values[field.name]
        is_missing = np.zeros(len(sample_indices), bool)
        if column.null_count:
            is_missing = take_rows(column, events.row_indices).is_null().to_numpy(zero_copy_only=False)
        statistics = {
            Statistic.MISSING_RATE: compute_group_means(sample_indices, is_missing, sample_count),
            Statistic.RECENT_MISSING_RATE: compute_group_means(
                sample_indices[is_recent], is_missing[is_recent], sample_count
            ),
        }
        if field.plugin.reads in ("number", "time"):
            numbers = _read_numbers(source, column, events)
            observations = Observations(sample_indices, numbers, events.times, is_recent)
            event_hashes = _mix_bits(event_hashes ^ numbers.view(np.uint64))
            if field.plugin.reads == "number":
                statistics |= _compute_numeric_statistics(observations, sample_count)
            measurements.observations[subject] = observations
        elif field.plugin.tokens and stored_codes.values.ndim == 1:
            codes = ArrayCodes(stored_codes.values, stored_codes.offsets).take(events.row_indices)
            event_indices = codes.compute_event_indices()
            tokens = codes.values.astype(np.int64)
            observations = Observations(
                sample_indices[event_indices], tokens, events.times[event_indices], is_recent[event_indices]
            )
            token_sums = np.bincount(event_indices, tokens, len(sample_indices))
            event_hashes = _mix_bits(event_hashes ^ token_sums.astype(np.uint64))
            unknown_events = np.unique(event_indices[tokens == UNKNOWN_TOKEN])
            if len(unknown_events):  # hash the raw values, so that two different unknown values are not duplicates
                value_ids = take_rows(column, events.row_indices[unknown_events]).dictionary_encode().indices
                event_hashes[unknown_events] ^= _mix_bits(value_ids.fill_null(0).to_numpy().astype(np.uint64))
            if field.unk_rate is not None:  # the field has a vocabulary
                statistics |= _compute_unknown_rates(observations, sample_count)
            measurements.observations[subject] = observations
        measurements.statistics[subject] = statistics
    source_statistics[Statistic.DUPLICATE_RATE] = _compute_duplicate_rates(event_hashes, sample_indices, sample_count)


def _compute_activity_statistics(
    events: EventSequences, last_times: np.ndarray, has_time: bool
) -> dict[Statistic, np.ndarray]:
    """Compute the statistics of the number and timing of one source's events."""
    event_counts = events.lengths
    statistics = {
        Statistic.EMPTY_RATE: (event_counts == 0).astype(np.float64),
        Statistic.EVENT_COUNT: np.where(event_counts, event_counts, np.nan),
    }
    if not has_time:
        return statistics

    sample_count = len(last_times)
    sample_indices = events.sequence_indices
    has_cutoff = events.cutoff_times != MAX_TIMESTAMP
    is_in_window = events.times >= events.cutoff_times[sample_indices] - RECENT_WINDOW_MICROSECONDS
    recent_counts = np.bincount(sample_indices, is_in_window, sample_count)
    first_times = np.full(sample_count, MAX_TIMESTAMP)
    np.minimum.at(first_times, sample_indices, events.times)
    # Divide before subtracting: a difference with a sentinel timestamp would overflow int64.
    last_days = last_times / MICROSECONDS_PER_DAY
    recency_days = events.cutoff_times / MICROSECONDS_PER_DAY - last_days
    history_days = last_days - first_times / MICROSECONDS_PER_DAY
    statistics[Statistic.RECENT_EVENT_COUNT] = np.where(has_cutoff, recent_counts, np.nan)
    statistics[Statistic.RECENCY_DAYS] = np.where(has_cutoff & (event_counts > 0), recency_days, np.nan)
    statistics[Statistic.HISTORY_DAYS] = np.where(event_counts, history_days, np.nan)
    return statistics


def _read_numbers(source: StoredSource, column: pa.ChunkedArray, events: EventSequences) -> np.ndarray:
    """Return a numeric field's values, or a time field's offsets from the event time in days."""
    values = take_rows(column, events.row_indices)
    if not pa.types.is_timestamp(values.type):
        return values.to_numpy(zero_copy_only=False).astype(np.float64)
    # Absolute dates always drift: later events have later due dates.
    origins = events.times if source.read_options.has_time else 0
    return (values.cast(pa.int64()).to_numpy(zero_copy_only=False) - origins) / MICROSECONDS_PER_DAY


def _compute_numeric_statistics(observations: Observations, sample_count: int) -> dict[Statistic, np.ndarray]:
    is_present = ~np.isnan(observations.values)
    values = observations.values[is_present]
    sample_indices = observations.sample_indices[is_present]
    is_nonzero = values != 0
    nonzero_values = values[is_nonzero]
    nonzero_sample_indices = sample_indices[is_nonzero]
    magnitudes = np.abs(nonzero_values)
    max_magnitudes = np.zeros(sample_count)
    np.maximum.at(max_magnitudes, nonzero_sample_indices, magnitudes)
    return {
        Statistic.MAGNITUDE: np.exp(compute_group_means(nonzero_sample_indices, np.log(magnitudes), sample_count)),
        Statistic.MAX_MAGNITUDE: np.where(max_magnitudes > 0, max_magnitudes, np.nan),
        Statistic.NEGATIVE_RATE: compute_group_means(nonzero_sample_indices, nonzero_values < 0, sample_count),
        Statistic.ZERO_RATE: compute_group_means(sample_indices, ~is_nonzero, sample_count),
    }


def _compute_unknown_rates(observations: Observations, sample_count: int) -> dict[Statistic, np.ndarray]:
    is_present = observations.values != MISSING_TOKEN
    is_unknown = observations.values == UNKNOWN_TOKEN
    masks = {Statistic.UNKNOWN_RATE: is_present, Statistic.RECENT_UNKNOWN_RATE: is_present & observations.is_recent}
    return {
        name: compute_group_means(observations.sample_indices[mask], is_unknown[mask], sample_count)
        for name, mask in masks.items()
    }


def _compute_duplicate_rates(event_hashes: np.ndarray, sample_indices: np.ndarray, sample_count: int) -> np.ndarray:
    """Return the fraction of each sample's events that equal another of its events in time and in every field."""
    sample_bits = sample_indices.astype(np.uint64) << np.uint64(_HASH_BITS)
    keys = np.sort(sample_bits | event_hashes >> np.uint64(64 - _HASH_BITS))
    equals_next = keys[1:] == keys[:-1]
    is_duplicate = np.zeros(len(keys), bool)
    is_duplicate[1:] |= equals_next
    is_duplicate[:-1] |= equals_next
    # `sample_indices` is ascending, so it is still aligned with the sorted keys.
    return compute_group_means(sample_indices, is_duplicate, sample_count)


def _mix_bits(bits: np.ndarray) -> np.ndarray:
    """Apply one xorshift-multiply round to uint64 values."""
    return (bits ^ bits >> np.uint64(32)) * _HASH_MULTIPLIER
