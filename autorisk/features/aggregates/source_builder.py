"""The groupings of one source's events that its activity, amount and category statistics share."""

from functools import cached_property
from itertools import accumulate

import numpy as np

from autorisk.features.aggregates.columns import FeatureMatrixBuilder, FeatureUnit, Variant
from autorisk.features.aggregates.plan import SourcePlan
from autorisk.features.segment_ops import HistorySegments, Segments
from autorisk.features.source_events import SourceEvents
from autorisk.utils.ragged import find_group_starts

# The key and the description of each lag, newest first.
LAG_LABELS = [
    ("last", "latest"),
    ("lag_1", "second latest"),
    ("lag_2", "third latest"),
    ("lag_3", "fourth latest"),
    ("lag_4", "fifth latest"),
    ("lag_5", "sixth latest"),
]
SHORT_LAG_COUNT = 3  # For ratios and event types.


class SourceFeatureBuilder:
    """One source's plan and events, with cached groupings.

    An occasion is the set of a sample's events that share a timestamp.

    Attributes:
        add: `FeatureMatrixBuilder.add` of the output.
        histories: Groups the events by sample.
        window_variants: The column suffixes of each of `plan.window_days`.
    """

    def __init__(self, matrix_builder: FeatureMatrixBuilder, plan: SourcePlan, events: SourceEvents) -> None:
        self.add = matrix_builder.add
        self.plan = plan
        self.events = events
        self.histories = events.histories
        self.window_variants: list[Variant] = [Variant.from_window(days) for days in plan.window_days]

    def describe_amount(self, field: str) -> tuple[str, FeatureUnit]:
        """Return the noun and the unit of `events.read_numbers(field)`."""
        if self.events.get_plugin(field).reads == "time":
            return f"time since {field}", FeatureUnit.DAYS
        return field, FeatureUnit.NUMBER

    @cached_property
    def age_bins(self) -> Segments:
        """Groups the events by sample and age, with the windows as bin edges. The last bin is outside all windows."""
        bin_indices = np.zeros(len(self.events.age_days), np.int8)
        for days in self.plan.window_days:
            bin_indices += self.events.age_days > days
        groups = self.histories.split(bin_indices, len(self.window_variants) + 1)
        return Segments(groups.index, *groups.shape)

    @cached_property
    def occasion_starts(self) -> np.ndarray:
        """The index of the first event of each occasion."""
        return np.flatnonzero(self.events.is_new_timestamp)

    @cached_property
    def occasions_by_sample(self) -> HistorySegments:
        """Groups the occasions by sample."""
        return self.histories.select(self.occasion_starts)

    @cached_property
    def events_by_occasion(self) -> Segments:
        """Groups the events by occasion."""
        return Segments(np.cumsum(self.events.is_new_timestamp) - 1, len(self.occasion_starts))

    @cached_property
    def is_recent(self) -> np.ndarray:
        """Whether each event is within `plan.recent_window_days` of the cutoff."""
        return self.events.age_days <= self.plan.recent_window_days

    @cached_property
    def recent_window(self) -> Variant:
        """The variant of `plan.recent_window_days`."""
        return Variant.from_window(self.plan.recent_window_days)

    @cached_property
    def current_events(self) -> np.ndarray:
        """The index of each sample's last event at exactly its cutoff, for the samples that have one."""
        is_last = np.roll(find_group_starts(self.histories.index), -1)
        return np.flatnonzero(is_last & (self.events.age_days == 0))


def accumulate_windows(bin_values: np.ndarray, ufunc: np.ufunc = np.add) -> np.ndarray:
    """Convert statistics by age bin, [window_count + 1, sample_count], to statistics by window, without the last row.

    Accumulating row by row is much faster than `ufunc.accumulate` along the first axis.
    """
    return np.array(list(accumulate(bin_values, ufunc)))[:-1]
