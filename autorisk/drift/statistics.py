"""Definitions of the per-sample statistics on which drift detection and input validation operate.

A *subject* is a monitored input: a source, a field (`SOURCE.FIELD`) or a user feature. A *statistic* is one number
about a subject for one sample, such as the missing rate of its amounts.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum, StrEnum, auto
from typing import NamedTuple, Self

import numpy as np

from autorisk.clock import MICROSECONDS_PER_DAY, MIN_TIMESTAMP

RECENT_WINDOW_MICROSECONDS = 30 * MICROSECONDS_PER_DAY


class Statistic(StrEnum):
    """The name of a per-sample statistic. The values are keys of profile.json and scorer.json."""

    EMPTY_RATE = "empty_rate"
    EVENT_COUNT = "event_count"
    HISTORY_DAYS = "history_days"
    RECENT_EVENT_COUNT = "recent_event_count"
    RECENCY_DAYS = "recency_days"
    DUPLICATE_RATE = "duplicate_rate"
    MISSING_RATE = "missing_rate"
    UNKNOWN_RATE = "unknown_rate"
    MAGNITUDE = "magnitude"  # geometric mean of the non-zero absolute values
    MAX_MAGNITUDE = "max_magnitude"
    NEGATIVE_RATE = "negative_rate"
    ZERO_RATE = "zero_rate"
    RECENT_MISSING_RATE = "recent_missing_rate"
    RECENT_UNKNOWN_RATE = "recent_unknown_rate"


class StatisticType(Enum):
    """Selects the rule that derives a statistic's reference range from its training values."""

    RATE = auto()  # the mean, plus or minus a fixed margin
    RECENT_RATE = auto()  # like RATE with a much lower upper limit, to detect a fault that has just started
    MAGNITUDE = auto()  # the central 99%, widened by a factor that depends on their dispersion
    COUNT = auto()  # the central 99%, widened by a fixed factor


class StatisticSpec(NamedTuple):
    """The type of a statistic, and the text that reports it.

    Attributes:
        description: Noun phrase for messages.
        type: Rule for the reference range.
        high_flag: Flag for a value above the range. If empty, the range has no upper limit.
        low_flag: Flag for a value below the range. If empty, the range has no lower limit.
    """

    description: str
    type: StatisticType
    high_flag: str = ""
    low_flag: str = ""

    @property
    def is_rate(self) -> bool:
        """Whether the statistic is a proportion in [0, 1]."""
        return self.type in (StatisticType.RATE, StatisticType.RECENT_RATE)


STATISTIC_SPECS = {
    Statistic.EMPTY_RATE: StatisticSpec("the share of samples without events", StatisticType.RATE, "no events"),
    Statistic.EVENT_COUNT: StatisticSpec("the number of events", StatisticType.COUNT, "many events", "few events"),
    Statistic.HISTORY_DAYS: StatisticSpec(
        "the length of the history in days", StatisticType.COUNT, low_flag="short history"
    ),
    Statistic.RECENT_EVENT_COUNT: StatisticSpec("the number of events in the last 30 days", StatisticType.COUNT),
    Statistic.RECENCY_DAYS: StatisticSpec("the age of the last event in days", StatisticType.COUNT, "stale"),
    Statistic.DUPLICATE_RATE: StatisticSpec("the share of repeated events", StatisticType.RATE, "repeated events"),
    Statistic.MISSING_RATE: StatisticSpec("the missing share", StatisticType.RATE, "missing"),
    Statistic.UNKNOWN_RATE: StatisticSpec("the share of unknown values", StatisticType.RATE, "unknown values"),
    Statistic.MAGNITUDE: StatisticSpec("the typical size", StatisticType.MAGNITUDE, "too large", "too small"),
    Statistic.MAX_MAGNITUDE: StatisticSpec("the largest size", StatisticType.MAGNITUDE, "too large", "too small"),
    Statistic.NEGATIVE_RATE: StatisticSpec("the negative share", StatisticType.RATE, "wrong sign", "wrong sign"),
    Statistic.ZERO_RATE: StatisticSpec("the share of zeros", StatisticType.RATE, "zeros"),
    Statistic.RECENT_MISSING_RATE: StatisticSpec(
        "the missing share of recent events", StatisticType.RECENT_RATE, "missing"
    ),
    Statistic.RECENT_UNKNOWN_RATE: StatisticSpec(
        "the share of unknown values in recent events", StatisticType.RECENT_RATE, "unknown values"
    ),
}

RAW_VALUES = "values"  # key of the histogram of a subject's own values; all other histograms are of a `Statistic`


class Observations(NamedTuple):
    """The raw values of one subject. A sample may have any number of them.

    Attributes:
        sample_indices: Sample of each value, shape [value_count].
        values: Floats with NaN for a missing value, or integer token ids, shape [value_count].
        times: Event timestamp of each value, or `MIN_TIMESTAMP` if it has none.
        is_recent: Whether the event is within 30 days of the sample's last event in the same source.
    """

    sample_indices: np.ndarray
    values: np.ndarray
    times: np.ndarray
    is_recent: np.ndarray

    @classmethod
    def from_column(cls, values: np.ndarray) -> Self:
        """Wrap a column that has exactly one value for each sample."""
        sample_count = len(values)
        return cls(np.arange(sample_count), values, np.full(sample_count, MIN_TIMESTAMP), np.ones(sample_count, bool))

    @property
    def is_categorical(self) -> bool:
        """Whether the values are token ids rather than numbers."""
        return self.values.dtype.kind == "i"


@dataclass
class Measurements:
    """The statistics and, optionally, the raw values of a set of samples.

    Attributes:
        statistics: By subject and statistic, shape [sample_count]. NaN where the statistic is undefined.
        observations: By subject. Only histograms need them.
    """

    statistics: dict[str, dict[Statistic, np.ndarray]] = field(default_factory=dict)
    observations: dict[str, Observations] = field(default_factory=dict)

    @classmethod
    def concatenate(cls, chunks: Sequence[Self]) -> Self:
        """Concatenate the measurements of consecutive chunks of samples. All must have the same subjects."""
        first_chunk = chunks[0]
        if len(chunks) == 1:
            return first_chunk
        statistics = {
            subject: {name: np.concatenate([chunk.statistics[subject][name] for chunk in chunks]) for name in names}
            for subject, names in first_chunk.statistics.items()
        }
        sample_offsets = np.cumsum([0, *map(len, chunks[:-1])])
        observations = {}
        for subject in first_chunk.observations:
            shifted = []
            for chunk, offset in zip(chunks, sample_offsets, strict=True):
                unshifted = chunk.observations[subject]
                shifted.append(unshifted._replace(sample_indices=unshifted.sample_indices + offset))
            observations[subject] = Observations(*map(np.concatenate, zip(*shifted, strict=True)))
        return cls(statistics, observations)

    def __len__(self) -> int:
        return next((len(column) for columns in self.statistics.values() for column in columns.values()), 0)

    def get_histogram_inputs(self, subject: str) -> dict[str, Observations]:
        """Return the input of each of a subject's histograms: its raw values or, for a source, its activity."""
        if subject in self.observations:
            return {RAW_VALUES: self.observations[subject]}
        statistics = self.statistics[subject]
        recent_counts = statistics.get(Statistic.RECENT_EVENT_COUNT)
        has_cutoffs = recent_counts is not None and not np.isnan(recent_counts).all()
        names = [Statistic.RECENT_EVENT_COUNT, Statistic.RECENCY_DAYS] if has_cutoffs else [Statistic.EVENT_COUNT]
        return {name: Observations.from_column(statistics[name]) for name in names if name in statistics}
