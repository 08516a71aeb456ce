"""Statistics of the current event: the one at exactly the cutoff, such as the transaction that is being scored.

They are NaN for a sample without such an event. Of several events at the cutoff, the last is the current one.
"""

import numpy as np

from autorisk.features.aggregates.categories import list_value_variants
from autorisk.features.aggregates.columns import FeatureUnit
from autorisk.features.aggregates.plan import CategoryPlan
from autorisk.features.aggregates.source_builder import SourceFeatureBuilder


def add_current_event_statistics(builder: SourceFeatureBuilder) -> None:
    """Add each field of the current event, and compare it with the sample's earlier events."""
    is_earlier = np.ones(len(builder.events.times), bool)
    is_earlier[builder.current_events] = False
    if builder.plan.has_time_of_day:
        hours = _get_current_values(builder, builder.events.local_hours % 24)
        builder.add(hours, builder.plan.activity_field, "current_hour", "hour of the day of this event")
    for field in builder.plan.amount_fields:
        _add_amount_statistics(builder, field, is_earlier)
    for category in builder.plan.categories:
        _add_value_history(builder, category.name, is_earlier)
        if category.tokens:
            _add_value_indicators(builder, category, is_earlier)


def _get_current_values(builder: SourceFeatureBuilder, values: np.ndarray) -> np.ndarray:
    """Convert `values` of shape [event_count] to those of the current events, shape [sample_count]."""
    return builder.histories.select(builder.current_events).last(values[builder.current_events])


def _add_amount_statistics(builder: SourceFeatureBuilder, field: str, is_earlier: np.ndarray) -> None:
    noun, unit = builder.describe_amount(field)
    values = builder.events.read_numbers(field)
    current = _get_current_values(builder, values)
    builder.add(current, field, "current", f"{noun} of this event", unit)

    earlier_events = np.flatnonzero(is_earlier & ~np.isnan(values))
    histories = builder.histories.select(earlier_events)
    magnitudes = np.abs(values[earlier_events])
    _, median, maximum = histories.compute_min_median_max(magnitudes)
    for key, adjective, reference in (("median", "median", median), ("max", "highest", maximum)):
        description = f"ratio of this event's {noun} to the {adjective} of earlier events"
        builder.add(np.abs(current) / reference, field, f"current_to_{key}", description, FeatureUnit.RATIO)
    percentile = histories.mean(values[earlier_events] < current[histories.index])
    description = f"share of earlier events with a lower {noun} than this event"
    builder.add(np.where(np.isnan(current), np.nan, percentile), field, "current_rank", description, FeatureUnit.SHARE)


def _add_value_history(builder: SourceFeatureBuilder, field: str, is_earlier: np.ndarray) -> None:
    """Add how often and how recently the current raw value occurred before, which covers out-of-vocabulary values."""
    value_ids = builder.events.factorize_values(field)
    current_ids = _get_current_values(builder, value_ids)
    matching_events = np.flatnonzero(is_earlier & (value_ids == current_ids[builder.histories.index]))
    matches = builder.histories.select(matching_events)
    counts = np.where(np.isnan(current_ids), np.nan, matches.counts)
    shares = counts / (builder.histories.counts - 1)
    ages = builder.events.age_days[matching_events]
    suffix = f"with the same {field} as this event"
    builder.add(counts, field, "current_events", f"number of earlier events {suffix}", FeatureUnit.COUNT)
    builder.add(shares, field, "current_share", f"share of earlier events {suffix}", FeatureUnit.SHARE)
    builder.add(
        matches.last(ages), field, "current_age_last", f"time since the latest event {suffix}", FeatureUnit.DAYS
    )
    builder.add(
        matches.first(ages), field, "current_age_first", f"time since the first event {suffix}", FeatureUnit.DAYS
    )


def _add_value_indicators(builder: SourceFeatureBuilder, category: CategoryPlan, is_earlier: np.ndarray) -> None:
    token_indices, event_indices = builder.events.read_token_indices(category.name, category.tokens)
    groups = builder.histories.select(event_indices).split(token_indices, len(category.tokens) + 1)
    token_counts = groups.select(np.flatnonzero(~is_earlier[event_indices])).counts
    indicators = np.where(token_counts.any(axis=0), token_counts[:-1] > 0, np.nan)
    variants = list_value_variants(category, prefix="event's")
    builder.add(indicators, category.name, "current_is", "this", FeatureUnit.FLAG, variants)
