"""Statistics of category and text fields: value frequencies, amounts by value, and diversity."""

import numpy as np

from autorisk.features.aggregates.amounts import AmountSummary, add_level_statistics
from autorisk.features.aggregates.columns import FeatureUnit, Variant
from autorisk.features.aggregates.plan import CategoryPlan
from autorisk.features.aggregates.source_builder import (
    LAG_LABELS,
    SHORT_LAG_COUNT,
    SourceFeatureBuilder,
    accumulate_windows,
)
from autorisk.features.segment_ops import GroupIndex
from autorisk.utils.ragged import find_group_starts

_MAX_LAG_INDICATOR_VALUES = 12


def list_value_variants(category: CategoryPlan, prefix: str = "where") -> list[Variant]:
    """Return a variant for each top value or word, described as "`prefix` FIELD is VALUE"."""
    verb = "contains" if category.is_text else "is"
    return [Variant.from_value(value_name, f"{prefix} {category.name} {verb}") for value_name in category.value_names]


def add_value_statistics(
    builder: SourceFeatureBuilder, category: CategoryPlan, amounts: dict[str, AmountSummary]
) -> None:
    """Add the frequency and recency of each top value, and the breakdown of each of `amounts` by value."""
    if not category.tokens:
        return
    field = category.name
    histories = builder.histories
    token_indices, event_indices = builder.events.read_token_indices(field, category.tokens)
    groups = histories.select(event_indices).split(token_indices, len(category.tokens) + 1)
    value_counts = groups.counts[:-1]  # The last row holds all other values.
    variants = list_value_variants(category)
    if category.is_text and not category.counts_repeated_tokens:
        pairs = np.unique(np.asarray(event_indices, np.int64) * (len(category.tokens) + 1) + token_indices)
        pair_events, pair_token_indices = np.divmod(pairs, len(category.tokens) + 1)
        value_counts = histories.select(pair_events).split(pair_token_indices, len(category.tokens) + 1).counts[:-1]
    builder.add(value_counts / histories.counts, field, "share", "share of events", FeatureUnit.SHARE, variants)
    if category.is_text:
        mean_length = groups.counts.sum(axis=0) / histories.counts
        builder.add(mean_length, field, "length", f"mean number of tokens in {field}", FeatureUnit.COUNT)
        return

    builder.add(value_counts, field, "events", "number of events", FeatureUnit.COUNT, variants)
    if category.ordinal_levels:
        levels = np.array([*category.ordinal_levels, None], float)[token_indices]
        add_level_statistics(builder, field, AmountSummary(levels, builder, f"level of {field}", FeatureUnit.CODE))
    if builder.window_variants:
        last_ages = groups.last(builder.events.age_days)[:-1]
        recent_counts = groups.select(np.flatnonzero(builder.is_recent)).counts[:-1]
        recent = builder.recent_window
        description = f"number of events{recent.description_suffix}"
        builder.add(last_ages, field, "age_last", "time since the latest event", FeatureUnit.DAYS, variants)
        builder.add(
            recent_counts, field, "recent_events", description, FeatureUnit.COUNT, variants, window=recent.window
        )
    if builder.plan.is_ordered:
        _add_lag_indicators(builder, field, token_indices, variants[:_MAX_LAG_INDICATOR_VALUES])
    for amount_field, (value_count, is_detailed) in category.amount_breakdowns.items():
        amount = amounts[amount_field]
        _add_amount_breakdown(builder, amount_field, amount, field, groups, variants[:value_count], is_detailed)


def _add_lag_indicators(
    builder: SourceFeatureBuilder, field: str, token_indices: np.ndarray, variants: list[Variant]
) -> None:
    """Add a one-hot encoding of the latest value, or of the latest few for the event type field."""
    lag_count = SHORT_LAG_COUNT if field == builder.plan.event_type_field else 1
    lags = builder.histories.get_lags(token_indices, lag_count)
    flag_variants = [
        variant._replace(description_suffix=variant.description_suffix.removeprefix(" where")) for variant in variants
    ]
    for (key, ordinal), lag_values in zip(LAG_LABELS[:lag_count], lags, strict=True):
        indicators = lag_values == np.arange(len(flag_variants))[:, None]
        builder.add(indicators, field, f"{key}_is", ordinal, FeatureUnit.FLAG, flag_variants)


def _add_amount_breakdown(
    builder: SourceFeatureBuilder,
    field: str,
    amount: AmountSummary,
    category_field: str,
    value_groups: GroupIndex,
    variants: list[Variant],
    is_detailed: bool,
) -> None:
    """Add statistics of the amount `field` for the values of `category_field` that have `variants`."""
    secondary_field = f"{builder.plan.name}.{category_field}"

    def add_by_value(statistic: np.ndarray, key: str, description: str, window: str | None = None) -> None:
        builder.add(
            statistic[: len(variants)],
            field,
            f"{key}_by_{category_field}",
            description,
            amount.unit,
            variants,
            secondary_field=secondary_field,
            is_conditional=True,
            window=window,
        )

    noun = amount.noun
    values = amount.values
    groups = value_groups.select(amount.valid_events)
    totals = groups.sum(values)
    means = totals / groups.counts
    add_by_value(means, "mean", f"mean {noun}")
    if field in builder.plan.constant_amount_fields:
        return
    add_by_value(np.where(groups.counts, totals, np.nan), "sum", f"total {noun}")
    if not is_detailed:
        return
    add_by_value(groups.min(values), "min", f"lowest {noun}")
    add_by_value(groups.max(values), "max", f"highest {noun}")
    add_by_value(groups.std(values, means), "std", f"standard deviation of {noun}")
    if builder.plan.is_ordered:
        add_by_value(groups.last(values), "last", f"latest {noun}")
        add_by_value(groups.first(values), "first", f"first {noun}")
    if builder.window_variants:
        recent_indices = np.flatnonzero(builder.is_recent[amount.valid_events])
        recent_means = groups.select(recent_indices).mean(values.take(recent_indices))
        recent = builder.recent_window
        description = f"mean {noun}{recent.description_suffix}"
        add_by_value(recent_means, "recent_mean", description, recent.window)
        add_by_value(recent_means - means, "recent_change", f"{description} minus the overall mean", recent.window)


def add_diversity_statistics(builder: SourceFeatureBuilder, field: str) -> None:
    """Add distinct counts, repeat rates and novelty. They use raw values, so they cover out-of-vocabulary ones."""
    histories = builder.histories
    value_ids = builder.events.factorize_values(field)
    order = np.argsort(value_ids, kind="stable")  # The events of each value stay sorted by sample and time.
    # One entry for each distinct pair of value and sample.
    pair_starts = np.flatnonzero(find_group_starts(value_ids.take(order), histories.index.take(order)))
    pair_ends = np.append(pair_starts, len(order))[1:]
    first_events = order.take(pair_starts)
    last_events = order.take(pair_ends - 1)
    occurrence_counts = pair_ends - pair_starts

    # Integer sums are exact, so the results do not depend on the order of `value_ids`, which differs between batches.
    pairs = GroupIndex(histories.index.take(first_events), histories.sample_count)
    distinct_ratio = pairs.counts / histories.counts
    herfindahl_index = pairs.sum(np.square(occurrence_counts)) / np.square(histories.counts)
    builder.add(pairs.counts, field, "distinct", f"number of distinct values of {field}", FeatureUnit.COUNT)
    builder.add(distinct_ratio, field, "variety", f"share of events with a new value of {field}", FeatureUnit.SHARE)
    singleton_counts = pairs.sum(occurrence_counts == 1)
    builder.add(singleton_counts, field, "once", f"number of values of {field} that occur once", FeatureUnit.COUNT)
    builder.add(
        herfindahl_index, field, "concentration", f"concentration (Herfindahl index) of {field}", FeatureUnit.SHARE
    )
    if builder.plan.is_ordered:
        repeat_rate = histories.mean(~find_group_starts(histories.index, value_ids))
        is_new = np.zeros(len(value_ids), bool)
        is_new[first_events] = True
        builder.add(
            repeat_rate, field, "repeats", f"share of events that repeat the preceding {field}", FeatureUnit.SHARE
        )
        builder.add(histories.last(is_new), field, "last_is_new", f"latest {field} is new", FeatureUnit.FLAG)
    if builder.window_variants:
        windows = builder.window_variants
        # Not `Segments`: the selected events are sorted by value, so their groups are not contiguous.
        age_bins = GroupIndex(builder.age_bins.index, *builder.age_bins.shape)
        new_counts = accumulate_windows(age_bins.select(first_events).counts)
        distinct_counts = accumulate_windows(age_bins.select(last_events).counts)
        builder.add(new_counts, field, "new", f"number of new values of {field}", FeatureUnit.COUNT, windows)
        builder.add(
            distinct_counts, field, "distinct", f"number of distinct values of {field}", FeatureUnit.COUNT, windows
        )
