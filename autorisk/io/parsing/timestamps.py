"""Conversion of strings, numbers and temporal types to microseconds since 1970."""

import re
from enum import StrEnum

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from autorisk.clock import (
    MICROSECONDS_PER_DAY,
    AmbiguousTimePolicy,
    TimePrecision,
    convert_local_to_utc,
    convert_utc_to_local,
    get_arrow_timezone,
)
from autorisk.io.parsing.arrays import is_string_array, to_numpy_filled, to_numpy_mask
from autorisk.io.parsing.casting import to_category
from autorisk.io.parsing.dates import DatetimeParser, create_wall_time_batch
from autorisk.io.parsing.errors import ParseError, raise_if_invalid
from autorisk.io.parsing.format_inference import ColumnScanner

_MICROSECONDS_PER_EPOCH_UNIT = {"epoch_s": 1e6, "epoch_ms": 1e3, "epoch_us": 1.0, "epoch_ns": 1e-3}
_NUMERIC_FORMATS = (*_MICROSECONDS_PER_EPOCH_UNIT, "spreadsheet", "counter")
_MIN_EPOCH_SECONDS = 1e8  # 1973. Smaller numbers are taken to have another origin.
_MAX_COUNTER_VALUE = 4e12  # Counters are stored in millionths, and must stay below 2**62.
_MIN_SPREADSHEET_DAY = 20_000  # 1954
_MAX_SPREADSHEET_DAY = 60_000  # 2064
_SPREADSHEET_UNIX_EPOCH_DAY = 25_569
_MIN_VALID_TIMESTAMP = -354_285 * MICROSECONDS_PER_DAY  # The start of the year 1000.
_MAX_VALID_TIMESTAMP = 2_932_897 * MICROSECONDS_PER_DAY  # The end of the year 9999.
_COMPACT_DATE_SAMPLE_SIZE = 1000
_COMPACT_DATE_PATTERN = r"^(?:19|20)\d\d(?:0[1-9]|1[0-2])(?:0[1-9]|[12]\d|3[01])(?:[012]\d(?:[0-5]\d){1,2})?$"
_NUMBER_PATTERN = re.compile(r"-?\d+(\.\d*)?([eE]\+?\d+)?", re.ASCII)
_ISO_INTERVAL_PATTERN = r"^(\d{4}-\d\d-\d\d[^/]*)/(\d{4}-\d\d-\d\d[^/]*)$"


class TimestampKind(StrEnum):
    """Whether timestamps are timezone-aware, naive, or counted from an arbitrary origin. Kinds are not comparable."""

    ZONED = "zoned"
    NAIVE = "naive"
    COUNTER = "counter"

    @property
    def description(self) -> str:
        """A plural noun phrase for messages."""
        return _TIMESTAMP_KIND_DESCRIPTIONS[self]


_TIMESTAMP_KIND_DESCRIPTIONS = {
    TimestampKind.ZONED: "times with a zone",
    TimestampKind.NAIVE: "times without a zone",
    TimestampKind.COUNTER: "plain numbers",
}


class TimestampParser:
    """Parses the batches of one column to timestamps, and validates that all are of one `TimestampKind`.

    Attributes:
        format_inference: Whether the day precedes the month in dates that end with the year.
        timestamp_kind: The kind of the values parsed so far, or None if all were null.
        expects_counter: Whether small numbers are known to be counters, as they were in training.
        zero_is_missing: Whether 0 is null unless it is a counter. Android, for one, writes 0 for an unknown time.
    """

    def __init__(
        self, scan_column: ColumnScanner, time_format: str | None, timezone: str | None, ambiguous: AmbiguousTimePolicy
    ) -> None:
        """Initialize the parser.

        Args:
            scan_column: Reads the entire column, if a batch does not determine the order of day and month.
            time_format: A `strptime` pattern, `epoch_s`, `epoch_ms`, `epoch_us`, `epoch_ns`, `spreadsheet` or
                `counter`. None infers the format.
            timezone: The IANA time zone of values without a UTC offset. None leaves them naive.
            ambiguous: Whether to take the earliest or the latest instant of an interval, and of a local time that a
                daylight saving transition repeats or skips.
        """
        self._time_format = time_format
        self._strptime_format = None if time_format in _NUMERIC_FORMATS else time_format
        self._timezone = timezone
        self._ambiguous = ambiguous
        self._datetime_parser = DatetimeParser(scan_column, self._strptime_format)
        self.format_inference = self._datetime_parser.format_inference
        self.timestamp_kind: TimestampKind | None = None
        self.expects_counter = False
        self.zero_is_missing = False

    def parse(self, values: pa.Array) -> pa.RecordBatch:
        """Convert a batch, as `normalize_array` returns it.

        Returns:
            The columns `instant` (int64 microseconds since 1970, null where `values` is) and `precision` (int8
            `TimePrecision`).

        Raises:
            ParseError: If a value is malformed, ambiguous, out of range, or of another kind than the previous ones.
        """
        is_present = to_numpy_mask(values.is_valid())
        if not is_present.any():
            return _create_timestamp_batch(np.zeros(len(values), np.int64), is_present, np.zeros(len(values), np.int8))
        if pa.types.is_temporal(values.type):
            return self._localize(_convert_temporal(values), values)
        if pa.types.is_nested(values.type) or pa.types.is_boolean(values.type):
            raise ParseError(0, f"holds {values.type}, which is not a time; name another column")
        if is_string_array(values) and re.match(_ISO_INTERVAL_PATTERN, values[int(is_present.argmax())].as_py()):
            bound_group = r"\1" if self._ambiguous == "earliest" else r"\2"
            values = pc.replace_substring_regex(values, _ISO_INTERVAL_PATTERN, bound_group)
        if self._strptime_format:
            return self._localize(self._datetime_parser.parse(to_category(values)), values)
        numbers = _try_cast_to_numbers(values)
        if numbers is None:
            return self._localize(self._datetime_parser.parse(values), values)
        if self.zero_is_missing and not self._may_be_counter(numbers):
            is_zero = pc.equal(numbers, 0)
            if is_zero.true_count:
                return self.parse(pc.if_else(is_zero, None, values))
        if not self._time_format and not self.expects_counter and _are_compact_dates(numbers):
            return self._localize(self._datetime_parser.parse(to_category(numbers)), values)
        return self._parse_numbers(numbers.fill_null(0).to_numpy(), is_present, values)

    def _may_be_counter(self, numbers: pa.Array) -> bool:
        if self._time_format:
            return self._time_format == "counter"
        if self.expects_counter or self.timestamp_kind:
            return self.expects_counter or self.timestamp_kind == TimestampKind.COUNTER
        nonzero_numbers = numbers.filter(pc.not_equal(numbers, 0))
        if not len(nonzero_numbers) or _are_compact_dates(nonzero_numbers):
            return False
        return pc.max(pc.abs(nonzero_numbers)).as_py() < _MIN_EPOCH_SECONDS

    def _parse_numbers(self, numbers: np.ndarray, is_present: np.ndarray, values: pa.Array) -> pa.RecordBatch:
        """Convert spreadsheet serial dates, counters or Unix times. `values` are the raw values, for errors."""
        magnitudes = np.abs(numbers.astype(np.float64))
        raise_if_invalid(~np.isfinite(magnitudes), values, "which is not a time; correct it")
        precision = np.full(len(values), TimePrecision.EXACT, np.int8)
        if self._time_format == "spreadsheet":
            seconds = np.round((numbers - _SPREADSHEET_UNIX_EPOCH_DAY) * 86_400).astype(np.int64)
            wall_times = pa.array(seconds * 1_000_000, mask=~is_present)
            return self._localize(create_wall_time_batch(wall_times, None, precision), values)
        if self._time_format == "counter" or (not self._time_format and magnitudes.max() < _MIN_EPOCH_SECONDS):
            self._validate_counters(magnitudes, is_present, values)
            return _create_timestamp_batch(np.round(numbers * 1_000_000).astype(np.int64), is_present, precision)
        microseconds = self._convert_unix_times(numbers, magnitudes, is_present, values)
        utc_offsets = np.zeros(len(values), np.int64)
        wall_times = pa.array(microseconds, mask=~is_present)
        return self._localize(create_wall_time_batch(wall_times, utc_offsets, precision), values)

    def _validate_counters(self, magnitudes: np.ndarray, is_present: np.ndarray, values: pa.Array) -> None:
        if (
            not self._time_format
            and not self.expects_counter
            and magnitudes[is_present].min() > _MIN_SPREADSHEET_DAY
            and magnitudes.max() < _MAX_SPREADSHEET_DAY
        ):
            message = "which may be a spreadsheet's day; set `time_format` to spreadsheet or counter"
            raise_if_invalid(is_present, values, message)
        message = "too large for a counter; set `time_format` to epoch_ms, epoch_us or epoch_ns"
        raise_if_invalid(magnitudes > _MAX_COUNTER_VALUE, values, message)
        self._record_timestamp_kind(TimestampKind.COUNTER, is_present, values)

    def _convert_unix_times(
        self, numbers: np.ndarray, magnitudes: np.ndarray, is_present: np.ndarray, values: pa.Array
    ) -> np.ndarray:
        """Return int64 microseconds. Without `time_format`, each number's unit is inferred from its magnitude."""
        microseconds_per_unit: float | np.ndarray
        if self._time_format:
            microseconds_per_unit = _MICROSECONDS_PER_EPOCH_UNIT[self._time_format]
        else:
            message = "too small for an epoch time; correct it or set `time_format`"
            raise_if_invalid(is_present & (magnitudes < _MIN_EPOCH_SECONDS), values, message)
            conditions = [magnitudes < 1e11, magnitudes < 1e14, magnitudes < 1e17]
            microseconds_per_unit = np.select(conditions, [1e6, 1e3, 1], 1e-3)
        is_out_of_range = magnitudes * microseconds_per_unit > _MAX_VALID_TIMESTAMP
        raise_if_invalid(is_out_of_range, values, "which is past the year 9999; correct `time_format`")
        # Integer factors keep integer input exact beyond 2**53.
        scaled_numbers = np.round(numbers * np.maximum(microseconds_per_unit, 1).astype(np.int64))
        return np.where(microseconds_per_unit < 1, numbers // 1000, scaled_numbers).astype(np.int64)

    def _localize(self, wall_time_batch: pa.RecordBatch, values: pa.Array) -> pa.RecordBatch:
        """Convert wall-clock times to instants, by their UTC offset or else by the configured time zone."""
        is_present = to_numpy_mask(wall_time_batch["wall_time"].is_valid())
        is_zoned = to_numpy_mask(wall_time_batch["utc_offset"].is_valid())
        wall_times = to_numpy_filled(wall_time_batch["wall_time"], 0)
        is_out_of_range = (wall_times < _MIN_VALID_TIMESTAMP) | (wall_times > _MAX_VALID_TIMESTAMP)
        raise_if_invalid(is_out_of_range, values, "which is not a plausible time")
        instants = wall_times - to_numpy_filled(wall_time_batch["utc_offset"], 0) if is_zoned.any() else wall_times
        if self._timezone:
            instants = np.where(is_zoned, instants, convert_local_to_utc(wall_times, self._timezone, self._ambiguous))
            is_zoned = is_present
        self._record_timestamp_kind(TimestampKind.ZONED, is_present & is_zoned, values)
        self._record_timestamp_kind(TimestampKind.NAIVE, is_present & ~is_zoned, values)
        precision = self._adjust_precision(wall_time_batch, wall_times, instants)
        return _create_timestamp_batch(instants, is_present, precision)

    def _adjust_precision(
        self, wall_time_batch: pa.RecordBatch, wall_times: np.ndarray, instants: np.ndarray
    ) -> np.ndarray:
        """Return each time's int8 `TimePrecision`. Midnight is marked, since it may be a padded date."""
        precision = wall_time_batch["precision"].to_numpy()
        if self._ambiguous == "earliest":
            # The start of an hour is an exact time, and the start of a month or year is a date.
            precision = np.where(
                precision == TimePrecision.HOUR, TimePrecision.EXACT, np.minimum(precision, TimePrecision.DATE)
            )
        has_time_of_day = (precision == TimePrecision.EXACT) | (precision == TimePrecision.HOUR)
        is_wall_midnight = wall_times % MICROSECONDS_PER_DAY == 0
        is_midnight = is_wall_midnight
        if self._timezone:
            is_midnight = is_wall_midnight | (
                convert_utc_to_local(instants, self._timezone) % MICROSECONDS_PER_DAY == 0
            )
        precision = np.where(is_midnight & has_time_of_day, TimePrecision.MIDNIGHT, precision)
        if self._timezone and self._ambiguous == "latest":
            is_utc_midnight = to_numpy_mask(pc.equal(wall_time_batch["utc_offset"], 0)) & is_wall_midnight
            precision = np.where(is_utc_midnight & has_time_of_day, TimePrecision.UTC_MIDNIGHT, precision)
        return precision.astype(np.int8)

    def _record_timestamp_kind(self, timestamp_kind: TimestampKind, row_mask: np.ndarray, values: pa.Array) -> None:
        """Record the kind of the rows in `row_mask`, and raise if the column already has another."""
        if not row_mask.any():
            return
        self.timestamp_kind = self.timestamp_kind or timestamp_kind
        if self.timestamp_kind != timestamp_kind:
            setting = "time_format" if TimestampKind.COUNTER in (timestamp_kind, self.timestamp_kind) else "timezone"
            message = f"in a column that also has {self.timestamp_kind.description}; set `{setting}`"
            raise_if_invalid(row_mask, values, message)


def _create_timestamp_batch(instants: np.ndarray, is_present: np.ndarray, precision: np.ndarray) -> pa.RecordBatch:
    return pa.record_batch({"instant": pa.array(instants, mask=~is_present), "precision": precision})


def _convert_temporal(values: pa.Array) -> pa.RecordBatch:
    """Convert an Arrow date or timestamp array to the columns of `create_wall_time_batch`."""
    is_date = pa.types.is_date(values.type)
    if not is_date and not pa.types.is_timestamp(values.type):
        raise ParseError(0, f"holds {values.type}, which has no date; name a column of dates or timestamps")
    # A database's `infinity` would overflow to a plausible time.
    is_day_count = values.type == pa.date32()
    tick = (
        MICROSECONDS_PER_DAY
        if is_day_count
        else _MICROSECONDS_PER_EPOCH_UNIT[f"epoch_{getattr(values.type, 'unit', 'ms')}"]
    )
    ticks = to_numpy_filled(values.view(pa.int32() if is_day_count else pa.int64()), 0)
    is_out_of_range = np.abs(ticks.astype(np.float64)) * tick > _MAX_VALID_TIMESTAMP
    if is_out_of_range.any():
        message = "has an infinite time or one past the year 9999; correct it or leave it empty"
        raise ParseError(int(is_out_of_range.argmax()), message)
    timezone = None if is_date else values.type.tz
    timestamps = values.cast(pa.timestamp("us", timezone and get_arrow_timezone(timezone)), safe=False)
    wall_times = pc.local_timestamp(timestamps).cast(pa.int64())
    utc_offsets = pc.subtract(wall_times, timestamps.cast(pa.int64())) if timezone else None
    precision = np.full(len(values), TimePrecision.DATE if is_date else TimePrecision.EXACT)
    return create_wall_time_batch(wall_times, utc_offsets, precision)


def _try_cast_to_numbers(values: pa.Array) -> pa.Array | None:
    """Return `values` as int64 or float64, or None if they are datetime strings. At least one must be non-null."""
    if not is_string_array(values):
        fits_int64 = pa.types.is_integer(values.type) and pc.max(values).as_py() < 2**63
        return values.cast(pa.int64() if fits_int64 else pa.float64(), safe=False)
    first_values = values.drop_null()[:1]
    if not _NUMBER_PATTERN.fullmatch(first_values[0].as_py()):
        return None
    for number_type in (pa.int64(), pa.float64()):
        try:
            return values.cast(number_type)
        except pa.ArrowInvalid:
            continue
    if not _are_compact_dates(first_values):
        is_number = pc.match_substring_regex(values, r"^-?[\d.]+$")
        raise_if_invalid(pc.invert(is_number), values, "among epoch numbers; correct it")
    return None


def _are_compact_dates(numbers: pa.Array) -> bool:
    """Return whether at least half of the first numbers are dates such as 20240304.

    A majority rule lets one mistyped date raise an error, instead of turning the column into counters.
    """
    sample = to_category(numbers.drop_null()[:_COMPACT_DATE_SAMPLE_SIZE])
    return 2 * pc.match_substring_regex(sample, _COMPACT_DATE_PATTERN).true_count >= len(sample)
