"""The per-event features of a training store, computed once and memory-mapped, so that a batch only gathers rows."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from autorisk.batch import ArrayCodes
from autorisk.clock import MAX_TIMESTAMP
from autorisk.data.event_store import DiskEventStore, StoredSource
from autorisk.data.point_in_time import EventSequences, iter_bounded_ranges
from autorisk.errors import InputError
from autorisk.model.inputs.event_features import EventFeaturizer
from autorisk.model.inputs.temporal_features import FeatureCache, TemporalFeaturizer
from autorisk.utils.array_io import append_array, memory_map_array
from autorisk.utils.concurrency import thread_map
from autorisk.utils.progress import log_progress
from autorisk.utils.ragged import concatenate_ranges
from autorisk.utils.temporary_directory import create_temporary_directory

_EVENT_CHUNK_SIZE = 131_072


@contextmanager
def open_feature_cache(store: DiskEventStore, featurizer: TemporalFeaturizer) -> Iterator[FeatureCache]:
    """Compute the features of every event stream into a directory of the store, which is removed after the block.

    They are computed on whole histories. A feature depends on preceding events only, so held-out events affect no
    feature that training reads. Other sources are not cached, because their visible rows depend on the cutoff.
    """
    with create_temporary_directory(store.directory) as directory:
        cache = {}
        for index in featurizer.stream_indices:
            source = store.sources[index]
            values_path = directory / f"values{index}.npy"
            rows_path = directory / f"rows{index}.npy"
            try:
                for chunk in _iter_feature_chunks(source, index, featurizer.event_featurizers[index]):
                    assert chunk.rows is not None
                    append_array(values_path, chunk.values)
                    append_array(rows_path, chunk.rows)
            except OSError as error:
                raise InputError(f"{store.directory}: cannot write the event features ({error})") from None
            cache[index] = ArrayCodes(memory_map_array(values_path), rows=memory_map_array(rows_path))
        yield cache


def _iter_feature_chunks(source: StoredSource, source_index: int, featurizer: EventFeaturizer) -> Iterator[ArrayCodes]:
    event_counts = np.diff(source.offsets)

    def transform_users(user_range: tuple[int, int]) -> ArrayCodes:
        users = np.arange(*user_range)
        rows, sequence_indices = concatenate_ranges(source.offsets[users], event_counts[users])
        events = EventSequences(
            user_indices=users,
            cutoff_times=np.full(len(users), MAX_TIMESTAMP),
            sequence_indices=sequence_indices,
            segments=np.zeros_like(rows),
            source_indices=np.full_like(rows, source_index),
            row_indices=rows,
            times=source.time[rows],
        )
        return featurizer.transform(source, events).to_codes()

    chunks = thread_map(transform_users, iter_bounded_ranges(event_counts, _EVENT_CHUNK_SIZE))
    return log_progress(chunks, "Computing event features", "events", len(source.time), lambda chunk: chunk.event_count)
