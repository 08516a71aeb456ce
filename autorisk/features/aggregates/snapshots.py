"""Statistics of the items in a snapshot: how many have a recent date, and which were added or removed."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from autorisk.features.aggregates.categories import list_value_variants
from autorisk.features.aggregates.columns import FeatureUnit, Variant
from autorisk.features.aggregates.plan import CategoryPlan
from autorisk.features.aggregates.source_builder import SourceFeatureBuilder
from autorisk.features.source_events import SourceEvents


def add_date_counts(builder: SourceFeatureBuilder, field: str, window_days: list[float]) -> None:
    """Count the items whose time `field` is in each window before the cutoff, overall and by category."""
    events = builder.events
    age_days = events.read_age_days(field)
    windows = [Variant.from_window(days) for days in window_days]
    items_by_window = [np.flatnonzero((age_days >= 0) & (age_days <= days)) for days in window_days]
    description = f"number of items with {field}"
    counts = np.stack([events.histories.select(items).counts for items in items_by_window])
    builder.add(counts, field, "items", description, FeatureUnit.COUNT, windows)
    for category in _iter_item_categories(builder):
        variants = [
            Variant(
                key_suffix=window.key_suffix + value.key_suffix,
                description_suffix=window.description_suffix + value.description_suffix,
                window=window.window,
                value=value.value,
            )
            for value in list_value_variants(category)
            for window in windows
        ]
        counts = np.stack([_count_by_value(events, category, items) for items in items_by_window], axis=1)
        builder.add(
            counts.reshape(len(variants), -1),
            field,
            f"items_by_{category.name}",
            description,
            FeatureUnit.COUNT,
            variants,
            secondary_field=f"{builder.plan.name}.{category.name}",
        )


def add_snapshot_changes(builder: SourceFeatureBuilder, item_field: str) -> None:
    """Count the items added and removed since the previous snapshot. The counts are NaN if there is none."""
    current = builder.events
    previous, gap_days = current.read_previous_snapshot()
    has_previous = ~np.isnan(gap_days)
    builder.add(
        gap_days, builder.plan.activity_field, "snapshot_gap", "time between the last two snapshots", FeatureUnit.DAYS
    )
    raw_values = pa.concat_arrays([current.read_values(item_field), previous.read_values(item_field)])
    value_ids = raw_values.dictionary_encode(null_encoding="encode").indices.to_numpy()
    sample_item_pairs = np.concatenate([current.histories.index, previous.histories.index]) << 32 | value_ids
    current_pairs, previous_pairs = np.split(sample_item_pairs, [len(current.times)])
    for key, events, items in [
        ("added", current, np.flatnonzero(np.isin(current_pairs, previous_pairs, invert=True))),
        ("removed", previous, np.flatnonzero(np.isin(previous_pairs, current_pairs, invert=True))),
    ]:
        description = f"number of items {key} since the previous snapshot"
        counts = np.where(has_previous, events.histories.select(items).counts, np.nan)
        builder.add(counts, item_field, key, description, FeatureUnit.COUNT)
        for category in _iter_item_categories(builder):
            counts = np.where(has_previous, _count_by_value(events, category, items), np.nan)
            builder.add(counts, category.name, key, description, FeatureUnit.COUNT, list_value_variants(category))


def _iter_item_categories(builder: SourceFeatureBuilder) -> Iterator[CategoryPlan]:
    return (category for category in builder.plan.categories if category.groups_items)


def _count_by_value(events: SourceEvents, category: CategoryPlan, items: np.ndarray) -> np.ndarray:
    """Count the events `items` by top value, shape [value_count, sample_count]."""
    token_indices, _ = events.read_token_indices(category.name, category.tokens)
    return events.histories.select(items).split(token_indices[items], len(category.tokens) + 1).counts[:-1]
