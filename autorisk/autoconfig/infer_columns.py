"""Heuristic inference of a column's type from its name and values."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from autorisk.autoconfig import name_patterns
from autorisk.autoconfig.column_sample import ColumnSample, ColumnType
from autorisk.io.parsing import nested
from autorisk.io.parsing.amounts import AmountParser
from autorisk.io.parsing.casting import to_category
from autorisk.io.parsing.errors import AmbiguousDecimalError, ParseError
from autorisk.io.parsing.timestamps import TimestampKind, TimestampParser
from autorisk.utils.personal_data import is_person_column

_FORMATTED_DATE = (
    r"^(?:\pL{3,9},? )?(?:\d{4}[-/.年] ?\w{1,3}[-/.月] ?\d|\d\d?[-/.] ?\d\d?[-/.] ?(?:\d\d|\d{4})(?:$|[ T,:])"
    r"|\d\d?\.?[-/ ]?(?:de )?\pL{3,10}[-/ .,]*(?:de )?(?:\d\d|\d{4})(?:$|[ ,:])|\pL{3,9}\.? \d\d?,? \d{4})"
)
_COMPACT_DATE = r"^(?:19|20)\d\d(?:0[1-9]|1[0-2])(?:0[1-9]|[12]\d|3[01])(?:[T ]?[012]\d(?:[0-5]\d){1,2})?$"
_YEAR_MONTH = r"^(?:19[89]|20[0-4])\d[-/]?(?:0[1-9]|1[0-2])$"
_DATE_WITHOUT_YEAR = r"^[0-3]?\d[-/.][0-3]?\d\.?$"
_UNIX_TIME = r"^1\d{9}(?:\d{3}){0,3}(?:\.\d+)?$"  # 2001 to 2033.
_SPREADSHEET_DATE = r"^(?:3[6-9]|4\d)\d{3}(?:\.\d+)?$"  # 1998 to 2036.
_TIME_OF_DAY = r"(?i)^\d\d?:\d\d(?::\d\d(?:[.,]\d+)?)? ?(?:[ap]m)?$"
_COMPACT_TIME_OF_DAY = r"^(?:(?:[01]?\d|2[0-3])[0-5]\d[0-5]\d|\d{1,4})$"
_FORMATTED_NUMBER = r"^\D{0,5}\d[\d.,\pZ'’]*(?:[eE][-+]?\d+)?\D{0,7}$"
_AMOUNT_WITH_CENTS = r"^\D{0,5}\d[\d,' ]*[.,]\d\d?\D{0,7}$"
_ALPHANUMERIC_CODE = r"^\pL+[-_]?\d+$|^0\d+$"
_JSON_OBJECT = r'(?s)^\{".*\}$'
_NULL_PLACEHOLDER = r"(?i)^(?:[-–—./?]+|n/?a|nan|none|null|#n/a)$"

_MAX_INSPECTED_VALUES = 20_000
_MAX_CATEGORY_MEAN_BYTES = 12
_MAX_CATEGORY_CARDINALITY = 1000
_MAX_GRADE_CARDINALITY = 12
_MIN_ROWS_FOR_ROW_COUNTER = 20


def infer_column(name: str, chunks: list[pa.Array], point_is_decimal: bool) -> ColumnSample:
    """Infer the properties of a column.

    Args:
        name: The column name.
        chunks: The column's raw values in the first batches of its table.
        point_is_decimal: Whether `1.234` is a fraction if no other value determines the decimal mark.
    """
    null_count = sum(chunk.null_count for chunk in chunks)
    column = ColumnSample(name, ColumnType.UNUSABLE, pa.array([], pa.string()), null_count)
    try:
        column.is_list = any(
            nested.is_list_array(chunk) or nested.has_serialized_lists(chunk, is_free_text=False) for chunk in chunks
        )
        if column.is_list:
            chunks = [nested.flatten_lists(nested.parse_lists(chunk)) for chunk in chunks]
        strings = pa.chunked_array(map(to_category, chunks), pa.string())
    except ParseError, pa.ArrowException:
        column.warning = "holds no scalar values"
        return column
    column.distinct_values = pc.unique(strings).drop_null()
    if not column.cardinality:
        column.warning = "is empty"
        return column
    if not column.is_list:
        column.value_indices = pc.index_in(strings, column.distinct_values).fill_null(-1).to_numpy()

    values = _subsample_values(strings)
    column.is_id = _is_id_column(column, values)
    column.column_type = _infer_type(column, values)
    distinct_chunks = [pc.unique(chunk).drop_null() for chunk in chunks]
    if column.column_type is ColumnType.TIME:
        _try_parsing_times(column, distinct_chunks, values)
    elif column.column_type is ColumnType.AMOUNT:
        _try_parsing_amounts(column, distinct_chunks, values, point_is_decimal)
    elif _compute_match_rate(values, _JSON_OBJECT) > 0.5:
        column.column_type = ColumnType.UNUSABLE
        column.warning = "holds JSON objects"
    return column


def is_time_of_day_column(column: ColumnSample) -> bool:
    """Return whether the column holds only times of day: 19:10:09 or, if its name denotes a time, 191009."""
    if column.column_type is ColumnType.TIME and not column.matches_name(name_patterns.DATE):
        values = column.distinct_values
        return _compute_match_rate(values, _COMPACT_TIME_OF_DAY) == 1 and _compute_match_rate(values, r"^\d{6}$") > 0.2
    return column.column_type is ColumnType.TIME_OF_DAY


def has_time_of_day(column: ColumnSample) -> bool:
    """Return whether a time column includes a time of day other than midnight."""
    midnight_rate = _compute_match_rate(column.distinct_values, r"[ T]00:00:00")
    return _compute_match_rate(column.distinct_values, r"[ T:]\d\d?:\d\d|^\d{10}") > midnight_rate


def _subsample_values(strings: pa.ChunkedArray) -> pa.Array:
    """Return evenly spaced values, without nulls and placeholders for null."""
    strings = strings.drop_null()
    stride = 1 + len(strings) // _MAX_INSPECTED_VALUES
    values = strings.take(np.arange(0, len(strings), stride)).combine_chunks()
    return values.filter(pc.invert(pc.match_substring_regex(values, _NULL_PLACEHOLDER)))


def _is_id_column(column: ColumnSample, values: pa.Array) -> bool:
    if _compute_match_rate(values, _AMOUNT_WITH_CENTS) > 0.2:
        return False
    if column.matches_name(name_patterns.ID) or column.name.endswith("#"):
        return True
    if column.matches_name(name_patterns.AMOUNT, name_patterns.TIME):
        return False
    if is_person_column(column.name) and not column.matches_name(name_patterns.NUMERIC_ATTRIBUTE):
        return True
    if _compute_match_rate(values, r"^\+?\d+$") < 0.99 or _are_numeric_times(values):
        return False

    digit_counts = pc.binary_length(values).to_numpy()
    if digit_counts.min() >= 9 or _compute_match_rate(values, r"^0\d") >= 0.01:
        return True
    modal_digit_count = np.bincount(digit_counts).argmax()
    has_fixed_width = modal_digit_count >= 5 and np.mean(digit_counts == modal_digit_count) > 0.7
    resembles_amounts = _compute_match_rate(values, r"00$") > 0.3 or 5 * column.cardinality > len(values)
    if has_fixed_width and not resembles_amounts:
        return True
    return len(values) >= _MIN_ROWS_FOR_ROW_COUNTER and _is_row_counter(column)


def _is_row_counter(column: ColumnSample) -> bool:
    """Return whether the values are unique integers that are dense or ascending."""
    if not column.is_unique or _compute_match_rate(column.distinct_values, r"^\d{1,18}$") < 1:
        return False
    numbers = column.distinct_values.cast(pa.int64()).to_numpy()
    return bool(np.ptp(numbers) < 2 * len(numbers) or (np.diff(numbers) > 0).all())


def _infer_type(column: ColumnSample, values: pa.Array) -> ColumnType:
    has_duration_name = column.matches_name(name_patterns.DURATION)
    if _compute_match_rate(values, _TIME_OF_DAY) > 0.9 and not has_duration_name:
        return ColumnType.TIME_OF_DAY
    if _compute_match_rate(values, _FORMATTED_DATE) > 0.5:
        return ColumnType.TIME
    if column.is_id:
        return ColumnType.CATEGORY
    has_time_name = column.matches_name(name_patterns.TIME) and not has_duration_name
    if has_time_name and _compute_match_rate(values, r"\d") > 0.5 and not column.matches_name(name_patterns.ZONE):
        return ColumnType.TIME
    if _compute_match_rate(values, _COMPACT_DATE) > 0.95:
        return ColumnType.TIME
    if _are_numeric_times(values) and not column.matches_name(name_patterns.AMOUNT):
        return ColumnType.TIME
    if _is_amount_column(column, values):
        return ColumnType.AMOUNT
    if _is_text_column(column, values):
        return ColumnType.TEXT
    return ColumnType.CATEGORY


def _is_amount_column(column: ColumnSample, values: pa.Array) -> bool:
    if _compute_match_rate(values, _FORMATTED_NUMBER) <= 0.5:
        return False
    if column.matches_name(name_patterns.CATEGORY) and _compute_match_rate(values, r"\d[.,]\d") < 0.1:
        return False
    if column.matches_name(name_patterns.AMOUNT) or _compute_match_rate(values, r"\d[.,]\d|\p{Sc}") > 0.2:
        return True
    return column.cardinality > 2 and _compute_match_rate(values, _ALPHANUMERIC_CODE) <= 0.01


def _is_text_column(column: ColumnSample, values: pa.Array) -> bool:
    if _compute_match_rate(values, r" |\p{Han}") <= 0.5:
        return False
    has_long_values = pc.mean(pc.binary_length(values)).as_py() > _MAX_CATEGORY_MEAN_BYTES
    if has_long_values and column.cardinality > _MAX_CATEGORY_CARDINALITY:
        return True
    if not column.matches_name(name_patterns.FREE_TEXT):
        return False
    return has_long_values or 2 * column.cardinality > len(values) or len(values) < 100


def _are_numeric_times(values: pa.Array) -> bool:
    patterns = (_COMPACT_DATE, _UNIX_TIME, _YEAR_MONTH, _SPREADSHEET_DATE)
    return any(_compute_match_rate(values, pattern) > 0.95 for pattern in patterns)


def _try_parsing_times(column: ColumnSample, chunks: list[pa.Array], values: pa.Array) -> None:
    """Set the `timestamp_kind` of `column`, and its `warning` if the default settings cannot parse `chunks`."""
    parser = TimestampParser(lambda: iter(chunks), None, None, "latest")
    parser.zero_is_missing = column.matches_name(name_patterns.INSTALL_TIME)
    try:
        for chunk in chunks:
            parser.parse(chunk)
    except ParseError as error:
        column.warning = error.message_without_value
        column.unparsable_rate = 1 - _compute_match_rate(values, r"\d")
    column.timestamp_kind = parser.timestamp_kind
    if _compute_match_rate(values, _YEAR_MONTH) > 0.9:
        column.warning = "has months without a day, so it cannot tell what came before a cut-off within one"
    elif _compute_match_rate(values, _DATE_WITHOUT_YEAR) > 0.9 and _compute_match_rate(values, r"\D\d\d") > 0.3:
        column.warning = "has dates without a year; export them with it"
    elif column.timestamp_kind is TimestampKind.COUNTER and column.matches_name(name_patterns.DATE):
        column.warning = "has plain numbers; set `time_format`, such as '%y%m%d', spreadsheet or counter"


def _try_parsing_amounts(
    column: ColumnSample, chunks: list[pa.Array], values: pa.Array, point_is_decimal: bool
) -> None:
    """If the default settings cannot parse `chunks`, set the `warning` of `column` or make it a category."""
    parser = AmountParser(lambda: iter(chunks), None)
    try:
        for chunk in chunks:
            parser.parse(chunk, point_is_decimal)
    except ParseError as error:
        column.has_ambiguous_decimal = isinstance(error, AmbiguousDecimalError)
        is_money = column.matches_name(name_patterns.AMOUNT) or _compute_match_rate(values, r"\d[.,]\d\d(\D|$)") > 0.5
        is_numeric = _compute_match_rate(values, r"\pL") < 0.1 and column.cardinality > _MAX_GRADE_CARDINALITY
        if column.has_ambiguous_decimal or is_money or is_numeric:
            column.warning = error.message_without_value
        else:  # Bands and grades, such as 3+ or 12m.
            column.column_type = ColumnType.CATEGORY


def _compute_match_rate(values: pa.Array, pattern: str) -> float:
    return pc.match_substring_regex(values, pattern).true_count / max(1, len(values))
