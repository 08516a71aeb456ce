"""Timestamp units, time zone conversion and time precision.

A timestamp is an int64 count of microseconds since 1970-01-01 UTC. A local time has the same unit, without a zone.
"""

from datetime import datetime, timedelta
from enum import IntEnum
from functools import cache
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from autorisk.errors import InputError

MICROSECONDS_PER_SECOND = 1_000_000
MICROSECONDS_PER_HOUR = 3600 * MICROSECONDS_PER_SECOND
MICROSECONDS_PER_DAY = 24 * MICROSECONDS_PER_HOUR
MAX_TIMESTAMP = 2**62  # After every event, and far enough from the int64 limit for arithmetic not to overflow.
MIN_TIMESTAMP = -MAX_TIMESTAMP
NEVER = MIN_TIMESTAMP  # The plugin API's name for the time of an event in a source without times.

# Approximately the range of `datetime`, which ends with the year 9999.
_MIN_FORMATTED_TIMESTAMP = -700_000 * MICROSECONDS_PER_DAY
_MAX_FORMATTED_TIMESTAMP = 2_932_897 * MICROSECONDS_PER_DAY

type AmbiguousTimePolicy = Literal["earliest", "latest"]
"""Which timestamp to use for a time that has several interpretations."""


class TimePrecision(IntEnum):
    """The resolution of a time value in the input. The event store holds these values."""

    EXACT = 0
    MIDNIGHT = 1  # Possibly a date that was padded with 00:00:00.
    DATE = 2
    HOUR = 3
    MONTH = 4
    YEAR = 5
    UTC_MIDNIGHT = 6  # In a table with another time zone, so possibly a local date.
    PADDED_DATE = 7  # A date that was padded with another local time than midnight, such as noon.
    SHIFTED_DATE = 8  # A date whose day may start at this time, such as a local midnight that was converted to UTC.


_NUMPY_UNITS: dict[TimePrecision, Literal["D", "M", "Y"]] = {
    TimePrecision.MIDNIGHT: "D",
    TimePrecision.DATE: "D",
    TimePrecision.PADDED_DATE: "D",
    TimePrecision.MONTH: "M",
    TimePrecision.YEAR: "Y",
}


def format_timestamp(timestamp: int | None) -> str | None:
    """Format `timestamp` in ISO 8601, or as seconds if it is outside the range of `datetime`, as a counter can be."""
    if timestamp is None:
        return None
    if not _MIN_FORMATTED_TIMESTAMP < timestamp < _MAX_FORMATTED_TIMESTAMP:
        return str(timestamp / 1e6)
    return (datetime(1970, 1, 1) + timedelta(microseconds=int(timestamp))).isoformat() + "Z"


@cache
def get_arrow_timezone(timezone: str) -> str:
    """Return the name to pass to Arrow for `timezone`.

    Arrow reads only the system's time zone database. UTC is returned as an offset, which needs no database.

    Raises:
        InputError: If the system has no rules for `timezone`.
    """
    if timezone in ("UTC", "Etc/UTC"):
        return "+00:00"
    try:
        pc.local_timestamp(pa.array([0], pa.timestamp("us", timezone)))
    except pa.ArrowInvalid:
        hint = "install the system's package tzdata"
        raise InputError(f"timezone: this machine has no rules for {timezone}; {hint}") from None
    return timezone


def convert_local_to_utc(local_times: np.ndarray, timezone: str, ambiguous: AmbiguousTimePolicy) -> np.ndarray:
    """Convert `local_times` to timestamps. `ambiguous` resolves times that a DST transition repeats or skips."""
    naive_times = pa.array(local_times, pa.timestamp("us"))
    zoned_times = pc.assume_timezone(
        naive_times, get_arrow_timezone(timezone), ambiguous=ambiguous, nonexistent=ambiguous
    )
    return zoned_times.cast(pa.int64()).to_numpy()


def convert_utc_to_local(timestamps: np.ndarray, timezone: str) -> np.ndarray:
    """Convert `timestamps` to local times in `timezone`."""
    zoned_times = pa.array(timestamps, pa.timestamp("us", get_arrow_timezone(timezone)))
    return pc.local_timestamp(zoned_times).cast(pa.int64()).to_numpy()


def compute_known_times(timestamps: np.ndarray, precisions: np.ndarray, timezone: str | None) -> np.ndarray:
    """Round each timestamp up to the last microsecond of the period that it denotes.

    An event with only a date may have happened at any time of that day, so it is visible only to later cutoffs.

    Args:
        timestamps: The start of each period, or any time of the day for `PADDED_DATE`, shape [row_count].
        precisions: `TimePrecision` values, shape [row_count].
        timezone: The zone that defines days, months and years. None means UTC.
    """
    known_times = timestamps.copy()
    known_times[precisions == TimePrecision.HOUR] += MICROSECONDS_PER_HOUR - 1
    known_times[precisions == TimePrecision.SHIFTED_DATE] += MICROSECONDS_PER_DAY - 1
    if timezone:
        mask = precisions == TimePrecision.UTC_MIDNIGHT
        if mask.any():
            next_midnights = timestamps[mask] + MICROSECONDS_PER_DAY
            local_next_midnights = convert_local_to_utc(next_midnights, timezone, "latest")
            known_times[mask] = np.maximum(next_midnights, local_next_midnights) - 1
    for precision, unit in _NUMPY_UNITS.items():
        mask = precisions == precision
        if not mask.any():
            continue
        # The end is computed in local time, because a day with a DST transition is not 24 hours long.
        starts = convert_utc_to_local(timestamps[mask], timezone) if timezone else timestamps[mask]
        periods = starts.astype("datetime64[us]").astype(f"datetime64[{unit}]")
        next_periods = periods + np.timedelta64(1, unit)
        ends = starts + (next_periods.astype("datetime64[us]") - periods).astype(np.int64)
        if precision == TimePrecision.PADDED_DATE:
            ends -= starts % MICROSECONDS_PER_DAY
        if timezone:
            ends = convert_local_to_utc(ends, timezone, "latest")
        known_times[mask] = ends - 1
    return known_times
