"""Encoding of a few events that are already in memory, without the temporary files of `build_inference_store`."""

import logging
from collections.abc import Sized

import numpy as np
import pyarrow as pa

from autorisk.config import Config
from autorisk.data.event_store import EventStore, StoredSource
from autorisk.data.external_sort import EventTables, order_events
from autorisk.data.samples import TimestampKinds, get_common_timestamp_kind
from autorisk.data.schema import FittedSource
from autorisk.data.store_writer import build_memory_store
from autorisk.data.unknown_tokens import UnknownTokenCounter, warn_unk_rate_increases
from autorisk.io.event_reader import EventReader

_MAX_ROW_COUNT = 10_000  # of each source

logger = logging.getLogger(__name__)


def has_small_sources(config: Config) -> bool:
    """Return whether every source is a small table in memory, without a lookup table."""
    return all(
        isinstance(source.path, Sized)
        and not isinstance(source.path, str)
        and len(source.path) <= _MAX_ROW_COUNT
        and not source.join
        for source in config.sources.values()
    )


def build_small_store(config: Config, schema: list[FittedSource]) -> EventStore:
    """Encode sources that pass `has_small_sources`. `config` has the sources and fields of `schema`."""
    sources = {}
    timestamp_kinds: TimestampKinds = {}
    for fitted in schema:
        source = config.sources[fitted.name]
        reader = EventReader(fitted.name, source, [str(field.plugin.reads) for field in fitted.input_fields], None)
        reader.set_default_formats(fitted.read_options.inferred_formats)
        sources[fitted.name] = order_events(pa.Table.from_batches(list(reader), reader.schema), source)
        timestamp_kinds |= reader.timestamp_kinds
        if skipped_row_count := reader.table_reader.skipped_row_count:
            logger.info("%s: %s rows were dropped by `skip` or as footers", fitted.name, f"{skipped_row_count:,}")
    get_common_timestamp_kind(timestamp_kinds)  # raises if they differ
    return build_memory_store(schema, EventTables(sources, timestamp_kinds))


def warn_small_store_unk_rates(store: EventStore) -> None:
    """Log the warnings of `DiskEventStore.warn_unk_rate_increases` for a store in memory."""
    for source in store.sources:
        event_counts = np.diff(source.offsets)
        user_indices = np.repeat(np.arange(len(event_counts)), event_counts)
        subsets = []
        for mask in filter(np.any, _split_by_training_period(source)):
            counter = UnknownTokenCounter(source.fitted, len(event_counts))
            counter.update(source.codes, user_indices, mask)
            subsets.append(counter.compute_statistics())
        warn_unk_rate_increases(source.fitted, subsets)


def _split_by_training_period(source: StoredSource) -> list[np.ndarray]:
    """Return the masks of the events after the training period, and of those within it."""
    is_event = ~source.empty if source.read_options.snapshot else np.ones(source.offsets[-1], bool)
    if source.fitted.last_training_time is None:
        return [is_event]
    is_recent = source.time > source.fitted.last_training_time
    return [is_event & is_recent, is_event & ~is_recent]
