"""Statistics of numeric fields: level, dispersion, trend, totals and ratios."""

from functools import cached_property

import numpy as np

from autorisk.features.aggregates.columns import FeatureUnit
from autorisk.features.aggregates.source_builder import (
    LAG_LABELS,
    SHORT_LAG_COUNT,
    SourceFeatureBuilder,
    accumulate_windows,
)
from autorisk.features.segment_ops import EventSelection, Segments


class AmountSummary:
    """The non-missing values of an amount or an ordinal category, with the reductions that several columns share.

    Reductions have shape [sample_count], unless they state otherwise.

    Attributes:
        noun: Names the quantity in descriptions.
        unit: The unit of `values`.
        valid_events: The events that have a value.
        values: The values of those events.
        histories: Groups `values` by sample.
        lags: The latest values, shape [len(LAG_LABELS), sample_count].
    """

    def __init__(self, values: np.ndarray, builder: SourceFeatureBuilder, noun: str, unit: FeatureUnit) -> None:
        is_missing = np.isnan(values)
        self.noun = noun
        self.unit = unit
        self._builder = builder
        self.valid_events: EventSelection = np.flatnonzero(~is_missing) if is_missing.any() else slice(None)
        self.values = values[self.valid_events]
        self.histories = builder.histories.select(self.valid_events)
        self.total = self.histories.sum(self.values)
        self.mean = self.total / self.histories.counts
        self.lags = self.histories.get_lags(self.values, len(LAG_LABELS))

    @cached_property
    def std(self) -> np.ndarray:
        return self.histories.std(self.values, self.mean)

    @cached_property
    def min_median_max(self) -> np.ndarray:
        """Shape [3, sample_count]."""
        return self.histories.compute_min_median_max(self.values)

    @cached_property
    def age_bins(self) -> Segments:
        """Groups `values` by sample and age bin."""
        return self._builder.age_bins.select(self.valid_events)

    @cached_property
    def window_totals(self) -> np.ndarray:
        """Shape [window_count, sample_count]."""
        return accumulate_windows(self.age_bins.sum(self.values))

    @cached_property
    def window_means(self) -> np.ndarray:
        """Shape [window_count, sample_count]."""
        return self.window_totals / accumulate_windows(self.age_bins.counts)


def add_level_statistics(builder: SourceFeatureBuilder, field: str, amount: AmountSummary) -> None:
    """Add the statistics that also apply to ordinal levels."""
    noun = amount.noun
    unit = amount.unit
    lags = amount.lags
    builder.add(amount.mean, field, "mean", f"mean {noun}", unit)
    if field in builder.plan.constant_amount_fields:
        if builder.plan.is_ordered:
            builder.add(lags[0], field, "last", f"latest {noun}", unit)
        return

    minimum, median, maximum = amount.min_median_max
    builder.add(minimum, field, "min", f"lowest {noun}", unit)
    builder.add(maximum, field, "max", f"highest {noun}", unit)
    builder.add(median, field, "median", f"median {noun}", unit)
    builder.add(amount.std, field, "std", f"standard deviation of {noun}", unit)
    if builder.plan.is_ordered:
        for (key, ordinal), lag_values in zip(LAG_LABELS, lags, strict=True):
            builder.add(lag_values, field, key, f"{ordinal} {noun}", unit)
        slope = amount.histories.compute_slope(amount.values)
        builder.add(amount.histories.first(amount.values), field, "first", f"first {noun}", unit)
        builder.add(lags[0] - lags[1], field, "change", f"latest change in {noun}", unit)
        builder.add(lags[0] - amount.mean, field, "last_less_mean", f"latest {noun} minus its mean", unit)
        builder.add(slope, field, "trend", f"trend in {noun} per event", unit)
    if builder.window_variants:
        windows = builder.window_variants
        window_minima = accumulate_windows(amount.age_bins.min(amount.values), np.fmin)
        window_maxima = accumulate_windows(amount.age_bins.max(amount.values), np.fmax)
        builder.add(amount.window_means, field, "mean", f"mean {noun}", unit, windows)
        builder.add(window_minima[1:], field, "min", f"lowest {noun}", unit, windows[1:])
        builder.add(window_maxima[1:], field, "max", f"highest {noun}", unit, windows[1:])


def add_quantity_statistics(builder: SourceFeatureBuilder, field: str, amount: AmountSummary) -> None:
    """Add the statistics that need a ratio scale: sums, signs and proportions."""
    histories = amount.histories
    absolute_total = histories.sum(np.abs(amount.values))
    absolute_mean = absolute_total / histories.counts
    zero_share = histories.mean(amount.values == 0)
    builder.add(amount.total, field, "sum", f"total {amount.noun}", amount.unit)
    builder.add(zero_share, field, "zero", f"share of events where {amount.noun} is 0", FeatureUnit.SHARE)
    builder.add(
        amount.std / absolute_mean, field, "variation", f"coefficient of variation of {amount.noun}", FeatureUnit.RATIO
    )
    if field in builder.plan.signed_amount_fields:
        _add_signed_totals(builder, field, amount, absolute_total)
    if builder.plan.is_ordered:
        _add_relative_lags(builder, field, amount, absolute_mean)
    if builder.plan.has_simultaneous_events:
        _add_occasion_totals(builder, field, amount)
    if builder.window_variants:
        _add_window_totals(builder, field, amount, absolute_total, absolute_mean)


def _add_signed_totals(
    builder: SourceFeatureBuilder, field: str, amount: AmountSummary, absolute_total: np.ndarray
) -> None:
    noun = amount.noun
    negative_share = amount.histories.mean(amount.values < 0)
    net_ratio = amount.total / absolute_total
    builder.add(negative_share, field, "negative", f"share of events with a negative {noun}", FeatureUnit.SHARE)
    builder.add((absolute_total + amount.total) / 2, field, "sum_positive", f"total positive {noun}", amount.unit)
    builder.add((absolute_total - amount.total) / 2, field, "sum_negative", f"total negative {noun}", amount.unit)
    builder.add(net_ratio, field, "net", f"ratio of net to gross {noun}", FeatureUnit.RATIO)


def _add_relative_lags(
    builder: SourceFeatureBuilder, field: str, amount: AmountSummary, absolute_mean: np.ndarray
) -> None:
    def add_ratio(values: np.ndarray, key: str, description: str) -> None:
        builder.add(values, field, key, f"ratio of the {description}", FeatureUnit.RATIO)

    noun = amount.noun
    histories = amount.histories
    for lag, (key, ordinal) in enumerate(LAG_LABELS[:SHORT_LAG_COUNT]):
        add_ratio(amount.lags[lag] / absolute_mean, f"{key}_to_mean", f"{ordinal} {noun} to its mean")
    last = amount.lags[0]
    _, _, maximum = amount.min_median_max
    add_ratio(last / histories.first(amount.values), "last_to_first", f"latest {noun} to the first")
    add_ratio(last / maximum, "last_to_max", f"latest {noun} to the highest")
    low_share = histories.mean(amount.values < (absolute_mean / 2).repeat(histories.counts))
    builder.add(low_share, field, "low", f"share of events with {noun} under half its mean", FeatureUnit.SHARE)


def _add_occasion_totals(builder: SourceFeatureBuilder, field: str, amount: AmountSummary) -> None:
    occasions = builder.occasions_by_sample
    totals = builder.events_by_occasion.select(amount.valid_events).sum(amount.values)
    noun = f"total {amount.noun} of simultaneous events"
    builder.add(occasions.mean(totals), field, "occasion_mean", f"mean {noun}", amount.unit)
    builder.add(occasions.max(totals), field, "occasion_max", f"highest {noun}", amount.unit)
    builder.add(occasions.last(totals), field, "occasion_last", f"latest {noun}", amount.unit)


def _add_window_totals(
    builder: SourceFeatureBuilder,
    field: str,
    amount: AmountSummary,
    absolute_total: np.ndarray,
    absolute_mean: np.ndarray,
) -> None:
    def add_ratios(values: np.ndarray, key: str, description: str, suffixes: list[str]) -> None:
        variants = [
            window._replace(description_suffix=window.description_suffix + suffix)
            for window, suffix in zip(windows, suffixes, strict=False)
        ]
        builder.add(values, field, key, f"ratio of the {description}", FeatureUnit.RATIO, variants)

    noun = amount.noun
    windows = builder.window_variants
    totals = amount.window_totals
    builder.add(totals, field, "sum", f"total {noun}", amount.unit, windows)
    add_ratios(totals / absolute_total, "share", f"total {noun}", [" to the overall gross total"] * len(windows))
    add_ratios(amount.window_means / absolute_mean, "relative", f"mean {noun}", [" to the overall mean"] * len(windows))
    next_windows = [f" to that{window.description_suffix}" for window in windows[1:]]
    add_ratios(totals[:-1] / np.abs(totals[1:]), "momentum", f"total {noun}", next_windows)
    daily_total = amount.total / builder.histories.first(builder.events.age_days)
    builder.add(daily_total, field, "sum_a_day", f"{noun} per day", amount.unit)


def add_ratio_statistics(
    builder: SourceFeatureBuilder, field: str, denominator_field: str, amounts: dict[str, AmountSummary]
) -> None:
    """Add the ratios of the amount `field` to the amount `denominator_field`."""
    numerator = amounts[field]
    denominator = amounts[denominator_field]
    secondary_field = f"{builder.plan.name}.{denominator_field}"

    def add_ratio(values: np.ndarray, key: str, description: str, unit: FeatureUnit = FeatureUnit.RATIO) -> None:
        builder.add(values, field, f"to_{denominator_field}.{key}", description, unit, secondary_field=secondary_field)

    add_ratio(numerator.mean / denominator.mean, "mean", f"ratio of mean {field} to mean {denominator_field}")
    if not builder.plan.is_ordered:
        return
    for lag, (key, ordinal) in enumerate(LAG_LABELS[:SHORT_LAG_COUNT]):
        add_ratio(
            numerator.lags[lag] / denominator.lags[lag], key, f"{ordinal} ratio of {field} to {denominator_field}"
        )
        if denominator_field not in builder.plan.constant_amount_fields:  # A payment refers to the previous bill.
            description = f"{ordinal} ratio of {field} to the preceding {denominator_field}"
            add_ratio(numerator.lags[lag] / denominator.lags[lag + 1], f"{key}_to_previous", description)
    difference = denominator.lags[0] - numerator.lags[0]
    add_ratio(difference, "room", f"latest {denominator_field} minus {field}", FeatureUnit.NUMBER)
