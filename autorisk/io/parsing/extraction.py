"""Extraction of a field's value from a column with the regular expression of its `extract` setting."""

import pyarrow as pa
import pyarrow.compute as pc

from autorisk.config.extraction import EXTRACT_GROUP_NAME, name_capturing_group
from autorisk.io.parsing.arrays import is_string_array
from autorisk.io.parsing.casting import normalize_array, to_category
from autorisk.io.parsing.nested import is_list_array, join_list_items


def extract_matches(values: pa.Array, pattern: str | None, is_amount: bool = False) -> pa.Array:
    r"""Return the text that `pattern` captures at its first match in each value, or null without a match.

    Args:
        values: A column, as `normalize_array` returns it. The items of a list are joined with spaces.
        pattern: The `extract` setting. None returns `values` unchanged.
        is_amount: Whether to remove the punctuation of the surrounding sentence, which `[\d,.]+` also captures.
    """
    if not pattern:
        return values
    if is_list_array(values):
        values = join_list_items(values, " ")
    strings = values if is_string_array(values) else to_category(values)
    matches = pc.struct_field(pc.extract_regex(strings, name_capturing_group(pattern)), EXTRACT_GROUP_NAME)
    return normalize_array(pc.utf8_rtrim(matches, ".,") if is_amount else matches)
