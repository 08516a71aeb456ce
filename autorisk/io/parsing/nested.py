"""Access to lists and records, whether they have a nested Arrow type or are serialized as strings."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from autorisk.config.columns import normalize_column_name
from autorisk.io.parsing.arrays import has_match, is_string_array
from autorisk.io.parsing.casting import normalize_array, to_string
from autorisk.io.parsing.errors import raise_if_invalid
from autorisk.io.sql import query_array

_BRACKETED_PATTERN = r"(?s)^\[.*\]$"
# A list that is empty, or whose items are quoted strings, lists, numbers or null.
_LITERAL_LIST_PATTERN = r"""(?s)^\[\s*(?:\]|(?:["'\[]|null).*(?:["'\]]|null)\s*\]|(?:[-+\d.eE,\s]|null)+\])$"""
_PARSE_LISTS_QUERY = r"""
    SELECT CASE
        WHEN json_valid(value) THEN from_json(value, '["VARCHAR"]')
        WHEN regexp_full_match(value, '\[[-+\d.eE\s]*\]') THEN regexp_extract_all(value, '[-+\d.eE]+')
        ELSE TRY_CAST(regexp_replace(value, '([''"])\s+([''"])', '\1, \2', 'g') AS VARCHAR[]) END AS items
    FROM input"""
_JSON_KEYS_QUERY = """
    SELECT DISTINCT unnest(json_keys(record)) AS key
    FROM (SELECT unnest(if(starts_with(value, '['), json_extract(value, '$[*]'), [value::JSON])) AS record
          FROM (SELECT if(json_valid(value), value, NULL) AS value FROM input))
    ORDER BY key"""


def is_list_array(values: pa.Array) -> bool:
    """Return whether `values` has a list type."""
    dtype = values.type
    return pa.types.is_list(dtype) or pa.types.is_large_list(dtype) or pa.types.is_fixed_size_list(dtype)


def has_serialized_lists(values: pa.Array, is_free_text: bool) -> bool:
    """Return whether most of `values` are strings that represent lists.

    A majority rule lets one malformed value raise an error, instead of turning every list into a scalar.

    Args:
        values: An array of any type.
        is_free_text: Whether to require literal items, so that "[Bank] hello [1]" and "[image]" remain text.
    """
    if not is_string_array(values) or not _is_majority(pc.starts_with(values, "[")):
        return False
    if is_free_text:
        return _is_majority(pc.match_substring_regex(values, _LITERAL_LIST_PATTERN))
    return _is_majority(pc.ends_with(values, "]")) and has_match(values, rf"{_LITERAL_LIST_PATTERN}|^\[.*,.*\]$")


def parse_lists(values: pa.Array) -> pa.Array:
    """Parse JSON lists, and lists as Python, NumPy and Spark print them. A list array is returned unchanged.

    Raises:
        ParseError: If a value is not a complete list.
    """
    if is_list_array(values):
        return values
    strings = values.cast(pa.string())
    not_list_message = "in a column of lists; write it as [a, b], or [] if it has no items"
    raise_if_invalid(pc.invert(pc.match_substring_regex(strings, _BRACKETED_PATTERN)), strings, not_list_message)
    is_truncated = pc.match_substring_regex(strings, r"\s\.\.\.\s")
    raise_if_invalid(is_truncated, strings, "a list truncated with '...'; export it as Parquet")
    lists = query_array(_PARSE_LISTS_QUERY, strings)
    raise_if_invalid(pc.and_(strings.is_valid(), lists.is_null()), strings, not_list_message)
    return lists


def get_list_lengths(lists: pa.Array) -> pa.Array:
    """Return the item count of each list, with 0 for null."""
    return pc.list_value_length(lists).fill_null(0)


def flatten_lists(lists: pa.Array) -> pa.Array:
    """Concatenate the items of all lists, and apply `normalize_array` to them."""
    return normalize_array(pc.list_flatten(lists))


def replace_list_items(lists: pa.Array, items: pa.Array) -> pa.Array:
    """Split the flat array `items` into lists with the lengths of `lists`."""
    offsets = np.concatenate([[0], np.cumsum(get_list_lengths(lists).to_numpy())])
    return pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), items)


def join_list_items(lists: pa.Array, separator: str) -> pa.Array:
    """Join the items of each list into one string. An empty list gives null."""
    item_strings = to_string(flatten_lists(lists)).fill_null("")
    return normalize_array(pc.binary_join(replace_list_items(lists, item_strings), separator))


def list_record_keys(values: pa.Array) -> list[str]:
    """Return the keys of the records in `values` or in its lists. A record is a struct, a map or a JSON object."""
    if is_list_array(values):
        return list_record_keys(flatten_lists(values))
    if pa.types.is_struct(values.type):
        return [field.name for field in values.type]
    if pa.types.is_map(values.type):
        return pc.unique(values.keys).to_pylist() if is_string_array(values.keys) else []
    if not is_string_array(values) or not has_match(values, r"^(?:\[\s*)?\{"):
        return []
    return query_array(_JSON_KEYS_QUERY, values).to_pylist()


def extract_record_values(values: pa.Array, key: str) -> pa.Array | None:
    """Return the value of `key` in each record, or a list of values for each list of records.

    `key` is matched like a column name, and an exact match takes precedence. The result is None if no record has it.
    """
    record_keys = list_record_keys(values)
    matching_keys = [name for name in record_keys if normalize_column_name(name) == normalize_column_name(key)]
    if not matching_keys:
        return None
    if key not in matching_keys:
        key = matching_keys[0]
    if is_string_array(values) and _is_majority(pc.starts_with(values, "[")):
        values = parse_lists(values)
    if is_list_array(values):
        return replace_list_items(values, extract_record_values(flatten_lists(values), key))
    if pa.types.is_map(values.type):
        return normalize_array(pc.map_lookup(values, pa.scalar(key), "first"))
    if pa.types.is_struct(values.type):
        return normalize_array(values.flatten()[record_keys.index(key)])
    is_object = query_array("SELECT json_valid(value) AND starts_with(value, '{') FROM input", values)
    raise_if_invalid(pc.invert(is_object), values, "which is not a JSON object as the other values are; correct it")
    parameters = {"pointer": to_json_pointer(key)}
    return normalize_array(query_array("SELECT json_extract_string(value, $pointer) FROM input", values, parameters))


def to_json_pointer(key: str) -> str:
    """Return the JSON Pointer (RFC 6901) to a top-level key."""
    return "/" + key.replace("~", "~0").replace("/", "~1")


def _is_majority(condition: pa.Array) -> bool:
    return condition.true_count > condition.false_count
