"""Reading of the training sources and samples, with the checks that they are consistent."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from autorisk.clock import MICROSECONDS_PER_DAY, convert_utc_to_local
from autorisk.config import Config
from autorisk.config.root import is_same_table
from autorisk.data.cutoffs import generate_provisional_samples
from autorisk.data.external_sort import EventTables, SortedEvents, sort_sources
from autorisk.data.samples import SampleKeys, get_common_timestamp_kind, read_samples
from autorisk.data.users import check_user_overlap
from autorisk.errors import InputError
from autorisk.io.event_reader import TIME_KEYS
from autorisk.io.parsing.timestamps import TimestampKind

_MAX_INSPECTED_TIMES = 100_000
_MAX_LOCAL_MIDNIGHT_RATE = 0.25  # above this, the timestamps are dates


def read_training_tables(config: Config, directory: Path) -> tuple[EventTables[SortedEvents], SampleKeys | None]:
    """Sort the sources into `directory`, read the samples, and check that the tables are consistent.

    Returns:
        The events and the samples. The samples of `samples.every` are provisional: see `generate_provisional_samples`.
    """
    samples = None
    if config.samples and not config.samples.every:
        # The sample table is small, so reading it first reports its errors sooner.
        split_column = config.split.column if config.split else None
        samples = read_samples(config.samples, split_column, tuple(config.samples.training_columns))
        _check_sample_table_as_source(config, samples)

    events = sort_sources(config, directory)
    for name, source in events.sources.items():
        if not source.event_counts.sum():
            condition = " that match `where`" if config.sources[name].where else ""
            raise InputError(f"sources.{name}: has no events{condition}; check its `path`, or remove the source")

    ids_by_table = {f"sources.{name}": source.user_ids for name, source in events.sources.items()}
    if samples:
        get_common_timestamp_kind(events.timestamp_kinds | {"samples.as_of": samples.timestamp_kind})
        _check_dates_exported_as_utc(config, events)
        ids_by_table["samples"] = pc.unique(samples.user_ids)
    if len(ids_by_table) > 1:
        for config_key in reversed(ids_by_table):
            other_ids = pa.chunked_array([ids for other_key, ids in ids_by_table.items() if other_key != config_key])
            check_user_overlap(config_key, ids_by_table[config_key], pc.unique(other_ids))

    if config.samples and config.samples.every:
        samples = generate_provisional_samples(config, events)
    return events, samples


def _check_sample_table_as_source(config: Config, samples: SampleKeys) -> None:
    """Raise if the sample table is also a source, and a sample would see none of its rows or would see future ones."""
    samples_config = config.samples
    if not samples_config or samples.as_of is None:
        return
    for name, source in config.sources.items():
        has_same_rows = source.user == samples_config.user and source.where == samples_config.where
        if not (has_same_rows and is_same_table(source, samples_config)):
            continue
        user_codes = samples.factorize_users()
        _, first_rows = np.unique(user_codes, return_index=True)
        has_other_cutoff = samples.as_of != samples.as_of[first_rows][user_codes]
        if source.time == samples_config.as_of and not source.include_as_of and not has_other_cutoff.any():
            raise InputError(
                f"sources.{name}.time: {source.time!r} is also the samples' `as_of`, and a sample sees only events "
                "before that, so none would see any event; if a row was complete by its date, set `include_as_of: true`"
            )
        if source.static and has_other_cutoff.any():
            user_id = samples.user_ids[int(has_other_cutoff.argmax())].as_py()
            raise InputError(
                f"sources.{name}.static: user {user_id!r} has rows of several {samples_config.as_of!r}, so their "
                "earlier samples would see the later rows; instead of `static`, set `snapshot: true` with `time` and "
                "`include_as_of: true`"
            )


def _check_dates_exported_as_utc(config: Config, events: EventTables[SortedEvents]) -> None:
    """Raise if local dates were exported as UTC timestamps, which would be read as exact times."""
    if not config.samples or not config.samples.timezone:
        return
    timezone = config.samples.timezone
    for name, source in config.sources.items():
        for time_key in TIME_KEYS:
            config_key = f"sources.{name}.{time_key}"
            if source.timezone or events.timestamp_kinds.get(config_key) != TimestampKind.ZONED:
                continue
            times = events.sources[name].table[time_key][:_MAX_INSPECTED_TIMES].to_numpy()
            is_local_midnight = convert_utc_to_local(times, timezone) % MICROSECONDS_PER_DAY == 0
            is_utc_midnight = times % MICROSECONDS_PER_DAY == 0
            if np.mean(is_local_midnight & ~is_utc_midnight) > _MAX_LOCAL_MIDNIGHT_RATE:
                raise InputError(
                    f"{config_key}: many times are midnight in {timezone}, so they are dates, and samples would "
                    f"see the events of their own day; add `timezone: {timezone}` to the source"
                )
