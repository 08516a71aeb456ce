"""The interface that the reader of each format implements."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

import pyarrow as pa

MAX_BATCH_ROWS = 2**18


class FormatReader(ABC):
    """Reads the raw columns of one file, worksheet, database table or in-memory table.

    Attributes:
        name: The name of the table in error messages.
        columns: The column names as stored. They may repeat or be blank.
        point_is_decimal: Whether the string `1.234` is a fraction if no other value determines the decimal mark.
        is_headerless: Whether `columns` are generated names, because the file has no header.
        footer_line_count: The number of lines with totals or notes that are excluded from the rows.
    """

    name: str
    columns: list[str]
    point_is_decimal = True
    is_headerless = False
    footer_line_count = 0

    @abstractmethod
    def iter_batches(self, column_indices: list[int]) -> Iterator[list[pa.Array]]:
        """Yield one array for each of `column_indices`, with at most `MAX_BATCH_ROWS` rows at a time."""

    def describe_row(self, row_index: int) -> str:
        """Return the location of a zero-based data row, for an error message."""
        return f"row {row_index + 1}"
