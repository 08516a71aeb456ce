"""How each user-supplied column is encoded, and the layout of the resulting matrix.

The specs are JSON values, and scorers store them as they are. Each table column becomes a block of matrix columns:

    spec              block
    None              the number
    CodedNumberSpec   the number, one indicator for each text code, one indicator for each numeric code
    list of digests   one indicator for each category value, and one for a missing value
"""

from typing import TypedDict

import numpy as np

from autorisk.utils.rounding import round_significant


class CodedNumberSpec(TypedDict):
    """A numeric column with special values or a unit. The number is NaN in rows that hold a special value."""

    text_codes: list[str]  # Digests of special values such as "no hit".
    numeric_codes: list[float]  # Sentinel values such as 9999.
    unit: str  # The suffix of each number, such as "%".


type ColumnSpec = CodedNumberSpec | list[str] | None
type ColumnSpecs = dict[str, ColumnSpec]
"""Specs by column name, in matrix order."""

type UserFeatureSpecs = dict[str, ColumnSpecs]
"""Specs by role, "baseline" or "features". A role without columns is absent."""

type DecimalMarks = dict[str, str]
"""The decimal mark, "." or ",", by column name."""


def is_numeric(spec: ColumnSpec) -> bool:
    """Return whether the column's block starts with a number, as opposed to being a one-hot category."""
    return not isinstance(spec, list)


def get_column_slices(specs: ColumnSpecs) -> dict[str, slice]:
    """Return the matrix columns of each table column's block."""
    slices = {}
    start = 0
    for name, spec in specs.items():
        indicator_count = (
            len(spec["text_codes"]) + len(spec["numeric_codes"]) if isinstance(spec, dict) else len(spec or ())
        )
        slices[name] = slice(start, start + 1 + indicator_count)
        start += 1 + indicator_count
    return slices


def restore_numeric_codes(block: np.ndarray, spec: ColumnSpec) -> np.ndarray:
    """Return the original numbers of a numeric block, including sentinels such as 9999, shape [sample_count]."""
    if not isinstance(spec, dict) or not spec["numeric_codes"]:
        return block[:, 0]
    indicators = block[:, -len(spec["numeric_codes"]) :]
    return np.where(indicators.any(axis=1), indicators @ spec["numeric_codes"], block[:, 0])


def compute_reference_row(matrix: np.ndarray, specs: ColumnSpecs) -> list[float]:
    """Return a typical row of `matrix`: the median of each number and the frequencies of each category's values.

    The entries are rounded, so that no individual's value is stored.
    """
    row: list[float] = []
    for name, columns in get_column_slices(specs).items():
        block = matrix[:, columns]
        if is_numeric(specs[name]):
            numbers = block[~np.isnan(block[:, 0]), 0]
            row += [np.median(numbers) if len(numbers) else 0.0, *np.zeros(block.shape[1] - 1)]
        else:
            row += block.mean(axis=0).tolist()
    return [round_significant(value, 4) for value in row]
