"""Statistics of when events happen: counts, recency, gaps and time of day."""

import numpy as np

from autorisk.features.aggregates.columns import FeatureUnit, format_approximate_duration
from autorisk.features.aggregates.source_builder import LAG_LABELS, SourceFeatureBuilder, accumulate_windows
from autorisk.utils.ragged import find_group_starts

_PAUSE_GAP_MULTIPLES = (1.5, 8)  # A pause is a gap that exceeds this multiple of the median gap.
_NIGHT_END_HOUR = 6
_RATE_DESCRIPTION = "number of distinct event times per day"


def add_activity_statistics(builder: SourceFeatureBuilder) -> None:
    """Add the event count and, for a source with timestamps, all timing statistics."""
    builder.add(builder.histories.counts, builder.plan.activity_field, "events", "number of events", FeatureUnit.COUNT)
    if not builder.plan.has_time:
        return
    occasion_ages = builder.events.age_days.take(builder.occasion_starts)
    lagged_ages = builder.occasions_by_sample.get_lags(occasion_ages, len(LAG_LABELS))
    first_age = builder.occasions_by_sample.first(occasion_ages)
    _add_recency_and_frequency(builder, occasion_ages, lagged_ages, first_age)
    _add_gaps(builder, occasion_ages, lagged_ages, first_age)
    _add_window_counts(builder, first_age)
    if builder.plan.has_time_of_day:
        _add_calendar_shares(builder)


def _add_recency_and_frequency(
    builder: SourceFeatureBuilder, occasion_ages: np.ndarray, lagged_ages: np.ndarray, first_age: np.ndarray
) -> None:
    field = builder.plan.activity_field
    histories = builder.histories
    occasions = builder.occasions_by_sample
    for (key, ordinal), ages in zip(LAG_LABELS, lagged_ages, strict=True):
        builder.add(ages, field, f"age_{key}", f"time since the {ordinal} event", FeatureUnit.DAYS)
    builder.add(first_age, field, "age_first", "time since the first event", FeatureUnit.DAYS)
    builder.add(
        histories.mean(builder.events.age_days), field, "age_mean", "mean time since an event", FeatureUnit.DAYS
    )
    builder.add(occasions.counts, field, "occasions", "number of distinct event times", FeatureUnit.COUNT)
    builder.add(occasions.counts / first_age, field, "occasions_a_day", _RATE_DESCRIPTION, FeatureUnit.RATIO)
    mean_size = histories.counts / occasions.counts
    builder.add(mean_size, field, "events_an_occasion", "mean number of simultaneous events", FeatureUnit.RATIO)
    active_day_counts = occasions.sum(find_group_starts(occasions.index, np.floor(occasion_ages)))
    builder.add(active_day_counts, field, "active_days", "number of days with an event", FeatureUnit.COUNT)


def _add_gaps(
    builder: SourceFeatureBuilder, occasion_ages: np.ndarray, lagged_ages: np.ndarray, first_age: np.ndarray
) -> None:
    field = builder.plan.activity_field
    occasions = builder.occasions_by_sample
    gap_ends = np.flatnonzero(occasions.index[1:] == occasions.index[:-1]) + 1  # Occasions that have a predecessor.
    gap_days = occasion_ages[gap_ends - 1] - occasion_ages[gap_ends]
    gaps = occasions.select(gap_ends)
    mean_gap = gaps.mean(gap_days)
    max_gap = gaps.max(gap_days)
    gap_variation = gaps.std(gap_days, mean_gap) / mean_gap
    last_age = lagged_ages[0]
    builder.add(mean_gap, field, "gap_mean", "mean time between events", FeatureUnit.DAYS)
    builder.add(max_gap, field, "gap_max", "longest time between events", FeatureUnit.DAYS)
    builder.add(
        gap_variation, field, "gap_variation", "coefficient of variation of the time between events", FeatureUnit.RATIO
    )
    builder.add(lagged_ages[1] - last_age, field, "gap_last", "latest time between events", FeatureUnit.DAYS)
    for key, adjective, gap in (("silence", "mean", mean_gap), ("silence_to_longest", "longest", max_gap)):
        description = f"ratio of the time since the latest event to the {adjective} time between events"
        builder.add(last_age / gap, field, key, description, FeatureUnit.RATIO)

    for multiple in _PAUSE_GAP_MULTIPLES:
        min_days = multiple * builder.plan.median_gap_days
        pause_indices = np.flatnonzero(gap_days > min_days)
        pauses = gaps.select(pause_indices)
        pause_share = pauses.counts / gaps.counts
        days_since = np.fmin(pauses.last(occasion_ages[gap_ends[pause_indices]]), first_age)
        suffix = f"of over {format_approximate_duration(min_days)} between events"
        builder.add(pause_share, field, f"pauses_{multiple:g}", f"share of gaps {suffix}", FeatureUnit.SHARE)
        builder.add(
            days_since, field, f"since_pause_{multiple:g}", f"time since the latest gap {suffix}", FeatureUnit.DAYS
        )


def _add_window_counts(builder: SourceFeatureBuilder, first_age: np.ndarray) -> None:
    field = builder.plan.activity_field
    windows = builder.window_variants
    event_counts = accumulate_windows(builder.age_bins.counts)
    event_shares = event_counts / builder.histories.counts
    occasion_counts = accumulate_windows(builder.age_bins.select(builder.occasion_starts).counts)
    # A history that is shorter than the window was observed for fewer days.
    observed_days = np.minimum(np.array(builder.plan.window_days)[:, None], first_age + builder.plan.median_gap_days)
    builder.add(event_counts, field, "events", "number of events", FeatureUnit.COUNT, windows)
    builder.add(occasion_counts, field, "occasions", "number of distinct event times", FeatureUnit.COUNT, windows)
    builder.add(event_shares, field, "share", "share of all events", FeatureUnit.SHARE, windows)
    builder.add(
        occasion_counts / observed_days, field, "occasions_a_day", _RATE_DESCRIPTION, FeatureUnit.RATIO, windows
    )


def _add_calendar_shares(builder: SourceFeatureBuilder) -> None:
    field = builder.plan.activity_field
    hours = builder.events.local_hours
    days = hours // 24  # Floor division is many times faster than `%` in NumPy.
    is_night = hours - 24 * days < _NIGHT_END_HOUR
    is_weekend = (days + 5) // 7 > (days + 3) // 7  # Day 0, 1970-01-01, is a Thursday.
    night_share = builder.histories.mean(is_night)
    builder.add(night_share, field, "night", "share of events between midnight and 6:00", FeatureUnit.SHARE)
    builder.add(builder.histories.mean(is_weekend), field, "weekend", "share of events at weekends", FeatureUnit.SHARE)
