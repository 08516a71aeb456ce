"""Calendar arithmetic on timestamps, which are int64 microseconds since 1970."""

from dataclasses import dataclass

import numpy as np

from autorisk.clock import MICROSECONDS_PER_DAY, convert_local_to_utc, convert_utc_to_local
from autorisk.config.durations import parse_duration, to_microseconds
from autorisk.errors import InputError
from autorisk.io.parsing.timestamps import TimestampKind

_MONTHS_PER_UNIT = {"mo": 1, "y": 12}
# Monday, 5 January 1970. Periods count from a fixed origin, so that newer data keeps the same cutoffs.
_PERIOD_ORIGIN = 4 * MICROSECONDS_PER_DAY
_MAX_CUTOFF_COUNT = 100_000

_MIN_EVENTS_FOR_OUTLIER_DETECTION = 100
_MAX_OUTLIER_FRACTION = 0.02
_MAX_OUTLIER_RATE_RATIO = 1 / 20  # of the outliers' events per day to those of the preceding days
_OUTLIER_GAP_MULTIPLE = 3
_MIN_REFERENCE_DAYS = 5
_MAX_REFERENCE_DAYS = 30
_MIN_OUTLIER_SPAN_DAYS = 366  # if there are too few reference days to know the usual gaps


@dataclass(frozen=True)
class Calendar:
    """Counts days, weeks, months and years in the local time of `timezone`, and shorter units as elapsed time."""

    timezone: str | None
    timestamp_kind: TimestampKind | None

    def shift(self, timestamps: np.ndarray, duration: str, direction: int = 1) -> np.ndarray:
        """Add `duration` to the timestamps, or subtract it if `direction` is -1.

        The day of the month is clipped: one month after 31 March is 30 April.
        """
        count, unit = self._parse_duration(duration)
        if unit not in _MONTHS_PER_UNIT:
            step = direction * to_microseconds(duration)
            return self._to_utc(self._to_local(timestamps) + step) if unit in ("d", "w") else timestamps + step
        local_times = self._to_local(timestamps)
        months = _to_month_indices(local_times)
        days, times_of_day = np.divmod(local_times - _to_month_starts(months), MICROSECONDS_PER_DAY)
        months = months + direction * count * _MONTHS_PER_UNIT[unit]
        last_day_starts = _to_month_starts(months + 1) - MICROSECONDS_PER_DAY
        day_starts = np.minimum(_to_month_starts(months) + days * MICROSECONDS_PER_DAY, last_day_starts)
        return self._to_utc(day_starts + times_of_day)

    def list_period_starts(self, every: str, after: int, until: int) -> np.ndarray:
        """Return the ascending starts of the periods of length `every` in the interval (`after`, `until`]."""
        count, unit = self._parse_duration(every)
        local_start, local_end = self._to_local(np.array([after, until]))
        if (local_end - local_start) // to_microseconds(every) > _MAX_CUTOFF_COUNT:
            raise InputError(f"samples.every: {every} makes over {_MAX_CUTOFF_COUNT:,} cut-offs; choose a longer step")
        if unit in _MONTHS_PER_UNIT:
            step = count * _MONTHS_PER_UNIT[unit]
            first_month = _to_month_indices(local_start) // step * step
            local_times = _to_month_starts(np.arange(first_month, _to_month_indices(local_end) + 1, step))
        else:
            step = to_microseconds(every)
            origin = 0 if self.timestamp_kind == TimestampKind.COUNTER else _PERIOD_ORIGIN
            local_times = np.arange(local_start - (local_start - origin) % step, local_end + 1, step)
        timestamps = np.unique(self._to_utc(local_times))
        return timestamps[(timestamps > after) & (timestamps <= until)]

    def floor_to_day(self, timestamps: np.ndarray) -> np.ndarray:
        """Return the last local midnight at or before each timestamp."""
        return self._to_utc(self._to_local(timestamps) // MICROSECONDS_PER_DAY * MICROSECONDS_PER_DAY)

    def compute_coverage(self, event_times: np.ndarray) -> tuple[int, int]:
        """Return the half-open interval of time for which a source's events can be assumed complete.

        It starts at midnight before the first event and ends just after the last. A last event at midnight is a date,
        and covers its entire day. A sparse tail of events long after the others is ignored.
        """
        last_time = _find_last_inlier_time(event_times)
        first_day_start, last_day_start = self.floor_to_day(np.array([event_times.min(), last_time]))
        is_date = last_day_start == last_time and self.timestamp_kind != TimestampKind.COUNTER
        end = int(self.shift(np.array([last_time]), "1d")[0]) if is_date else last_time + 1
        return int(first_day_start), end

    def _parse_duration(self, duration: str) -> tuple[int, str]:
        count, unit = parse_duration(duration)
        if unit in _MONTHS_PER_UNIT and self.timestamp_kind == TimestampKind.COUNTER:
            raise InputError(f"samples: {duration} needs dates, and the times are plain numbers; write it in d or s")
        return count, unit

    def _to_local(self, timestamps: np.ndarray) -> np.ndarray:
        if not self.timezone or self.timestamp_kind != TimestampKind.ZONED:
            return timestamps
        return convert_utc_to_local(timestamps, self.timezone)

    def _to_utc(self, local_times: np.ndarray) -> np.ndarray:
        """Return the first timestamp whose local time equals each of `local_times`, or follows it across a DST gap."""
        if not self.timezone or self.timestamp_kind != TimestampKind.ZONED:
            return local_times
        earliest = convert_local_to_utc(local_times, self.timezone, "earliest")
        latest = convert_local_to_utc(local_times, self.timezone, "latest")
        return np.where(self._to_local(earliest) == local_times, earliest, latest)


def _find_last_inlier_time(event_times: np.ndarray) -> int:
    """Return the last event time before any sparse tail of outliers, such as scheduled payments or mistyped dates.

    The tail is compared with the reference days: the last days with events that precede it. It must have a far lower
    event rate, and must be several times as long as their longest gap.
    """
    last_time = int(event_times.max())
    if len(event_times) < _MIN_EVENTS_FOR_OUTLIER_DETECTION:
        return last_time
    days, counts = np.unique(event_times // MICROSECONDS_PER_DAY, return_counts=True)
    tail_counts = len(event_times) - counts.cumsum()
    tail_spans = days[-1] - days
    first_candidate = int((tail_counts <= _MAX_OUTLIER_FRACTION * len(event_times)).argmax())
    reference = slice(max(0, first_candidate + 1 - _MAX_REFERENCE_DAYS), first_candidate + 1)
    reference_days = days[reference]
    daily_rate = counts[reference].sum() / (np.ptp(reference_days) + 1)
    deficits = _MAX_OUTLIER_RATE_RATIO * daily_rate * tail_spans - tail_counts
    last_inlier = first_candidate + int(deficits[first_candidate:].argmax())

    min_span = _OUTLIER_GAP_MULTIPLE * np.diff(reference_days).max(initial=0)
    if len(reference_days) < _MIN_REFERENCE_DAYS:
        min_span = max(min_span, _MIN_OUTLIER_SPAN_DAYS)
    if tail_spans[last_inlier] <= min_span:
        return last_time
    return int(event_times[event_times < (days[last_inlier] + 1) * MICROSECONDS_PER_DAY].max())


def _to_month_indices(local_times: np.ndarray) -> np.ndarray:
    """Return the number of full months since January 1970."""
    return local_times.astype("datetime64[us]").astype("datetime64[M]").astype(np.int64)


def _to_month_starts(month_indices: np.ndarray) -> np.ndarray:
    return month_indices.astype("datetime64[M]").astype("datetime64[us]").astype(np.int64)
