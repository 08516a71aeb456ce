"""Parsing of datetime strings, in an inferred format or with a `strptime` pattern."""

import re
from collections import Counter
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
lazy import pandas as pd

from autorisk.clock import TimePrecision
from autorisk.io.parsing.arrays import has_match, to_numpy_filled, to_numpy_mask
from autorisk.io.parsing.casting import map_distinct, to_category, to_string
from autorisk.io.parsing.date_normalization import normalize_datetime_strings, translate_month_names
from autorisk.io.parsing.errors import ParseError, raise_if_invalid
from autorisk.io.parsing.format_inference import ColumnScanner, FormatInference

# `date1`, `date2` and `date3` are the year, month and day in an order that is inferred for each column.
_DATETIME_PATTERN = (
    r"^(?P<date1>\d{1,4})[-/.] ?(?P<date2>\d{1,2})[-/.] ?(?P<date3>\d{1,4})"
    r"(?:(?:t|,?\s+|:)(?P<hour>\d{1,2}):(?P<minute>\d\d)(?::(?P<second>\d\d)(?:[.,](?P<fraction>\d+))?)?"
    r"\pZ*(?P<meridiem>[ap]m)?\s*(?P<utc_designator>z|utc|gmt)?"
    r"(?:(?P<offset_sign>[-+])(?P<offset_hours>\d\d?):?(?P<offset_minutes>\d\d)?)?)?$"
)
_INVALID_DATETIME_MESSAGE = "which is not a time; correct it, or set `time_format`, such as '%d/%m/%Y %H:%M'"
_MICROSECONDS_PER_MINUTE = 60_000_000

# Indexed by the length of an ISO 8601 string, clipped to the last entry.
_PRECISION_BY_ISO_LENGTH = np.full(15, TimePrecision.EXACT, np.int8)
_PRECISION_BY_ISO_LENGTH[len("2024-07-01")] = TimePrecision.DATE
_PRECISION_BY_ISO_LENGTH[len("2024-07-01T09")] = TimePrecision.HOUR

_COMPOSITE_DIRECTIVES = {"%c": "%a %b %d %H:%M:%S %Y", "%x": "%m/%d/%y", "%X": "%H:%M:%S"}
# The `strptime` directives that determine each unit, from the coarsest unit to the finest.
_DIRECTIVES_BY_UNIT = {"year": "YyG", "month": "mbBjUWV", "day": "djUWV", "hour": "HI", "minute": "M", "second": "S"}
_PRECISION_BY_UNIT = {
    "year": TimePrecision.YEAR,
    "month": TimePrecision.MONTH,
    "day": TimePrecision.DATE,
    "hour": TimePrecision.HOUR,
}


class _Dates(NamedTuple):
    year: np.ndarray
    month: np.ndarray
    day: np.ndarray


class _DatetimeMatches:
    """The groups that `_DATETIME_PATTERN` captures in each string. An absent group is the empty string."""

    def __init__(self, strings: pa.Array) -> None:
        self._groups = pc.extract_regex(normalize_datetime_strings(strings), _DATETIME_PATTERN)
        self.is_match = to_numpy_mask(self._groups.is_valid())

    def get_lengths(self, group: str) -> np.ndarray:
        return pc.binary_length(self._get_strings(group)).to_numpy()

    def get_integers(self, group: str) -> np.ndarray:
        """Return the group as int64, with 0 where it is absent."""
        return pc.utf8_lpad(self._get_strings(group), 1, "0").cast(pa.int64()).to_numpy()

    def get_microseconds(self) -> np.ndarray:
        """Return the fraction of the second, truncated to microseconds."""
        padded_fractions = pc.utf8_rpad(self._get_strings("fraction"), 6, "0")
        return pc.utf8_slice_codeunits(padded_fractions, 0, 6).cast(pa.int64()).to_numpy()

    def is_equal(self, group: str, expected: str) -> np.ndarray:
        return to_numpy_mask(pc.equal(self._get_strings(group), expected))

    def _get_strings(self, group: str) -> pa.Array:
        return pc.struct_field(self._groups, group).fill_null("")


class DatetimeParser:
    """Parses the batches of one column of strings to wall-clock times.

    Attributes:
        format_inference: Whether the day precedes the month in dates that end with the year.
    """

    def __init__(self, scan_column: ColumnScanner, time_format: str | None) -> None:
        """Initialize the parser.

        Args:
            scan_column: Reads the entire column, if a batch does not determine the order of day and month.
            time_format: A `strptime` pattern, or None to infer the format.
        """
        self._time_format = time_format
        self.format_inference = FormatInference(_detect_day_first, scan_column)

    def parse(self, strings: pa.Array) -> pa.RecordBatch:
        """Return the columns of `create_wall_time_batch`. A malformed or ambiguous string raises `ParseError`."""
        time_format = self._time_format
        if time_format:
            return map_distinct(lambda distinct: self._parse_with_format(distinct, time_format), strings)
        try:
            wall_times = strings.cast(pa.timestamp("us")).view(pa.int64())
        except pa.ArrowInvalid:  # Not all strings are ISO 8601 without an offset.
            return map_distinct(self._parse_without_format, strings)
        precision = _PRECISION_BY_ISO_LENGTH.take(to_numpy_filled(pc.binary_length(strings), 0), mode="clip")
        return create_wall_time_batch(wall_times, None, precision)

    def _parse_with_format(self, strings: pa.Array, time_format: str) -> pa.RecordBatch:
        precision = _get_format_precision(time_format)
        wall_times = _parse_with_strptime(strings, time_format)
        if wall_times.null_count == len(strings) and pc.all(pc.match_substring_regex(strings, r"^\d{4}-")).as_py():
            # `time_format` applies to the entire table, which may also have an ISO 8601 column.
            return self._parse_without_format(strings)
        if wall_times.null_count > strings.null_count and "%b" in time_format.lower():
            translated_times = _parse_with_strptime(translate_month_names(strings), time_format.replace("%B", "%b"))
            wall_times = pc.coalesce(wall_times, translated_times)
        is_unparsed = to_numpy_mask(wall_times.is_null()) & to_numpy_mask(strings.is_valid())
        message = f"which does not match `time_format` {time_format!r}; correct one of them"
        raise_if_invalid(is_unparsed, strings, message)
        utc_offsets = np.zeros(len(strings), np.int64) if _has_zone_directive(time_format) else None
        return create_wall_time_batch(wall_times, utc_offsets, np.full(len(strings), precision))

    def _parse_without_format(self, strings: pa.Array) -> pa.RecordBatch:
        matches = _DatetimeMatches(strings)
        is_present = to_numpy_mask(strings.is_valid())
        raise_if_invalid(is_present & ~matches.is_match, strings, _INVALID_DATETIME_MESSAGE)
        year, month, day = self._resolve_date_order(matches, is_present, strings)
        hour = matches.get_integers("hour")
        minute = matches.get_integers("minute")
        second = matches.get_integers("second")
        has_meridiem = matches.get_lengths("meridiem") > 0

        epoch_months = ((year - 1970) * 12 + month - 1).astype("datetime64[M]")
        epoch_days = epoch_months.astype("datetime64[D]") + (day - 1)
        is_invalid_date = (month < 1) | (month > 12) | (epoch_days.astype("datetime64[M]") != epoch_months)
        is_invalid_time = (hour > np.where(has_meridiem, 12, 23)) | (minute > 59) | (second > 60)
        raise_if_invalid(is_present & (is_invalid_date | is_invalid_time), strings, _INVALID_DATETIME_MESSAGE)

        hour = np.where(has_meridiem, hour % 12 + 12 * matches.is_equal("meridiem", "pm"), hour)
        epoch_minutes = (epoch_days.astype(np.int64) * 24 + hour) * 60 + minute
        wall_times = epoch_minutes * _MICROSECONDS_PER_MINUTE + second * 1_000_000 + matches.get_microseconds()
        offset_minutes = matches.get_integers("offset_hours") * 60 + matches.get_integers("offset_minutes")
        offset_signs = np.where(matches.is_equal("offset_sign", "-"), -1, 1)
        has_offset = matches.get_lengths("utc_designator") + matches.get_lengths("offset_sign") > 0
        return create_wall_time_batch(
            pa.array(wall_times, mask=~is_present),
            pa.array(offset_minutes * offset_signs * _MICROSECONDS_PER_MINUTE, mask=~has_offset),
            np.where(matches.get_lengths("hour") == 0, TimePrecision.DATE, TimePrecision.EXACT),
        )

    def _resolve_date_order(self, matches: _DatetimeMatches, is_present: np.ndarray, strings: pa.Array) -> _Dates:
        first, second, third = map(matches.get_integers, ("date1", "date2", "date3"))
        is_year_last = is_present & (matches.get_lengths("date1") != 4)
        has_short_year = is_year_last & (matches.get_lengths("date3") != 4)
        raise_if_invalid(has_short_year, strings, "with no four-digit year; set `time_format`, such as '%d/%m/%y'")
        depends_on_order = is_year_last & (first != second)
        is_day_first = self.format_inference.infer_value(strings, is_required=depends_on_order.any())
        hint = "set `time_format`, such as '%d/%m/%Y' or '%m/%d/%Y'"
        if self.format_inference.contradicts_default:
            is_ambiguous = depends_on_order & (first <= 12) & (second <= 12)
            message = f"in a column with another order of day and month than in training; {hint}"
            raise_if_invalid(is_ambiguous, strings, message)
        if is_day_first is None:
            raise_if_invalid(depends_on_order, strings, f"which may be day or month first; {hint}")
        return _Dates(
            year=np.where(is_year_last, third, first),
            month=np.where(is_year_last & (not is_day_first), first, second),
            day=np.where(is_year_last, first if is_day_first else second, third),
        )


def create_wall_time_batch(
    wall_times: pa.Array, utc_offsets: pa.Array | np.ndarray | None, precision: np.ndarray
) -> pa.RecordBatch:
    """Combine times, before time zone conversion, into the columns `wall_time`, `utc_offset` and `precision`.

    Args:
        wall_times: Microseconds since 1970 on the local clock, int64, shape [row_count].
        utc_offsets: Microseconds ahead of UTC, int64, null for a naive time. None if all times are naive.
        precision: The `TimePrecision` of each time, shape [row_count].
    """
    if utc_offsets is None:
        utc_offsets = pa.nulls(len(wall_times), pa.int64())
    return pa.record_batch({"wall_time": wall_times, "utc_offset": utc_offsets, "precision": precision.astype(np.int8)})


def combine_datetime_columns(dates: pa.Array, times: pa.Array, zones: pa.Array | None = None) -> pa.Array:
    """Join dates, times of day and optional zones into datetime strings. A row without a time gives only its date."""
    if pa.types.is_timestamp(dates.type):
        dates = dates.cast(pa.date32(), safe=False)
    if pa.types.is_timestamp(times.type):
        times = times.cast(pa.time64("us"), safe=False)
    date_strings = pc.replace_substring_regex(to_category(dates), r"[ T]00:00(?::00(?:\.0+)?)?$", "")
    time_strings = to_category(times)
    if has_match(time_strings, r"^\d{5,6}$"):  # Stored as an integer, 072827 has lost its leading zero.
        time_strings = pc.if_else(pc.utf8_is_digit(time_strings), pc.utf8_lpad(time_strings, 6, "0"), time_strings)
    time_strings = pc.replace_substring_regex(time_strings, r"(:\d\d)\.0+$", r"\1")
    if zones is not None:
        time_strings = pc.coalesce(pc.binary_join_element_wise(time_strings, to_string(zones), " "), time_strings)
    return pc.coalesce(pc.binary_join_element_wise(date_strings, time_strings, " "), date_strings)


def _get_format_precision(time_format: str) -> TimePrecision:
    """Validate a `strptime` pattern, and return the precision of its finest unit.

    Every coarser unit is required, because `strptime` would fill it with its minimum and date the event too early.
    """
    expanded_format = re.sub("%.", lambda match: _COMPOSITE_DIRECTIVES.get(match[0], match[0]), time_format)
    directive_counts = Counter(re.findall("%(.)", expanded_format))
    directives = set(directive_counts)
    repeated_directives = [letter for letter, count in directive_counts.items() if count > 1 and letter != "%"]
    units = [unit for unit, letters in _DIRECTIVES_BY_UNIT.items() if directives.intersection(letters)]
    required_units = list(_DIRECTIVES_BY_UNIT)[: max(1, len(units))]
    missing_units = [unit for unit in required_units if unit not in units]
    if repeated_directives:
        reason = f"has %{repeated_directives[0]} twice; %m is the month and %M the minute"
    elif missing_units:
        unit = missing_units[0]
        reason = (
            f"has no {unit} (%{_DIRECTIVES_BY_UNIT[unit][0]}), so times would be read too early; the data needs one"
        )
    elif ("I" in directives) != ("p" in directives):
        reason = "would lose the afternoon; write %I with %p, or %H without it"
    elif directives.intersection("UWV") and directives.isdisjoint("aAuw"):
        reason = "has a week without its day; add %u or %a"
    else:
        return _PRECISION_BY_UNIT.get(units[-1], TimePrecision.EXACT)
    raise ParseError(0, f"cannot be read, as `time_format` {time_format!r} {reason}")


def _has_zone_directive(time_format: str) -> bool:
    return "%z" in time_format.lower()


def _parse_with_strptime(strings: pa.Array, time_format: str) -> pa.Array:
    """Return int64 microseconds since 1970, in UTC if the format has a zone, and null where it does not match."""
    try:
        datetimes = pd.to_datetime(
            strings.to_pandas(), format=time_format, errors="coerce", utc=_has_zone_directive(time_format)
        )
    except (ValueError, re.error) as error:
        raise ParseError(0, f"cannot be read with `time_format` ({error}); correct the format") from None
    return pa.array(datetimes).cast(pa.timestamp("us"), safe=False).cast(pa.int64())


def _detect_day_first(strings: pa.Array) -> bool | None:
    """Return whether the day precedes the month in the first string that has an unambiguous order, or None."""
    matches = _DatetimeMatches(strings)
    first_exceeds_12 = matches.get_integers("date1") > 12
    second_exceeds_12 = matches.get_integers("date2") > 12
    is_unambiguous = (matches.get_lengths("date1") < 4) & (first_exceeds_12 != second_exceeds_12)
    return bool(first_exceeds_12[is_unambiguous.argmax()]) if is_unambiguous.any() else None
