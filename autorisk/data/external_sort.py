"""External sort of each source's events by user and time, in bounded memory.

Each batch is sorted by user and written to disk as a run. The runs are then partitioned into ranges of users at sampled
splitters, as in sample sort, and each range is sorted in memory.
"""

import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby, pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from autorisk.config import Config, SourceConfig
from autorisk.data.samples import TimestampKinds, get_common_timestamp_kind
from autorisk.data.schema import FittedSource, create_fields
from autorisk.data.users import factorize_user_ids, find_user_indices
from autorisk.errors import InputError
from autorisk.io.event_reader import TIME_KEYS, EventReader, InferredFormats, get_unique_output_columns
from autorisk.io.parsing.arrays import to_numpy_mask
from autorisk.io.row_order import NEWEST_FIRST, find_reversed_rows
from autorisk.utils.array_io import memory_map_table, write_record_batches
from autorisk.utils.concurrency import thread_map
from autorisk.utils.devices import retain_freed_memory
from autorisk.utils.progress import log_progress
from autorisk.utils.ragged import find_group_starts
from autorisk.utils.temporary_directory import create_temporary_directory

_RANGE_SIZE_BYTES = 2**25
_MAX_RANGE_BYTES = 2**31 - 1  # the capacity of an Arrow string array
_MAX_RANGES_PER_PASS = 256
_SAMPLED_IDS_PER_RANGE = 64


@dataclass
class OrderedEvents:
    """One source's events, sorted by user and time.

    Attributes:
        table: The time and field columns of `EventReader`. A snapshot source also has `snapshot` and `empty`. An
            unordered source also has `rank`, each row's position when a user's rows are sorted by value.
        user_ids: Ascending, including users whose lists are all empty.
        event_counts: The number of rows of `table` for each of `user_ids`.
    """

    table: pa.Table
    user_ids: pa.Array
    event_counts: np.ndarray


@dataclass
class SortedEvents(OrderedEvents):
    """All events of a source in a memory-mapped table, with the statistics of reading them.

    Attributes:
        timestamp_kinds: The kind of each time column, by config key.
        read_row_count: Input rows, before lists are expanded into events.
        unmatched_row_count: Rows without a match in the lookup table.
        skipped_row_count: Rows that `skip` dropped, and footer lines.
        inferred_formats: The decimal marks, date orders and list columns that the data showed.
    """

    timestamp_kinds: TimestampKinds
    read_row_count: int
    unmatched_row_count: int
    skipped_row_count: int
    inferred_formats: InferredFormats


@dataclass
class EventTables[Events: OrderedEvents]:
    """The ordered events of all sources, by source name."""

    sources: dict[str, Events]
    timestamp_kinds: TimestampKinds

    @cached_property
    def user_ids(self) -> pa.Array:
        """The users of all sources in ascending order. A user index is a position in this array."""
        unique_ids = pc.unique(pa.chunked_array([source.user_ids for source in self.sources.values()]))
        return unique_ids.take(pc.sort_indices(unique_ids))

    def compute_offsets(self, name: str) -> np.ndarray:
        """Return the CSR offsets of a source: user u has the rows from `offsets[u]` up to `offsets[u + 1]`."""
        source = self.sources[name]
        event_counts = np.zeros(len(self.user_ids) + 1, np.int64)
        event_counts[1 + find_user_indices(source.user_ids, self.user_ids)] = source.event_counts
        return np.cumsum(event_counts)


def iter_batches_with_users(table: pa.Table, offsets: np.ndarray) -> Iterator[tuple[pa.RecordBatch, np.ndarray]]:
    """Yield each batch of a sorted table with the user index of each of its rows, given the table's CSR `offsets`."""
    start = 0
    for batch in table.to_batches():
        stop = start + len(batch)
        first_user = np.searchsorted(offsets, start, "right") - 1
        row_counts = np.diff(np.clip(offsets[first_user:], start, stop))
        yield batch, np.repeat(np.arange(first_user, len(offsets) - 1), row_counts)
        start = stop


def sort_sources(
    config: Config, directory: Path, trained_schema: Sequence[FittedSource] = ()
) -> EventTables[SortedEvents]:
    """Read and sort every source, writing source i to `directory/i/events.arrow`.

    Args:
        config: Names the sources.
        directory: The directory of the store that is being built.
        trained_schema: For inference, the model's schema. Its formats apply where the data is ambiguous.
    """
    retain_freed_memory()  # otherwise every batch page-faults its buffers in again
    value_types = {
        name: [str(field.reads) for field in create_fields(name, source)] for name, source in config.sources.items()
    }
    sources = {}
    timestamp_kinds: TimestampKinds = {}
    for source_index, (name, source) in enumerate(config.sources.items()):
        source_directory = directory / str(source_index)
        source_directory.mkdir(parents=True)
        default_formats = trained_schema[source_index].read_options.inferred_formats if trained_schema else None
        sources[name] = sort_events(name, source, value_types[name], default_formats, source_directory / "events.arrow")
        timestamp_kinds |= sources[name].timestamp_kinds
    get_common_timestamp_kind(timestamp_kinds)  # raises if they differ
    return EventTables(sources, timestamp_kinds)


def sort_events(
    name: str, source: SourceConfig, value_types: list[str], default_formats: InferredFormats | None, output_path: Path
) -> SortedEvents:
    """Read one source and write its events, sorted, to an Arrow file.

    Args:
        name: The source's name in the config.
        source: The source's config.
        value_types: `Field.reads` of each field.
        default_formats: The formats inferred in training, or None if this is the training data.
        output_path: The file to write. No user spans two of its batches.
    """
    user_id_chunks = []
    event_count_chunks = []

    def iter_sorted_batches(runs_path: Path) -> Iterator[pa.RecordBatch]:
        user_ranges = log_progress(_check_range_sizes(_iter_user_ranges(runs_path), name), f"Sorting {name}", "events")
        for ordered in thread_map(lambda user_range: order_events(user_range, source), user_ranges):
            user_id_chunks.append(ordered.user_ids)
            event_count_chunks.append(ordered.event_counts)
            yield from ordered.table.to_batches()  # a single batch

    with create_temporary_directory(output_path.parent) as runs_directory:
        # The reader's copies of the input are deleted before the sorted file needs the disk space.
        with create_temporary_directory(runs_directory) as reader_directory:
            reader = EventReader(name, source, value_types, reader_directory)
            if default_formats:
                reader.set_default_formats(default_formats)
            batches = log_progress(reader, f"Reading {name}", "events")
            write_record_batches(runs_directory / "runs", reader.schema, thread_map(_sort_by_user, batches))
        if default_formats is None:
            reader.validate_debit_settings()
        schema = order_events(reader.schema.empty_table(), source).table.schema
        write_record_batches(output_path, schema, iter_sorted_batches(runs_directory / "runs"))
    return SortedEvents(
        table=memory_map_table(output_path),
        user_ids=pa.concat_arrays(user_id_chunks),
        event_counts=np.concatenate(event_count_chunks),
        timestamp_kinds=reader.timestamp_kinds,
        read_row_count=reader.row_count,
        unmatched_row_count=reader.table_reader.unmatched_row_count,
        skipped_row_count=reader.table_reader.skipped_row_count,
        inferred_formats=reader.inferred_formats,
    )


def order_events(table: pa.Table, source: SourceConfig) -> OrderedEvents:
    """Deduplicate and stably sort events in memory.

    Args:
        table: Output of `EventReader`, with each user's rows in file order.
        source: The source's config.
    """
    columns = {name: table[name].combine_chunks() for name in table.column_names}
    user_ids, user_indices = factorize_user_ids(columns["user"])
    events = pa.record_batch(columns | {"user": user_indices})
    if source.unique:
        events = _drop_duplicates(events, source)
    if not source.snapshot and events["empty"].true_count:
        events = events.filter(pc.invert(events["empty"]))
    for time_key in TIME_KEYS:  # only an empty list may lack its time, and then it is not a snapshot
        if time_key in columns and events[time_key].null_count:
            events = events.filter(events[time_key].is_valid())

    field_columns = _list_field_columns(source)
    sort_keys = [key for key in ("user", "time", "snapshot") if key in columns]
    # Ties keep file order, unless the user's rows are in reverse chronological order or the source is unordered.
    if NEWEST_FIRST in columns and (is_reversed := find_reversed_rows(events, source.newest_first)).any():
        rows = np.arange(len(events))
        events = events.append_column("tiebreaker", pa.array(np.where(is_reversed, -rows, rows)))
        sort_keys.append("tiebreaker")
    if not source.ordered:
        sort_keys += field_columns
    events = events.take(_argsort_rows(events, sort_keys))

    dropped_columns = [NEWEST_FIRST] if source.snapshot else [NEWEST_FIRST, "empty"]
    # The prefix covers `user` and the deduplication keys `u0`, `u1`, ...
    output_columns = [name for name in columns if not name.startswith("u") and name not in dropped_columns]
    output = pa.table(events.select(output_columns))
    if not source.ordered:
        output = output.append_column("rank", pa.array(np.argsort(_argsort_rows(events, ["user", *field_columns]))))
    event_counts = np.bincount(events["user"].to_numpy(), minlength=len(user_ids))
    return OrderedEvents(output, user_ids.cast(pa.large_string()), event_counts)


def _list_field_columns(source: SourceConfig) -> list[str]:
    return [f"f{field_index}" for field_index in range(len(source.fields))]


def _argsort_rows(events: pa.RecordBatch, sort_keys: list[str]) -> np.ndarray:
    return pc.sort_indices(events, [(key, "ascending") for key in sort_keys]).to_numpy()


def _drop_duplicates(events: pa.RecordBatch, source: SourceConfig) -> pa.RecordBatch:
    """Keep the first-known row of each set of rows that are equal in the `unique` columns.

    Null does not equal null here. A row that lacks its id is always retained. A row that lacks a field named in
    `unique` is a duplicate only if its time and all its other fields are equal too.
    """

    def factorize_column(name: str) -> np.ndarray:
        return events[name].dictionary_encode(null_encoding="encode").indices.to_numpy()

    unique_columns = get_unique_output_columns(source)
    duplicate_keys = [factorize_column(name) for name in ["user", "empty", *unique_columns]]
    if any(events[name].null_count for name in unique_columns):
        null_masks = {name: to_numpy_mask(events[name].is_null()) for name in unique_columns if name != "user"}
        has_any_null = np.any(list(null_masks.values()), axis=0)
        has_only_nulls = np.all(list(null_masks.values()), axis=0)
        id_null_masks = [mask for name, mask in null_masks.items() if name.startswith("u")]
        lacks_id = np.any([has_only_nulls, *id_null_masks], axis=0)
        content_columns = _list_field_columns(source) + (["time"] if source.time else [])
        duplicate_keys += [np.where(has_any_null, factorize_column(name), -1) for name in content_columns]
        duplicate_keys.append(np.where(lacks_id, np.arange(len(events)), -1))
    times = [events[time_key].fill_null(0).to_numpy() for time_key in TIME_KEYS if getattr(source, time_key)]
    order = np.lexsort([*times, *duplicate_keys])
    is_first = find_group_starts(*(key[order] for key in duplicate_keys))
    return events.take(np.sort(order[is_first]))


def _sort_by_user(batch: pa.RecordBatch) -> pa.RecordBatch:
    # The row index in the low 32 bits makes NumPy's fastest, unstable sort stable.
    _, user_indices = factorize_user_ids(batch["user"])
    keys = user_indices.astype(np.int64) << 32 | np.arange(len(batch))
    return batch.take(np.sort(keys) & (2**32 - 1))


def _iter_user_ranges(runs_path: Path, max_range_count: int | None = None) -> Iterator[pa.Table]:
    """Yield the rows of consecutive ranges of users, from a file whose batches are runs sorted by user.

    Splitting every run at every splitter takes quadratic time. A large file is therefore split into a few wide ranges
    first. The slices of each are merged into long runs, which are split recursively.
    """
    runs = memory_map_table(runs_path)
    range_count = 1 + runs.nbytes // _RANGE_SIZE_BYTES
    if max_range_count:
        range_count = min(range_count, max_range_count)
    if range_count <= _MAX_RANGES_PER_PASS:
        yield from _split_runs(runs, range_count)
        return
    wide_range_count = min(_MAX_RANGES_PER_PASS, math.isqrt(range_count) + 1)
    for range_index, wide_range in enumerate(_split_runs(runs, wide_range_count)):
        merged_path = runs_path.with_name(f"{runs_path.name}.{range_index}")
        merged_runs = thread_map(_sort_by_user, _coalesce_batches(wide_range.to_batches()))
        write_record_batches(merged_path, runs.schema, merged_runs)
        # Halving the limit ends the recursion even if one user has most of the rows.
        yield from _iter_user_ranges(merged_path, range_count // 2)
        with suppress(PermissionError):  # Windows cannot delete a file that is still mapped
            merged_path.unlink()


def _coalesce_batches(batches: list[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Concatenate consecutive batches into batches of about `_RANGE_SIZE_BYTES`."""
    output_indices = np.cumsum([batch.nbytes for batch in batches]) // _RANGE_SIZE_BYTES
    for _, group in groupby(zip(output_indices, batches, strict=True), key=lambda pair: pair[0]):
        yield from pa.Table.from_batches(batch for _, batch in group).combine_chunks().to_batches()


def _split_runs(runs: pa.Table, range_count: int) -> Iterator[pa.Table]:
    """Split runs that are sorted by user into about `range_count` ranges. No user spans two ranges."""
    batches = [run for run in runs.to_batches() if len(run)]
    if not batches:
        yield pa.Table.from_batches([], runs.schema)
        return
    splitters = _sample_splitters(batches, runs.nbytes, range_count) if range_count > 1 else []
    offsets_by_run = [
        [0, *(bisect_left(run["user"], splitter, key=str) for splitter in splitters), len(run)] for run in batches
    ]
    for bounds_by_run in zip(*map(pairwise, offsets_by_run), strict=True):
        slices = [run[start:stop] for run, (start, stop) in zip(batches, bounds_by_run, strict=True)]
        yield pa.Table.from_batches(slices, runs.schema)


def _sample_splitters(runs: list[pa.RecordBatch], total_bytes: int, range_count: int) -> list[str]:
    """Return ascending user ids that divide the runs into ranges of about equal size in bytes."""
    rng = np.random.default_rng(0)
    ids_per_byte = range_count * _SAMPLED_IDS_PER_RANGE / total_bytes
    sampled_ids = []
    for run in runs:
        rows = rng.integers(len(run), size=1 + int(ids_per_byte * run.nbytes))
        sampled_ids += run["user"].take(rows).to_pylist()
    sampled_ids.sort()
    return sorted({sampled_ids[len(sampled_ids) * index // range_count] for index in range(1, range_count)})


def _check_range_sizes(user_ranges: Iterator[pa.Table], source_name: str) -> Iterator[pa.Table]:
    """Pass the ranges through, and raise `InputError` for one that is too large to sort."""
    for user_range in user_ranges:
        if user_range.nbytes > _MAX_RANGE_BYTES:
            value_counts = pc.value_counts(user_range["user"]).to_pylist()
            user_id = max(value_counts, key=lambda entry: entry["counts"])["values"]
            raise InputError(
                f"sources.{source_name}: user {user_id!r} has over 2 GB of events; exclude such a shared id"
            )
        yield user_range
