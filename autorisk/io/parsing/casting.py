"""Conversion of Arrow arrays to strings, categories and ids, independent of the type in which they were stored."""

import unicodedata
import uuid
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from autorisk.io.parsing.arrays import is_string_array, replace_patterns, to_numpy_filled, to_numpy_mask
from autorisk.io.parsing.errors import ParseError, raise_if_invalid

_UUID_TYPE = pa.binary(16)
_STRING_LIKE_TYPE_IDS = {create_type().id for create_type in (pa.large_string, pa.binary, pa.large_binary, pa.null)}
_SIMPLE_TYPE_BY_ID = {
    pa.string_view().id: pa.large_string(),
    pa.binary_view().id: pa.large_binary(),
    pa.float16().id: pa.float32(),
}
_NULL_STRINGS = pa.array(["", "NULL", "\\N"])
_BOOLEAN_STRINGS = pa.array(["true", "false"])
_ZERO_FRACTION_PATTERN = r"^(-?\d+)\.(?:0{1,2}|0{4,})$"  # Excludes three zeros, since 1.000 may be a thousand.
_SCIENTIFIC_NOTATION_PATTERN = r"^\d[.,]\d+[eE]\+\d+$"
_DECIMAL_PADDING_REPLACEMENTS = [(r"^0E-\d+$", "0"), (r"^(-?\d+)(?:\.0*|(\.\d*[1-9])0*)$", r"\1\2")]
_ROUNDED_ID_MESSAGE = "an id that has lost digits to floating point; export the column as text or as integers"
_INTERVAL_BRACKETS = {"right": ("(", "]"), "left": ("[", ")"), "both": ("[", "]"), "neither": ("(", ")")}
_SUBDAILY_FREQUENCIES = ("h", "min", "s", "ms", "us", "ns")


def map_distinct(convert: Callable[[pa.Array], Any], values: pa.Array) -> Any:
    """Apply `convert` to the distinct `values` only, and expand the result to the length of `values`.

    Args:
        convert: An element-wise function that returns an Arrow array or record batch.
        values: An array of a scalar type. The `row_index` of a `ParseError` refers to this array.
    """
    _validate_scalar_type(values)
    encoded = values.dictionary_encode(null_encoding="encode")
    try:
        converted = convert(encoded.dictionary)
    except ParseError as error:
        error.row_index = pc.index(encoded.indices, error.row_index).as_py()
        raise
    if isinstance(converted, pa.Array) and converted.equals(encoded.dictionary):
        return values
    return converted.take(encoded.indices)


def simplify_array(values: pa.Array) -> pa.Array:
    """Convert the layouts for which Arrow lacks compute functions, such as views, to plain ones of the same values."""
    if pa.types.is_run_end_encoded(values.type):
        values = pc.run_end_decode(values)
    if pa.types.is_list_view(values.type) or pa.types.is_large_list_view(values.type):
        offsets = np.concatenate([[0], to_numpy_filled(pc.list_value_length(values), 0).cumsum()])
        values = pa.LargeListArray.from_arrays(offsets, values.flatten(), mask=values.is_null())
    simple_type = simplify_type(values.type)
    return values if simple_type == values.type else values.cast(simple_type)


def simplify_type(dtype: pa.DataType) -> pa.DataType:
    """Return the type of `simplify_array`. Nested fields have no metadata."""
    if pa.types.is_dictionary(dtype):
        return pa.dictionary(dtype.index_type, simplify_type(dtype.value_type), dtype.ordered)
    if pa.types.is_list(dtype):
        return pa.list_(simplify_type(dtype.value_type))
    if pa.types.is_large_list(dtype):
        return pa.large_list(simplify_type(dtype.value_type))
    if pa.types.is_fixed_size_list(dtype):
        return pa.list_(simplify_type(dtype.value_type), dtype.list_size)
    if pa.types.is_map(dtype):
        return pa.map_(simplify_type(dtype.key_type), simplify_type(dtype.item_type))
    if pa.types.is_struct(dtype):
        return pa.struct([(field.name, simplify_type(field.type)) for field in dtype])
    if pa.types.is_decimal(dtype) and dtype.bit_width < 128:
        return pa.decimal128(dtype.precision, dtype.scale)
    return _SIMPLE_TYPE_BY_ID.get(dtype.id, dtype)


def normalize_array(values: pa.Array) -> pa.Array:
    """Give text and missing values one representation, whichever library wrote the column.

    Dictionary and extension types are decoded, and text is cast to `string` and trimmed. NaN, the empty string, and
    the null markers of database exports become null.
    """
    values = simplify_array(values)
    if pa.types.is_dictionary(values.type):
        values = values.dictionary.take(values.indices)
    if isinstance(values.type, pa.BaseExtensionType):
        values = simplify_array(_decode_extension_array(values))
    if values.type == _UUID_TYPE:
        return map_distinct(_format_uuids, values)
    if values.type.id in _STRING_LIKE_TYPE_IDS or pa.types.is_fixed_size_binary(values.type):
        try:
            values = values.cast(pa.string())
        except pa.ArrowInvalid:
            raise ParseError(0, "holds bytes that are not UTF-8 text; export it as text") from None
    if pa.types.is_floating(values.type):
        return _set_null(values, pc.is_nan(values))
    if is_string_array(values):
        values = pc.utf8_trim_whitespace(values)
        return _set_null(values, pc.is_in(values, _NULL_STRINGS))
    return values


def to_string(values: pa.Array) -> pa.Array:
    """Cast `values` to `string`. A nested type raises `ParseError`."""
    if is_string_array(values):
        return values
    _validate_scalar_type(values)
    return values.cast(pa.string())


def to_category(values: pa.Array) -> pa.Array:
    """Convert `values` to canonical strings: 7, 7.0 and "7" are equal, as are true and "TRUE". "007" is preserved."""
    if pa.types.is_floating(values.type):
        is_integer = pc.and_(pc.equal(pc.floor(values), values), pc.less(pc.abs(values), 2.0**63))
        integers = pc.if_else(is_integer, values, 0).cast(pa.int64())
        return pc.if_else(is_integer, to_string(integers), to_string(values))
    if pa.types.is_integer(values.type):
        return map_distinct(to_string, values)
    if pa.types.is_decimal(values.type) and values.type.scale > 2:
        return strip_decimal_padding(to_string(values))
    return map_distinct(_canonicalize_strings, to_string(values))


def to_lowercase_category(values: pa.Array) -> pa.Array:
    """Convert `values` as `to_category` does, and lowercase them for case-insensitive comparison."""
    return pc.utf8_lower(to_category(values))


def to_id(values: pa.Array) -> pa.Array:
    """Convert `values` as `to_category` does, but raise `ParseError` for an id that floating point has rounded."""
    if pa.types.is_floating(values.type):
        significand_bits = 53 if values.type == pa.float64() else 24
        raise_if_invalid(pc.greater_equal(pc.abs(values), 2.0**significand_bits), values, _ROUNDED_ID_MESSAGE)
    if not is_string_array(values):
        return to_category(values)
    # Fast path: ids such as `u123` are already canonical, and a batch can have as many distinct ids as rows.
    if not pc.ascii_is_alnum(values).false_count and not pc.ascii_is_alpha(values).true_count:
        return values
    return map_distinct(_canonicalize_ids, values)


def match_values(values: pa.Array, candidates: list[str]) -> np.ndarray:
    """Return a mask of the `values` that equal one of `candidates` as categories. The candidate "" matches null."""
    if candidates == [""]:
        return to_numpy_mask(values.is_null())
    candidate_categories = to_category(normalize_array(pa.array(candidates, pa.string())))
    return to_numpy_mask(pc.is_in(to_category(values), candidate_categories))


def strip_decimal_padding(strings: pa.Array) -> pa.Array:
    """Remove the trailing zeros of formatted decimals: 5411.0000000000 becomes 5411, and 0E-10 becomes 0."""
    return map_distinct(lambda distinct: replace_patterns(distinct, _DECIMAL_PADDING_REPLACEMENTS), strings)


def _canonicalize_ids(strings: pa.Array) -> pa.Array:
    raise_if_invalid(pc.match_substring_regex(strings, _SCIENTIFIC_NOTATION_PATTERN), strings, _ROUNDED_ID_MESSAGE)
    return _canonicalize_strings(strings)


def _canonicalize_strings(strings: pa.Array) -> pa.Array:
    if pc.string_is_ascii(strings).false_count:  # Unify strings that render identically: accents and no-break spaces.
        composed = [string and unicodedata.normalize("NFC", string) for string in strings.to_pylist()]
        strings = pc.replace_substring_regex(pa.array(composed, pa.string()), r"\p{Zs}", " ")
    if pc.ends_with(strings, "0").true_count:  # A cheap pre-check, since the pattern is compiled on every call.
        strings = pc.replace_substring_regex(strings, _ZERO_FRACTION_PATTERN, r"\1")
    lowercase = pc.ascii_lower(strings)
    if lowercase.equals(strings):
        return strings
    return pc.if_else(pc.is_in(lowercase, _BOOLEAN_STRINGS), lowercase, strings)


def _decode_extension_array(values: pa.ExtensionArray) -> pa.Array:
    match values.type.extension_name:
        case "pandas.interval":
            return _format_intervals(values)
        case "pandas.period":
            return _convert_periods(values)
        case "arrow.bool8":
            return values.storage.cast(pa.bool_())
        case _:
            return values.storage


def _format_intervals(intervals: pa.ExtensionArray) -> pa.Array:
    """Format pandas intervals as strings such as `(0, 10]`."""
    opening_bracket, closing_bracket = _INTERVAL_BRACKETS[intervals.type.closed]
    left, right = map(to_category, intervals.storage.flatten())
    return pc.binary_join_element_wise(opening_bracket, left, ", ", right, closing_bracket, "")


def _convert_periods(values: pa.ExtensionArray) -> pa.Array:
    """Convert pandas periods to dates if each is one day long, and otherwise to ISO 8601 intervals (`start/end`)."""
    null_mask = to_numpy_mask(values.is_null())
    periods = values.to_pandas().dt
    is_subdaily = values.type.freq.lstrip("0123456789") in _SUBDAILY_FREQUENCIES
    bound_type = pa.timestamp("us") if is_subdaily else pa.date32()
    starts = pa.array(periods.start_time, mask=null_mask).cast(bound_type, safe=False)
    ends = pa.array(periods.end_time, mask=null_mask).cast(bound_type, safe=False)
    if starts.equals(ends):
        return starts
    return pc.binary_join_element_wise(to_string(starts), to_string(ends), "/")


def _format_uuids(values: pa.Array) -> pa.Array:
    return pa.array([value and str(uuid.UUID(bytes=value)) for value in values.to_pylist()], pa.string())


def _set_null(values: pa.Array, null_mask: pa.Array) -> pa.Array:
    return pc.if_else(null_mask, None, values) if null_mask.true_count else values


def _validate_scalar_type(values: pa.Array) -> None:
    if pa.types.is_nested(values.type):
        raise ParseError(0, f"holds {values.type}; give one scalar value in each row, or name a nested key as `a.b`")
