"""Conversion of dynamically typed values, as workbooks and SQLite store them, to Arrow arrays."""

from collections.abc import Sequence
from typing import Any

import pyarrow as pa


def to_arrow_array(values: Sequence[Any]) -> pa.Array:
    """Convert Python values to an array of their common type, or of strings if they have none. "" becomes null."""
    values = [None if value == "" else value for value in values]
    value_types = set(map(type, values)) - {type(None)}
    if len(value_types) <= 1 or value_types == {int, float}:
        try:
            return pa.array(values)
        except pa.ArrowInvalid, OverflowError:
            pass  # An integer is not representable in the common type.
    return pa.array([None if value is None else format_value(value) for value in values], pa.string())


def format_value(value: Any) -> str:
    """Format a value as a string that parses back to the same value."""
    if not isinstance(value, float):
        return str(value)
    text = repr(float(value)).removesuffix(".0")
    has_three_decimals = text[-4:-3] == "." and "e" not in text
    return f"{text}0" if has_three_decimals else text  # The point in 1.234 could be read as a thousands separator.
