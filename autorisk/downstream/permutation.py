"""Build event histories in which one field has the values of a background sample, to measure that field's effect."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from autorisk.clock import MIN_TIMESTAMP, get_arrow_timezone
from autorisk.data.dataset import Dataset
from autorisk.data.event_store import INDEX_COLUMNS, EventStore, StoredSource
from autorisk.data.point_in_time import EventSequences, gather_previous_snapshots
from autorisk.data.samples import SampleKeys
from autorisk.utils.array_io import take_rows
from autorisk.utils.ragged import compute_offsets, concatenate_ranges


class _VisibleRows(NamedTuple):
    """The events of one source that are visible to some samples, ordered by sample and then by time."""

    row_indices: np.ndarray
    lengths: np.ndarray  # The number of events of each sample.

    def align_to(self, template: _VisibleRows) -> np.ndarray:
        """Return one of these rows for each row of `template`, matching the latest first and repeating cyclically.

        A sample that has no rows here keeps those of `template`.
        """
        positions, sample_indices = concatenate_ranges(-template.lengths, template.lengths)  # -1 is the latest.
        lengths = self.lengths[sample_indices]
        has_rows = lengths > 0
        starts = compute_offsets(self.lengths)[sample_indices[has_rows]]
        aligned = template.row_indices.copy()
        aligned[has_rows] = self.row_indices[starts + positions[has_rows] % lengths[has_rows]]
        return aligned


def iter_field_replacements(
    dataset: Dataset,
    background: Dataset,
    is_selected: Callable[[str, str | None], bool] = lambda *_: True,
) -> Iterator[tuple[str, str | None, Dataset]]:
    """Replace each field in turn by the values of a background sample.

    Args:
        dataset: The samples to modify.
        background: One sample of the same store for each sample of `dataset`.
        is_selected: Given a source name and a field name, whether to yield that replacement.

    Yields:
        The source name, the field name, and the modified samples. The field name None denotes the number and the timing
        of the events: the sample's values are then assigned to the background's event times, relative to the cut-off.
    """
    sample_rows, sample_times = _find_visible_rows(dataset)
    background_rows, background_times = _find_visible_rows(background)
    has_no_time = (sample_times == MIN_TIMESTAMP) | (background_times == MIN_TIMESTAMP)
    time_shifts = np.where(has_no_time, 0, sample_times - background_times)
    no_shifts = np.zeros_like(time_shifts)
    # Each sample becomes a user of its own in a new store.
    user_ids = pa.array([f"{index:09}" for index in range(len(sample_times))])
    keys = SampleKeys(user_ids, as_of=dataset.samples.as_of)
    unchanged_sources = [
        _build_source(source, rows, no_shifts, [rows.row_indices] * len(source.fitted.declared_fields))
        for source, rows in zip(dataset.store.sources, sample_rows, strict=True)
    ]

    def build_dataset(source_index: int, replacement: StoredSource) -> Dataset:
        sources = [*unchanged_sources[:source_index], replacement, *unchanged_sources[source_index + 1 :]]
        modified = Dataset(dataset.config, EventStore(user_ids, sources, dataset.store.timestamp_kinds), keys)
        modified.user_indices = np.arange(len(keys))
        return modified

    for source_index, source in enumerate(dataset.store.sources):
        own_rows = sample_rows[source_index]
        other_rows = background_rows[source_index]
        fields = source.fitted.declared_fields
        if is_selected(source.fitted.name, None):
            retimed = _build_source(source, other_rows, time_shifts, [own_rows.align_to(other_rows)] * len(fields))
            yield source.fitted.name, None, build_dataset(source_index, retimed)
        for field_index, field in enumerate(fields):
            if not is_selected(source.fitted.name, field.name):
                continue
            value_rows = [own_rows.row_indices] * len(fields)
            value_rows[field_index] = other_rows.align_to(own_rows)
            replacement = _build_source(source, own_rows, no_shifts, value_rows)
            yield source.fitted.name, field.name, build_dataset(source_index, replacement)


def _find_visible_rows(dataset: Dataset) -> tuple[list[_VisibleRows], np.ndarray]:
    """Return the visible rows of each source, and for each sample the time that event ages are measured from."""
    chunks = list(dataset.iter_sequences())
    visible_rows = []
    for source_index, source in enumerate(dataset.store.sources):
        chunk_rows = [_find_source_rows(source, source_index, chunk) for chunk in chunks]
        visible_rows.append(_VisibleRows(*map(np.concatenate, zip(*chunk_rows, strict=True))))
    return visible_rows, np.concatenate([chunk.reference_times for chunk in chunks])


def _find_source_rows(source: StoredSource, source_index: int, sequences: EventSequences) -> _VisibleRows:
    """Return the rows that the aggregates read. They include the snapshot before a visible one that is not empty."""
    parts = [sequences.take_events(sequences.source_indices == source_index)]
    if source.read_options.snapshot and source.read_options.has_time:
        previous = gather_previous_snapshots(
            source, sequences.user_indices, sequences.cutoff_times, sequences.reference_times
        ).sequences
        parts.append(previous.take_events(parts[0].lengths[previous.sequence_indices] > 0))
    row_indices = np.concatenate([part.row_indices for part in parts])
    sample_indices = np.concatenate([part.sequence_indices for part in parts])
    lengths = np.bincount(sample_indices, minlength=len(sequences.user_indices))
    return _VisibleRows(row_indices[np.lexsort((row_indices, sample_indices))], lengths)


def _build_source(
    source: StoredSource, events: _VisibleRows, time_shifts: np.ndarray, value_rows: list[np.ndarray]
) -> StoredSource:
    """Build an in-memory source with one user for each sample.

    Args:
        source: The source to copy from.
        events: The rows that provide the number of events and their timestamps.
        time_shifts: Microseconds to add to the timestamps of each sample.
        value_rows: For each declared field, the row that provides its value in each event.
    """
    fitted = source.fitted
    has_time = source.read_options.has_time
    timezone = source.read_options.timezone
    local_type = pa.timestamp("us", timezone and get_arrow_timezone(timezone))
    index_columns = {name: getattr(source, name)[events.row_indices] for name in INDEX_COLUMNS if hasattr(source, name)}
    if has_time:
        for name in ("time", "known"):
            index_columns[name] = index_columns[name] + np.repeat(time_shifts, events.lengths)

    columns = {}
    codes = []
    for field_index, (field, rows) in enumerate(zip(fitted.declared_fields, value_rows, strict=True)):
        column = take_rows(source.values[field.name], rows)
        if has_time and field.plugin.reads == "time":  # A value such as a due date keeps its offset from its event.
            column = pc.add(column, pa.array(index_columns["time"] - source.time[rows], pa.duration("us")))
            codes.append(field.plugin.encode_arrays(column.cast(local_type)))
        else:
            codes.append(source.codes[field_index].take(rows))
        columns[f"f{field_index}"] = column
    if has_time:  # The last field encodes the event time.
        codes.append(fitted.fields[-1].plugin.encode_arrays(pa.array(index_columns["time"]).cast(local_type)))
    offsets = np.append(0, events.lengths.cumsum())
    return StoredSource(fitted, pa.table(columns), offsets, index_columns, codes, source.max_delay)
