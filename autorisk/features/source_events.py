"""Columnar access to the events that a batch of samples sees in one source."""

from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from autorisk.clock import MICROSECONDS_PER_DAY, MICROSECONDS_PER_HOUR, MIN_TIMESTAMP, convert_utc_to_local
from autorisk.data.event_store import EventStore, StoredSource
from autorisk.data.point_in_time import EventSequences, gather_previous_snapshots
from autorisk.features.segment_ops import EventSelection, HistorySegments, lookup_token_indices
from autorisk.fields.category import CategoryField
from autorisk.fields.tokens import UNKNOWN_TOKEN
from autorisk.utils.array_io import take_rows
from autorisk.utils.ragged import find_group_starts


def read_field_tokens(source: StoredSource, field_index: int, rows: np.ndarray) -> tuple[np.ndarray, EventSelection]:
    """Read the tokens of one field at the store rows `rows`.

    Returns:
        The tokens, and for each token the index of its event in `rows`. The second item is `slice(None)` if the
        field has exactly one token per event.
    """
    codes = source.codes[field_index]
    if codes.offsets is None:
        return codes.values.take(rows), slice(None)
    codes = codes.take(rows)
    return codes.values, codes.compute_event_indices()


def read_field_numbers(source: StoredSource, field_index: int, rows: np.ndarray) -> np.ndarray:
    """Read the raw values of a numeric field at the store rows `rows`, with NaN for missing values."""
    return take_rows(source.values.column(field_index), rows).to_numpy(zero_copy_only=False)


class SourceEvents:
    """The events that several samples see in one source, sorted by sample and then by time.

    Args:
        source: The source that holds the field values.
        sequences: One sequence for each sample, with the events of this source only.
        reference_times: The timestamp from which each sample's event ages are measured, shape [sample_count].

    Attributes:
        times: Event timestamps in microseconds, shape [event_count].
        histories: Groups the events by sample.
    """

    def __init__(self, source: StoredSource, sequences: EventSequences, reference_times: np.ndarray) -> None:
        if source.read_options.has_time and not source.read_options.ordered:
            sequences = sequences.take_events(np.lexsort((sequences.times, sequences.sequence_indices)))
        self.source = source
        self.times = sequences.times
        sample_indices = sequences.sequence_indices.astype(np.int64, copy=False)
        self.histories = HistorySegments(sample_indices, len(sequences.user_indices))
        self._sequences = sequences
        self._sample_reference_times = reference_times
        self._rows = sequences.row_indices
        self._reference_times = reference_times.repeat(self.histories.counts)
        self._field_indices = {field.name: index for index, field in enumerate(source.fitted.declared_fields)}
        self._token_cache: dict[str, tuple[np.ndarray, EventSelection]] = {}

    @cached_property
    def age_days(self) -> np.ndarray:
        """The days from each event to its sample's cutoff."""
        return (self._reference_times - self.times) / MICROSECONDS_PER_DAY

    @cached_property
    def is_new_timestamp(self) -> np.ndarray:
        """Whether each event is the first of its sample with that timestamp."""
        return find_group_starts(self.histories.index, self.times)

    @property
    def local_hours(self) -> np.ndarray:
        """The hours from the Unix epoch to each event, in the source's local time."""
        timezone = self.source.read_options.timezone
        local_times = convert_utc_to_local(self.times, timezone) if timezone else self.times
        return local_times // MICROSECONDS_PER_HOUR

    def read_previous_snapshot(self) -> tuple[SourceEvents, np.ndarray]:
        """Read the snapshot that precedes each sample's visible one.

        Returns:
            Its items, and the days between the two snapshots, shape [sample_count], or NaN if there is none.
        """
        reference_times = self._sample_reference_times
        sequences = self._sequences
        previous = gather_previous_snapshots(
            self.source, sequences.user_indices, sequences.cutoff_times, reference_times
        )
        gap_days = np.where(previous.exists, previous.gaps / MICROSECONDS_PER_DAY, np.nan)
        return SourceEvents(self.source, previous.sequences, reference_times), gap_days

    def get_plugin(self, field_name: str) -> Any:
        """Return the fitted `Field` plugin."""
        return self.source.fitted.fields[self._field_indices[field_name]].plugin

    def read_values(self, field_name: str, events: EventSelection = slice(None)) -> pa.Array:
        """Return the raw values of a field in the selected events."""
        return take_rows(self.source.values[field_name], self._rows[events])

    def read_age_days(self, field_name: str) -> np.ndarray:
        """Return the days from each value of a time field to its sample's cutoff, with NaN for missing values."""
        return self._compute_days_until(field_name, self._reference_times)

    def read_numbers(self, field_name: str) -> np.ndarray:
        """Return the values of a numeric or time field, with NaN for missing values.

        A time field gives the days from its value to the event, or to the cutoff if the source has no event times.
        """
        if self.get_plugin(field_name).reads == "number":
            return self.read_values(field_name).to_numpy(zero_copy_only=False)
        end_times = self.times if self.source.read_options.has_time else self._reference_times
        return self._compute_days_until(field_name, end_times)

    def _compute_days_until(self, field_name: str, end_times: np.ndarray) -> np.ndarray:
        start_times = self.read_values(field_name).cast(pa.int64()).to_numpy(zero_copy_only=False)
        return np.where(end_times == MIN_TIMESTAMP, np.nan, (end_times - start_times) / MICROSECONDS_PER_DAY)

    def read_tokens(self, field_name: str) -> tuple[np.ndarray, EventSelection]:
        """Return the result of `read_field_tokens` for these events, cached."""
        if field_name not in self._token_cache:
            self._token_cache[field_name] = read_field_tokens(self.source, self._field_indices[field_name], self._rows)
        return self._token_cache[field_name]

    def read_token_indices(self, field_name: str, selected_tokens: list[int]) -> tuple[np.ndarray, EventSelection]:
        """Like `read_tokens`, with each token replaced by its index in `selected_tokens`, or by their count."""
        tokens, event_indices = self.read_tokens(field_name)
        return lookup_token_indices(tokens, selected_tokens, np.int16), event_indices

    def factorize_values(self, field_name: str) -> np.ndarray:
        """Return a small integer id for each event. Two ids are equal if the raw values are, even out of vocabulary."""
        plugin = self.get_plugin(field_name)
        value_ids = np.zeros(len(self._rows), np.int64)
        unresolved_indices = np.arange(len(value_ids))
        if isinstance(plugin, CategoryField):  # Only unknown and hashed tokens stand for more than one value.
            value_ids[:] = self.read_tokens(field_name)[0]
            is_ambiguous = (value_ids == UNKNOWN_TOKEN) | (value_ids >= plugin.settings.max_values)
            unresolved_indices = np.flatnonzero(is_ambiguous)
        if len(unresolved_indices):
            raw_values = self.read_values(field_name, unresolved_indices)
            raw_ids = raw_values.dictionary_encode(null_encoding="encode").indices.to_numpy()
            value_ids[unresolved_indices] = value_ids.max() + 1 + raw_ids
        # NumPy uses a linear-time radix sort for integers of up to 16 bits.
        return value_ids.astype(np.min_scalar_type(value_ids.max(initial=0)))


def split_events_by_source(store: EventStore, sequences: EventSequences) -> dict[str, SourceEvents]:
    """Return the events of each source by source name, sorted by name."""
    reference_times = sequences.reference_times
    source_count = len(store.sources)
    events_by_source = {}
    for source_index, source in enumerate(store.sources):
        source_sequences = sequences.take_events(sequences.find_source_events(source_index, source_count))
        events_by_source[source.fitted.name] = SourceEvents(source, source_sequences, reference_times)
    return dict(sorted(events_by_source.items()))
