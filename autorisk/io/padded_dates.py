"""Detection of dates that were padded with a constant clock time, such as noon or a local midnight exported in UTC.

Read as exact times, they would make the events of an entire day visible before that day has ended.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from autorisk.clock import MICROSECONDS_PER_DAY, MICROSECONDS_PER_HOUR, MICROSECONDS_PER_SECOND, TimePrecision
from autorisk.io.parsing.arrays import to_numpy_filled

# One of these is required, since fewer times may share their clock time by chance.
_MIN_DATE_COUNT = 3
_MIN_USER_COUNT = 20
_DAYLIGHT_SAVING_SHIFTS = (0, MICROSECONDS_PER_HOUR, MICROSECONDS_PER_DAY - MICROSECONDS_PER_HOUR)
# A naive clock time in this range is local, since it is the UTC time of midnight only in the Pacific.
_MIN_LOCAL_CLOCK = 9 * MICROSECONDS_PER_HOUR
_MAX_LOCAL_CLOCK = 12 * MICROSECONDS_PER_HOUR
_MINUTE = 60 * MICROSECONDS_PER_SECOND
_UTC_OFFSET_STEP = 15 * _MINUTE


def infer_padding_clock(events: pa.Table, time_column: str) -> int | None:
    """Return the clock time that all exact times share, apart from a daylight saving hour, or None.

    The result is in microseconds since midnight. It is None for 23:59 in any time zone, which already ends its day.

    Args:
        events: Output of `EventReader`.
        time_column: `time` or `known_at`.
    """
    is_exact = pc.equal(events[f"{time_column}_precision"], TimePrecision.EXACT)
    exact_events = events.select(["user", time_column]).filter(is_exact).drop_null()
    times = exact_events[time_column].to_numpy()
    clocks = times % MICROSECONDS_PER_DAY
    if not len(times) or not _match_clock(times, clocks[0]).all() or len(np.unique(clocks)) > 2:
        return None
    date_count = len(np.unique(times // MICROSECONDS_PER_DAY))
    if date_count < _MIN_DATE_COUNT and pc.count_distinct(exact_events["user"]).as_py() < _MIN_USER_COUNT:
        return None
    is_end_of_day = clocks[0] % _UTC_OFFSET_STEP >= _UTC_OFFSET_STEP - _MINUTE
    return None if is_end_of_day else int(clocks.min())


def mark_padded_dates(
    events: pa.RecordBatch, time_column: str, padding_clock: int, has_timezone: bool, is_naive: bool
) -> pa.RecordBatch:
    """Give the precision of a date to the times at `padding_clock`, or a daylight saving hour from it.

    Args:
        events: Output of `EventReader`.
        time_column: `time` or `known_at`.
        padding_clock: The result of `infer_padding_clock` for the training data.
        has_timezone: Whether the source has a `timezone`, which defines its calendar days.
        is_naive: Whether the times have no UTC offset.
    """
    column = f"{time_column}_precision"
    precisions = events[column].to_numpy()
    is_padded = (precisions == TimePrecision.EXACT) & _match_clock(
        to_numpy_filled(events[time_column], 0), padding_clock
    )
    is_local = has_timezone or (is_naive and _MIN_LOCAL_CLOCK <= padding_clock <= _MAX_LOCAL_CLOCK)
    precision = TimePrecision.PADDED_DATE if is_local else TimePrecision.SHIFTED_DATE
    marked_precisions = pa.array(np.where(is_padded, precision, precisions), pa.int8())
    return events.set_column(events.schema.get_field_index(column), column, marked_precisions)


def _match_clock(times: np.ndarray, clock: int) -> np.ndarray:
    return np.isin((times - clock) % MICROSECONDS_PER_DAY, _DAYLIGHT_SAVING_SHIFTS)
