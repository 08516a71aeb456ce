"""Encoding of sorted events into an event store, on disk or in memory."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from autorisk.batch import ArrayCodes
from autorisk.data.event_store import DERIVED_COLUMNS_FILE, INDEX_COLUMNS, USERS_FILE, EventStore, StoredSource
from autorisk.data.external_sort import EventTables, SortedEvents, iter_batches_with_users
from autorisk.data.schema import FittedSource
from autorisk.data.schema_io import save_schema
from autorisk.data.store_metadata import SourceStatistics, StoreFingerprint, StoreMetadata
from autorisk.data.text_vectors import add_text_vectors, write_text_vectors
from autorisk.data.unknown_tokens import UnknownTokenCounter
from autorisk.io.parsing.arrays import to_numpy_mask
from autorisk.utils.array_io import append_array, write_record_batches
from autorisk.utils.concurrency import thread_map
from autorisk.utils.progress import log_progress


class _EncodedBatch(NamedTuple):
    events: pa.RecordBatch
    user_indices: np.ndarray
    index_columns: dict[str, np.ndarray]
    field_codes: list[ArrayCodes]


def build_memory_store(schema: list[FittedSource], events: EventTables) -> EventStore:
    """Encode a small set of events, such as those of one request, without writing to disk."""
    sources = []
    for fitted in schema:
        table = events.sources[fitted.name].table
        batch = pa.record_batch([column.combine_chunks() for column in table.columns], schema=table.schema)
        batch = fitted.add_derived_columns(batch)
        table = pa.table(batch)
        index_columns = _compute_index_columns(fitted, batch)
        codes = fitted.encode(batch)
        for field_index, field in enumerate(fitted.declared_fields):
            if vectorizer := field.plugin.vectorizer:
                codes[field_index] = add_text_vectors(codes[field_index], vectorizer, table[f"f{field_index}"])
        offsets = events.compute_offsets(fitted.name)
        sources.append(StoredSource(fitted, table, offsets, index_columns, codes, _compute_max_delay(index_columns)))
    return EventStore(events.user_ids, sources, events.timestamp_kinds)


def write_store(
    directory: Path,
    schema: list[FittedSource],
    events: EventTables[SortedEvents],
    *,
    fingerprint: StoreFingerprint | None = None,
    training_masks: dict[str, list[np.ndarray]] | None = None,
    cache_directory: Path | None = None,
) -> None:
    """Complete a store in the `directory` into which `events` were sorted.

    Args:
        directory: The store's directory.
        schema: The fitted sources. With `training_masks`, the `unk_rate` of each field is set.
        events: The result of `sort_sources`.
        fingerprint: The hashes of a training store's inputs.
        training_masks: For a training store, `TrainingRows.masks` by source name.
        cache_directory: A store with the same schema, whose text vectors are reused.
    """
    users = pa.record_batch({"user": events.user_ids})
    write_record_batches(directory / USERS_FILE, users.schema, [users])
    source_statistics = []
    for source_index, fitted in enumerate(schema):
        source_directory = directory / str(source_index)
        source_events = events.sources[fitted.name]
        masks = training_masks[fitted.name] if training_masks else None
        statistics = write_codes(source_directory, fitted, source_events, events.compute_offsets(fitted.name), masks)
        source_statistics.append(statistics)
        source_cache = cache_directory / str(source_index) if cache_directory else None
        for field_index, field in enumerate(fitted.declared_fields):
            if vectorizer := field.plugin.vectorizer:
                column = source_events.table[f"f{field_index}"]
                write_text_vectors(source_directory, field_index, vectorizer, column, source_cache)
            if training_masks:
                field.unk_rate = statistics.training_tokens.unk_rates.get(field.name)
    save_schema(schema, directory)
    StoreMetadata(fingerprint or {}, events.timestamp_kinds, source_statistics).save(directory)


def write_codes(
    directory: Path,
    fitted: FittedSource,
    events: SortedEvents,
    offsets: np.ndarray,
    training_masks: list[np.ndarray] | None,
) -> SourceStatistics:
    """Encode one source, and write its offsets, index columns and codes into `directory`.

    Args:
        directory: The source's directory in the store.
        fitted: The source's schema.
        events: The source's sorted events.
        offsets: The CSR offsets of `events`, shape [user_count + 1].
        training_masks: For each batch, True for the training rows. Without it, the rows up to
            `fitted.last_training_time` take their role in the `[UNK]` statistics.
    """

    def encode_batch(batch_with_users: tuple[pa.RecordBatch, np.ndarray]) -> _EncodedBatch:
        batch, user_indices = batch_with_users
        batch = fitted.add_derived_columns(batch)
        return _EncodedBatch(batch, user_indices, _compute_index_columns(fitted, batch), fitted.encode(batch))

    np.save(directory / "offsets.npy", offsets)
    table = events.table
    # A source without events still needs its files, with the right dtypes.
    empty_batch = (pa.RecordBatch.from_pylist([], table.schema), np.zeros(0, np.int64))
    batches = iter_batches_with_users(table, offsets) if len(table) else [empty_batch]
    encoded_batches = log_progress(
        thread_map(encode_batch, batches),
        f"Encoding {fitted.name}",
        "events",
        len(table),
        lambda item: len(item.events),
    )

    if fitted.amount_extractors:
        encoded_batches = _write_derived_columns(directory / DERIVED_COLUMNS_FILE, fitted, encoded_batches)

    max_delay = 0
    training_counter = UnknownTokenCounter(fitted, len(offsets) - 1)
    held_out_counter = UnknownTokenCounter(fitted, len(offsets) - 1)
    for batch_index, (batch, user_indices, index_columns, field_codes) in enumerate(encoded_batches):
        for name, column in index_columns.items():
            append_array(directory / f"{name}.npy", column)
        for field_index, codes in enumerate(field_codes):
            _append_codes(directory, field_index, codes)
        max_delay = max(max_delay, _compute_max_delay(index_columns))
        is_event = ~to_numpy_mask(batch["empty"]) if fitted.read_options.snapshot else np.ones(len(batch), bool)
        is_training = training_masks[batch_index] if training_masks else _get_training_period_mask(fitted, batch)
        training_counter.update(field_codes, user_indices, is_event & is_training)
        held_out_counter.update(field_codes, user_indices, is_event & ~is_training)
    return SourceStatistics(
        max_delay=max_delay,
        training_tokens=training_counter.compute_statistics(),
        held_out_tokens=held_out_counter.compute_statistics(),
        unmatched_row_count=events.unmatched_row_count,
        skipped_row_count=events.skipped_row_count,
    )


def _write_derived_columns(
    path: Path, fitted: FittedSource, batches: Iterable[_EncodedBatch]
) -> Iterator[_EncodedBatch]:
    """Pass `batches` through, and write their columns of amounts in text to an Arrow file."""
    field_indices = range(len(fitted.input_fields), len(fitted.declared_fields))
    schema = pa.schema({f"f{field_index}": pa.float64() for field_index in field_indices})
    with pa.OSFile(str(path), "wb") as file, pa.ipc.new_file(file, schema) as writer:
        for batch in batches:
            writer.write_batch(batch.events.select(schema.names))
            yield batch


def _append_codes(directory: Path, field_index: int, codes: ArrayCodes) -> None:
    total_value_count = append_array(directory / f"codes{field_index}.npy", codes.values)
    if codes.offsets is None:
        return
    offsets_path = directory / f"codes{field_index}_offsets.npy"
    new_offsets = codes.offsets[1:] if offsets_path.exists() else codes.offsets  # only the first batch adds the 0
    append_array(offsets_path, total_value_count - len(codes.values) + new_offsets)


def _get_training_period_mask(fitted: FittedSource, batch: pa.RecordBatch) -> np.ndarray:
    if fitted.last_training_time is None:
        return np.zeros(len(batch), bool)
    return batch["time"].to_numpy() <= fitted.last_training_time


def _compute_index_columns(fitted: FittedSource, batch: pa.RecordBatch) -> dict[str, np.ndarray]:
    """Return those of `INDEX_COLUMNS` that apply to the source."""
    columns = {name: batch[name].to_numpy(zero_copy_only=False) for name in INDEX_COLUMNS if name in batch.schema.names}
    if fitted.read_options.has_time:
        columns["known"] = fitted.read_options.compute_known_times(batch)
    return columns


def _compute_max_delay(index_columns: dict[str, np.ndarray]) -> int:
    if "known" not in index_columns:
        return 0
    return int((index_columns["known"] - index_columns["time"]).max(initial=0))
