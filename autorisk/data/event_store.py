"""The event store: every source's events and codes, sorted by user and time, in memory or memory-mapped.

A store's directory holds `store.json`, the schema, `users.arrow`, and a subdirectory for each source index with:

    events.arrow            the parsed values
    derived.arrow           the amounts that are extracted from text fields, if any
    offsets.npy             CSR offsets by user
    time.npy, known.npy...  the `INDEX_COLUMNS` that the source has
    codes{i}[_NAME].npy     the `ArrayCodes` of field i
"""

import logging
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa

from autorisk.batch import ArrayCodes
from autorisk.data.samples import TimestampKinds
from autorisk.data.schema import FittedSource
from autorisk.data.schema_io import load_schema
from autorisk.data.store_metadata import StoreMetadata
from autorisk.data.unknown_tokens import warn_unk_rate_increases
from autorisk.utils.array_io import memory_map_array, memory_map_table

logger = logging.getLogger(__name__)

INDEX_COLUMNS = ("time", "known", "snapshot", "empty", "rank")
TRAINING_CUTOFFS_FILE = "training_cuts.npy"
TRAINING_EVENT_COUNTS_FILE = "training_counts.npy"
DERIVED_COLUMNS_FILE = "derived.arrow"
USERS_FILE = "users.arrow"


class StoredSource:
    """One source's rows. User u has the rows from `offsets[u]` up to `offsets[u + 1]`.

    The `INDEX_COLUMNS` have shape [row_count]. Each is an attribute only if it applies to the source.

    Attributes:
        fitted: The source's schema.
        read_options: Shorthand for `fitted.read_options`.
        offsets: CSR offsets, shape [user_count + 1].
        values: The parsed values of the declared fields, by field name.
        codes: The codes of each of `fitted.fields`.
        max_delay: The maximum of `known - time`, in microseconds.
        time: The event time, in microseconds since 1970.
        known: The known time. Without `include_as_of`, the event is visible only at cutoffs strictly after it.
        snapshot: An id that distinguishes snapshots with the same time.
        empty: True for a placeholder row that represents an empty snapshot.
        rank: In an unordered source, the sort key that orders a user's rows by value.
    """

    time: np.ndarray
    known: np.ndarray
    snapshot: np.ndarray
    empty: np.ndarray
    rank: np.ndarray

    def __init__(
        self,
        fitted: FittedSource,
        events: pa.Table,
        offsets: np.ndarray,
        index_columns: dict[str, np.ndarray],
        codes: list[ArrayCodes],
        max_delay: int,
    ) -> None:
        self.fitted = fitted
        self.read_options = fitted.read_options
        self.offsets = offsets
        self.values = pa.table({field.name: events[f"f{index}"] for index, field in enumerate(fitted.declared_fields)})
        self.codes = codes
        self.max_delay = max_delay
        vars(self).update(index_columns)

    def get_row_ranges(self, user_indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the start and the exclusive end of each user's rows. The range is empty for the user index -1."""
        return self.offsets[user_indices] * (user_indices >= 0), self.offsets[user_indices + 1]

    def get_visible_mask(self, rows: np.ndarray, cutoff_times: np.ndarray) -> np.ndarray:
        """Return whether each of `rows` is known at its cutoff. The source must have times."""
        return self.read_options.get_visible_mask(self.time[rows], self.known[rows], cutoff_times)


@dataclass
class EventStore:
    """The events of all sources. A user index is a position in `user_ids`, which is ascending."""

    user_ids: pa.Array
    sources: list[StoredSource]
    timestamp_kinds: TimestampKinds

    def __post_init__(self) -> None:
        self.schema = [source.fitted for source in self.sources]


class DiskEventStore(EventStore):
    """An event store that is memory-mapped from `directory`."""

    def __init__(self, directory: Path) -> None:
        metadata = StoreMetadata.load(directory)
        self.directory = directory
        self.fingerprint = metadata.fingerprint
        self._statistics = metadata.sources
        sources = [
            _load_source(directory / str(source_index), fitted, metadata.sources[source_index].max_delay)
            for source_index, fitted in enumerate(load_schema(directory))
        ]
        user_ids = memory_map_table(directory / USERS_FILE)["user"].combine_chunks()
        super().__init__(user_ids, sources, metadata.timestamp_kinds)

    def __reduce__(self) -> tuple[type, tuple[Path]]:
        return DiskEventStore, (self.directory,)  # a data loader process maps the files itself

    @cached_property
    def training_cutoffs(self) -> np.ndarray:
        """The timestamps from which schema fitting and pretraining see no event, shape [user_count, source_count]."""
        return memory_map_array(self.directory / TRAINING_CUTOFFS_FILE)

    @cached_property
    def training_event_counts(self) -> np.ndarray:
        """The number of events before `training_cutoffs`, shape [user_count, source_count]."""
        return memory_map_array(self.directory / TRAINING_EVENT_COUNTS_FILE)

    def get_unk_rates(self, *, held_out: bool) -> dict[str, float]:
        """Return the fraction of `[UNK]` tokens by `source.field`, in the held-out or in the training events."""
        unk_rates: dict[str, float] = {}
        for fitted, statistics in zip(self.schema, self._statistics, strict=True):
            subset = statistics.held_out_tokens if held_out else statistics.training_tokens
            unk_rates |= {f"{fitted.name}.{field_name}": rate for field_name, rate in subset.unk_rates.items()}
        return unk_rates

    def warn_unk_rate_increases(self) -> None:
        """Log a warning for each field that has significantly more `[UNK]` tokens than in training."""
        for fitted, statistics in zip(self.schema, self._statistics, strict=True):
            # Recent events are tested separately, because a long history would dilute them.
            warn_unk_rate_increases(fitted, [statistics.held_out_tokens, statistics.training_tokens])

    def log_dropped_rows(self) -> None:
        """Log the number of rows of each source that were skipped or had no match in the lookup table."""
        for fitted, statistics in zip(self.schema, self._statistics, strict=True):
            if statistics.skipped_row_count:
                message = "%s: %s rows were dropped by `skip` or as footers"
                logger.info(message, fitted.name, f"{statistics.skipped_row_count:,}")
            if statistics.unmatched_row_count:
                message = "%s: %s rows have no match in the lookup, so those fields are missing"
                logger.info(message, fitted.name, f"{statistics.unmatched_row_count:,}")


def _load_source(directory: Path, fitted: FittedSource, max_delay: int) -> StoredSource:
    arrays = {path.stem: memory_map_array(path) for path in directory.glob("*.npy")}
    codes = [
        ArrayCodes(
            values=arrays[f"codes{field_index}"],
            offsets=arrays.get(f"codes{field_index}_offsets"),
            rows=arrays.get(f"codes{field_index}_rows"),
            vectors=arrays.get(f"codes{field_index}_vectors"),
        )
        for field_index in range(len(fitted.fields))
    ]
    index_columns = {name: arrays[name] for name in INDEX_COLUMNS if name in arrays}
    events = memory_map_table(directory / "events.arrow")
    if fitted.amount_extractors:
        derived = memory_map_table(directory / DERIVED_COLUMNS_FILE)
        events = pa.table(events.columns + derived.columns, events.column_names + derived.column_names)
    return StoredSource(fitted, events, arrays["offsets"], index_columns, codes, max_delay)
