"""Datasets in memory, for rows that come from an HTTP request or a Spark partition."""

from collections import defaultdict
from dataclasses import replace
from datetime import date
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from autorisk.config import Config, JoinConfig, SourceConfig
from autorisk.data.dataset import REDACTED, Dataset, build_dataset, restrict_to_model_sources
from autorisk.data.event_store import EventStore
from autorisk.data.external_sort import EventTables, order_events
from autorisk.data.samples import SampleKeys, TimestampKinds
from autorisk.data.schema import FittedSource, get_training_timestamp_kind
from autorisk.data.store_writer import build_memory_store
from autorisk.errors import InputError
from autorisk.io.event_reader import EventReader
from autorisk.io.readers.lookup import LookupTable
from autorisk.utils.temporary_directory import create_temporary_directory

_SINGLE_USER_ID = pa.array(["0"], pa.large_string())


class UserEvents(NamedTuple):
    """One user's parsed events by source name, in row order, and the cutoff in microseconds since 1970, if any."""

    batches: dict[str, list[pa.RecordBatch]]
    cutoff_time: int | None

    @property
    def row_count(self) -> int:
        """The number of events in all sources."""
        return sum(len(batch) for batches in self.batches.values() for batch in batches)


class MemoryDatasetBuilder:
    """Parses rows of a model's sources as in training, and builds datasets from them. Lookup tables are read once.

    The builder holds no field plugin, so that Spark can send it to executors. `build_dataset` takes the schema.
    """

    def __init__(self, config: Config, schema: list[FittedSource]) -> None:
        self.config = restrict_to_model_sources(config, schema)
        self.value_types = {
            source.name: [str(field.plugin.reads) for field in source.input_fields] for source in schema
        }
        self._default_formats = {source.name: source.read_options.inferred_formats for source in schema}
        self._lookup_tables: dict[str, LookupTable] = {}
        for name, source in self.config.sources.items():
            if [REDACTED] in [*source.where.values(), *source.skip.values()]:
                raise InputError(
                    f"sources.{name}.where: has values that may be personal data, such as long numbers, which a model "
                    "directory omits; give the run directory"
                )
            if source.join:
                self._lookup_tables[name] = _load_lookup_table(name, source, source.join)
        self._empty_events = {
            name: order_events(self.create_reader(name, pa.table({})).schema.empty_table(), source)
            for name, source in self.config.sources.items()
        }

    def create_reader(self, name: str, table: Any, temporary_directory: Path | None = None) -> EventReader:
        """Return a reader of rows of the source `name`. Where they are ambiguous, the training formats apply.

        Args:
            name: The source's name.
            table: A path, a pandas DataFrame or an Arrow table.
            temporary_directory: Required only if `table` is a path.
        """
        source = self.config.sources[name].model_copy(update={"path": table})
        reader = EventReader(name, source, self.value_types[name], temporary_directory, self._lookup_tables.get(name))
        reader.set_default_formats(self._default_formats[name])
        return reader

    def build_dataset(
        self,
        schema: list[FittedSource],
        batches: dict[str, list[pa.RecordBatch]],
        timestamp_kinds: TimestampKinds,
        samples: SampleKeys | None,
        as_of: str | date | None,
    ) -> Dataset:
        """Sort and encode parsed events, and combine them with samples.

        Args:
            schema: The model's schema.
            batches: The readers' output by source name, in file order and with all rows of each user. A source may be
                omitted.
            timestamp_kinds: The readers' `timestamp_kinds`, merged.
            samples: The samples, or None to derive them from the events.
            as_of: One cutoff time for all samples.
        """
        return build_dataset(self.config, self.build_store(schema, batches, timestamp_kinds), samples, as_of)

    def build_store(
        self, schema: list[FittedSource], batches: dict[str, list[pa.RecordBatch]], timestamp_kinds: TimestampKinds
    ) -> EventStore:
        """Sort and encode parsed events. `build_dataset` describes the arguments."""
        sources = dict(self._empty_events)
        for name, source in self.config.sources.items():
            if batches.get(name):
                sources[name] = order_events(pa.Table.from_batches(batches[name]), source)
        return build_memory_store(schema, EventTables(sources, timestamp_kinds))

    def read_user_events(self, tables: dict[str, pa.Table], as_of: str | None, empty_store: EventStore) -> UserEvents:
        """Parse one user's rows and cutoff, and check that their times are comparable with those of training.

        Args:
            tables: The user's rows by source name. A source may be omitted.
            as_of: The cutoff time.
            empty_store: The result of `build_store` without events.
        """
        batches = {}
        timestamp_kinds: TimestampKinds = {}
        for name, table in tables.items():
            reader = self.create_reader(name, table)
            batches[name] = list(reader)
            timestamp_kinds |= reader.timestamp_kinds
        store = replace(empty_store, timestamp_kinds=timestamp_kinds)
        samples = build_dataset(self.config, store, SampleKeys(_SINGLE_USER_ID), as_of).samples
        return UserEvents(batches, None if samples.as_of is None else int(samples.as_of[0]))

    def combine_users(self, schema: list[FittedSource], users: list[UserEvents]) -> Dataset:
        """Return a dataset with one sample for each of `users`, all or none of which have a cutoff.

        Their ids are replaced by their indices, because two of them may have the same id and different events.
        """
        user_ids = pa.array(map(str, range(len(users))), pa.string())
        batches = defaultdict(list)
        for user_id, user in zip(user_ids, users, strict=True):
            for name, user_batches in user.batches.items():
                for batch in user_batches:
                    index = batch.schema.get_field_index("user")
                    batches[name].append(batch.set_column(index, "user", pa.repeat(user_id, len(batch))))
        samples = SampleKeys(user_ids.cast(pa.large_string()))
        if users[0].cutoff_time is not None:
            samples.as_of = np.array([user.cutoff_time for user in users])
            samples.timestamp_kind = get_training_timestamp_kind(schema)
        return Dataset(self.config, self.build_store(schema, batches, {}), samples)


def _load_lookup_table(name: str, source: SourceConfig, join: JoinConfig) -> LookupTable:
    with create_temporary_directory() as directory:
        lookup_table = LookupTable(join, f"sources.{name}.join", source.columns, directory)
        lookup_table.load_columns([column for column in source.columns if column != join.key])
    return lookup_table
