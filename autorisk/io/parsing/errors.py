"""Errors for column values that cannot be parsed."""

import numpy as np
import pyarrow as pa

from autorisk.io.parsing.arrays import to_numpy_mask

_MAX_QUOTED_CHARACTERS = 60


class ParseError(Exception):
    """A value cannot be parsed. `RowBatch.open_column` converts it to an `InputError` with the file, row and column.

    Attributes:
        row_index: The index of the value in the array that was parsed.
        message: The text that follows the column's name, such as "has 'abc', which is not a time; correct it".
        message_without_value: The same text without the value, which may be personal data.
    """

    def __init__(self, row_index: int, message: str, message_without_value: str | None = None) -> None:
        self.row_index = row_index
        self.message = message
        self.message_without_value = message_without_value or message


class AmbiguousDecimalError(ParseError):
    """An amount such as `1,234` is valid with either decimal mark, and no other value in its column determines it."""


def raise_if_invalid(
    invalid_mask: pa.Array | np.ndarray, values: pa.Array, message: str, error_type: type[ParseError] = ParseError
) -> None:
    """Raise a `ParseError` for the first of `values` that `invalid_mask` selects, if there is one.

    Args:
        invalid_mask: Boolean, shape [value_count]. Null counts as False.
        values: The values to quote in the error, shape [value_count].
        message: The text after "has <value>" or "is empty". A comma is inserted unless it starts with a semicolon.
        error_type: The subclass of `ParseError` to raise.
    """
    if not isinstance(invalid_mask, np.ndarray):
        if not invalid_mask.true_count:
            return
        invalid_mask = to_numpy_mask(invalid_mask)
    if not invalid_mask.any():
        return
    row_index = int(invalid_mask.argmax())
    if pa.types.is_temporal(values.type):  # `datetime` cannot represent every timestamp.
        value = values[row_index].cast(pa.string()).as_py()
    else:
        value = values[row_index].as_py()
    is_new_clause = message.startswith(";")
    suffix = message if is_new_clause else f", {message}"
    if value is None:
        raise error_type(row_index, f"is empty{suffix}")
    raise error_type(
        row_index,
        f"has {str(value)[:_MAX_QUOTED_CHARACTERS]!r}{suffix}",
        f"has a value{'' if is_new_clause else ' '}{message}",
    )
