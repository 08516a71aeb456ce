"""Validation of the samples, labels and user features, before the expensive steps of training."""

import logging

import numpy as np

from autorisk.api.data_summary import SNAPSHOT_WARNING_RATE, describe_same_day_exclusion
from autorisk.config import Config, SamplesConfig
from autorisk.data.calendar import Calendar
from autorisk.data.cutoffs import load_samples
from autorisk.data.dataset import Dataset
from autorisk.data.event_store import DiskEventStore
from autorisk.data.labels import read_labels, read_targets
from autorisk.data.samples import SampleKeys, get_local_timezone, read_samples
from autorisk.data.splits import get_oot_start
from autorisk.features.user_features import fit_user_features, read_column_matrix
from autorisk.io.parsing.timestamps import TimestampKind
from autorisk.utils.ragged import search_sorted_ranges

logger = logging.getLogger(__name__)


def read_samples_and_split(config: Config, samples_config: SamplesConfig) -> tuple[SampleKeys, int | None]:
    """Read the samples table without the events. Also returns the start of the out-of-time period, if any."""
    split_column = config.split.column if config.split else None
    samples = read_samples(samples_config, split_column, tuple(samples_config.training_columns))
    oot_start = None if samples.as_of is None else get_oot_start(config, {}, samples)
    return samples, oot_start


def validate_samples_table(config: Config) -> None:
    """Parse the labels, weights and features of the samples table, which is small, before any event is read."""
    samples_config = config.samples
    if not samples_config or not samples_config.targets or samples_config.every:
        return
    samples, oot_start = read_samples_and_split(config, samples_config)
    for target in samples_config.column_targets:
        samples.get_weights(read_labels(config, target, samples, oot_start).labeled_mask)
    fit_user_features(config, ~samples.get_held_out_mask(oot_start))
    if samples_config.exposure:
        read_column_matrix(samples_config, {samples_config.exposure: None}, {})


def validate_samples_against_events(config: Config, store: DiskEventStore) -> None:
    """Compute the targets that derive from events, and warn of constant labels and of excluded snapshots."""
    if not config.samples:
        return
    dataset = Dataset(config, store, load_samples(config, store))
    if any(target.source for target in config.samples.targets):
        oot_start = get_oot_start(config, store.timestamp_kinds, dataset.samples)
        for labels in read_targets(config, store, dataset.samples, oot_start).values():
            if len(np.unique(labels.y[labels.training_mask])) < 2:
                logger.warning(
                    "warning: target %r has no two different labels to train on; check its keys", labels.name
                )
    sample_count = len(dataset.samples)
    for source_name, excluded_count in count_same_day_exclusions(dataset).items():
        if excluded_count >= SNAPSHOT_WARNING_RATE * sample_count:
            logger.warning("warning: %s", describe_same_day_exclusion(source_name, excluded_count, sample_count))


def count_same_day_exclusions(dataset: Dataset) -> dict[str, int]:
    """Count, by source, the samples that do not see the last event of their cut-off's day. Omits counts of 0."""
    samples = dataset.samples
    samples_config = dataset.config.samples
    is_periodic = samples_config and samples_config.every
    if samples.as_of is None or samples.timestamp_kind == TimestampKind.COUNTER or is_periodic:
        return {}
    calendar = Calendar(get_local_timezone(dataset.config), samples.timestamp_kind)
    day_starts = calendar.floor_to_day(samples.as_of)
    counts = {}
    for source in dataset.store.sources:
        if not source.read_options.has_time:
            continue
        starts, ends = source.get_row_ranges(dataset.user_indices)
        last_rows = search_sorted_ranges(source.time, starts, ends, calendar.shift(day_starts, "1d")) - 1
        last_times = source.time[last_rows]
        is_date = (source.known[last_rows] > last_times) & (not source.read_options.has_known_at)
        is_excluded = (
            (last_rows >= starts) & (last_times >= day_starts) & ~source.get_visible_mask(last_rows, samples.as_of)
        )
        # If the cut-off has a time of day, an event at or after it is rightly excluded, unless it has only a date.
        is_excluded &= (samples.as_of == day_starts) | (last_times < samples.as_of) | is_date
        if is_excluded.any():
            counts[source.fitted.name] = int(is_excluded.sum())
    return counts
