"""The samples and events that a trained model is applied to, and the checks that they suit the model."""

import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from datetime import date
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from autorisk.config import Config, ConfigLike, SourceConfig
from autorisk.data.cutoffs import generate_periodic_samples
from autorisk.data.event_store import EventStore
from autorisk.data.point_in_time import UNLIMITED_EVENTS, EventSequences, iter_sample_sequences
from autorisk.data.samples import SampleKeys, get_common_timestamp_kind, parse_timestamp
from autorisk.data.schema import FittedSource, get_training_timestamp_kind
from autorisk.data.users import check_user_overlap, find_user_indices
from autorisk.errors import InputError
from autorisk.io.parsing.timestamps import TimestampKind
from autorisk.utils.array_io import memory_map_table, write_record_batches
from autorisk.utils.progress import log_progress
from autorisk.utils.temporary_directory import create_temporary_directory

logger = logging.getLogger(__name__)

REDACTED = "(withheld)"  # replaces filter values that may be personal data in a model directory
MIN_USERS_FOR_OVERLAP_CHECK = 20  # a few new applicants may all have no events
_SAMPLE_CHUNK_SIZE = 32_768
# Regrouping by user spills to disk, which does not pay off if few samples are outside their user's last chunk.
_MAX_SCATTERED_FRACTION = 0.05


@dataclass(frozen=True)
class DataSelection:
    """Replacements for a run's own data. A table is a path, a pandas DataFrame or an Arrow table.

    Attributes:
        config: A config that replaces the run's.
        sources: Tables that replace single sources, by source name.
        samples: A table that replaces the sample table.
        as_of: One cutoff time for all samples.
    """

    config: ConfigLike | None = None
    sources: Mapping[str, Any] | None = None
    samples: Any = None
    as_of: str | date | None = None

    @property
    def is_default(self) -> bool:
        """Whether nothing is replaced, which selects the run's own data."""
        return all(replacement is None for replacement in (self.config, self.sources, self.samples, self.as_of))


@dataclass
class Dataset:
    """Samples, with the store that holds the events of their users."""

    config: Config
    store: EventStore
    samples: SampleKeys

    @cached_property
    def user_indices(self) -> np.ndarray:
        """Each sample's user index in the store, or -1 for a user who is in no source."""
        return find_user_indices(self.samples.user_ids, self.store.user_ids)

    def iter_sequences(self, max_events: int | None = None) -> Iterator[EventSequences]:
        """Yield the visible events of each sample, or its latest `max_events`, in order and in bounded chunks."""
        max_events = max_events or UNLIMITED_EVENTS
        return iter_sample_sequences(self.store, self.user_indices, self.samples.cutoff_times, max_events)

    def select(self, rows: slice | np.ndarray) -> Dataset:
        """Return the samples in a slice or at an array of indices, with the same store."""
        subset = Dataset(self.config, self.store, self.samples.select(rows))
        subset.user_indices = self.user_indices[rows]  # a new lookup would hash all of the store's user ids again
        return subset

    def get_chunk_slices(self) -> list[slice]:
        """Divide the samples into consecutive chunks whose results fit in memory."""
        return [slice(start, start + _SAMPLE_CHUNK_SIZE) for start in range(0, len(self.samples), _SAMPLE_CHUNK_SIZE)]

    def map_chunks(self, compute_table: Callable[[np.ndarray], pa.Table]) -> Iterator[pa.Table]:
        """Compute one output row for each sample, and yield the rows in sample order, a chunk at a time.

        A user's samples share computation, so they are passed to `compute_table` together. If they are far apart in
        the sample table, the results are buffered on disk and reordered.

        Args:
            compute_table: Maps ascending sample indices to a table with one row for each.
        """
        chunks = self.get_chunk_slices()
        sample_count = len(self.samples)
        if self._count_scattered_samples() <= _MAX_SCATTERED_FRACTION * sample_count:
            tables = (compute_table(np.arange(*chunk.indices(sample_count))) for chunk in chunks)
            yield from log_progress(tables, "Finished", "samples", sample_count)
            return

        user_order = np.argsort(self.user_indices, kind="stable")
        groups = [np.sort(user_order[chunk]) for chunk in chunks]
        with create_temporary_directory() as directory:
            buffer_path = directory / "rows.arrow"
            results = (compute_table(group).combine_chunks().to_batches()[0] for group in groups)
            batches = log_progress(results, "Finished", "samples", sample_count)
            first_batch = next(batches)
            write_record_batches(buffer_path, first_batch.schema, chain([first_batch], batches))
            buffered_batches = memory_map_table(buffer_path).to_batches()
            for chunk in chunks:
                yield _gather_chunk(chunk, groups, buffered_batches)

    def _count_scattered_samples(self) -> int:
        """Count the samples that are in another chunk than the last sample of their user."""
        sample_indices = np.flatnonzero(self.user_indices >= 0)
        user_indices = self.user_indices[sample_indices]
        chunk_indices = sample_indices // _SAMPLE_CHUNK_SIZE
        last_chunk_by_user = np.zeros(len(self.store.user_ids), np.int64)
        last_chunk_by_user[user_indices] = chunk_indices
        return int((last_chunk_by_user[user_indices] != chunk_indices).sum())


def _gather_chunk(chunk: slice, groups: list[np.ndarray], batches: list[pa.RecordBatch]) -> pa.Table:
    """Return the rows of the samples in `chunk`, in order. `batches[i]` has the rows of the samples `groups[i]`."""
    index_slices = []
    batch_slices = []
    for group, batch in zip(groups, batches, strict=True):
        start, stop = np.searchsorted(group, [chunk.start, chunk.stop])
        index_slices.append(group[start:stop])
        batch_slices.append(batch[start:stop])
    return pa.Table.from_batches(batch_slices).take(np.argsort(np.concatenate(index_slices)))


def build_dataset(config: Config, store: EventStore, samples: SampleKeys | None, as_of: str | date | None) -> Dataset:
    """Combine a store with samples, and check that their times are comparable with those of training.

    Args:
        config: The config that the store was read with.
        store: The events.
        samples: The samples, whose cutoffs `as_of` overwrites in place. If None, `samples.every` generates them, or
            else each user of the store is one sample.
        as_of: One cutoff time for all samples.
    """
    training_kind = get_training_timestamp_kind(store.schema)
    for config_key, kind in store.timestamp_kinds.items():
        if kind and kind != training_kind:
            needs_timezone = kind == TimestampKind.NAIVE and training_kind == TimestampKind.ZONED
            hint = "set its `timezone`" if needs_timezone else "use the same format as in training"
            expected = training_kind.description if training_kind else "events without times"
            raise InputError(f"{config_key}: has {kind.description}, and the model was trained on {expected}; {hint}")

    cutoff_kind = None if samples is None else samples.timestamp_kind
    timestamp_kind = get_common_timestamp_kind(
        {"the events' time": training_kind} | store.timestamp_kinds | {"samples.as_of": cutoff_kind}
    )
    cutoff_time = None if as_of is None else parse_timestamp(as_of, "as_of", config, timestamp_kind)
    if samples is None:
        if config.samples and config.samples.every:
            return Dataset(config, store, generate_periodic_samples(config, store, cutoff_time))
        samples = SampleKeys(store.user_ids)
    if cutoff_time is not None:
        samples.as_of = np.full(len(samples), cutoff_time)
        samples.timestamp_kind = timestamp_kind
    return Dataset(config, store, samples)


def restrict_to_model_sources(config: Config, schema: list[FittedSource]) -> Config:
    """Return `config` with only the sources and fields of `schema`, in the schema's order."""
    sources = {fitted.name: fitted.align_source(config.sources[fitted.name]) for fitted in schema}
    return config.model_copy(update={"sources": sources})


def has_cutoffs(config: Config) -> bool:
    """Return whether the config's samples have cutoff times."""
    return bool(config.samples and config.samples.as_of)


def check_cutoffs_present(training_config: Config, config: Config) -> None:
    """Raise `InputError` if training had cutoffs and `config` has none, since its samples would see future events."""
    if has_cutoffs(training_config) and not has_cutoffs(config):
        raise InputError(
            "samples.as_of: the model was trained with cut-offs, and without them a sample would see later events; "
            "give `samples` with an `as_of` column, or one date for all as --as-of"
        )


def check_sources_support_cutoffs(sources: Mapping[str, SourceConfig]) -> None:
    """Raise `InputError` for a source that has no time column and is not static."""
    for name, source in sources.items():
        if not source.time and not source.static:
            raise InputError(
                f"sources.{name}: has no `time`, so it cannot be cut at `as_of`; "
                "set `static: true` if its rows were always known"
            )


def check_sample_users(dataset: Dataset) -> None:
    """Warn about samples whose user is in no source, and raise `InputError` if the ids appear to be mismatched.

    Such samples are not an error in themselves, because a new applicant may have no events.
    """
    absent_count = int((dataset.user_indices < 0).sum())
    if not absent_count:
        return
    ids = dataset.samples.user_ids
    store_ids = dataset.store.user_ids
    unique_ids = pc.unique(ids)
    if len(store_ids) and len(unique_ids) >= MIN_USERS_FOR_OVERLAP_CHECK:
        check_user_overlap("samples", unique_ids, store_ids, ", or give new users' events with --source")
    hint = ""
    if absent_count == len(ids):
        _check_leading_zeros(ids, store_ids)
        hint = "; if their events are in other files, name those with --source"
    logger.warning("warning: %s of %s samples are of users in no source%s", f"{absent_count:,}", f"{len(ids):,}", hint)


def _check_leading_zeros(ids: pa.Array, store_ids: pa.Array) -> None:
    """Raise if ids match only without their leading zeros, as when one table's ids were read as numbers."""
    user_indices = find_user_indices(pc.utf8_ltrim(ids, "0"), pc.utf8_ltrim(store_ids, "0"))
    is_match = user_indices >= 0
    if is_match.any():
        row = int(is_match.argmax())
        store_id = store_ids[int(user_indices[row])].as_py()
        raise InputError(
            f"samples: have user {ids[row].as_py()!r} where the sources have {store_id!r}, and no user in common; "
            "format the ids identically, and read them as text"
        )
