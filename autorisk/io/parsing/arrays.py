"""Small operations on Arrow arrays."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc


def to_numpy_mask(condition: pa.Array) -> np.ndarray:
    """Convert a Boolean array to NumPy, with False for null."""
    return to_numpy_filled(condition, False)


def to_numpy_filled(values: pa.Array, fill_value: bool | int) -> np.ndarray:
    """Convert an array to NumPy, with `fill_value` for null."""
    return (values.fill_null(fill_value) if values.null_count else values).to_numpy(zero_copy_only=False)


def is_string_array(values: pa.Array) -> bool:
    """Return whether `values` has the type `string`, which `normalize_array` gives to all text."""
    return pa.types.is_string(values.type)


def has_match(strings: pa.Array, pattern: str) -> bool:
    """Return whether any of `strings` contains a match of the RE2 `pattern`."""
    return bool(pc.match_substring_regex(strings, pattern).true_count)


def replace_patterns(strings: pa.Array, replacements: Sequence[tuple[str, str]]) -> pa.Array:
    """Apply each `(pattern, replacement)` pair of RE2 expressions, in order."""
    for pattern, replacement in replacements:
        strings = pc.replace_substring_regex(strings, pattern, replacement)
    return strings
