"""A batch of rows that retains each row's origin, for error messages."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from autorisk.errors import InputError
from autorisk.io.parsing.errors import ParseError
from autorisk.io.readers.base import FormatReader


@dataclass
class RowBatch:
    """Rows from one file.

    Attributes:
        columns: The arrays by column name, each of shape [row_count].
        reader: The reader of the file.
        row_indices: The zero-based index of each row among the file's data rows, shape [row_count].
    """

    columns: dict[str, pa.Array]
    reader: FormatReader
    row_indices: np.ndarray

    @property
    def row_count(self) -> int:
        """The number of rows in the batch."""
        return len(self.row_indices)

    def take(self, indices: np.ndarray) -> RowBatch:
        """Return the rows at `indices` of this batch."""
        columns = {name: values.take(indices) for name, values in self.columns.items()}
        return RowBatch(columns, self.reader, self.row_indices[indices])

    def slice_rows(self, row_slice: slice) -> RowBatch:
        """Return a range of the rows, without copying."""
        columns = {name: values[row_slice] for name, values in self.columns.items()}
        return RowBatch(columns, self.reader, self.row_indices[row_slice])

    def describe_row(self, index: int) -> str:
        """Return the file and the location of the row at `index` of this batch, for an error message."""
        return f"{self.reader.name}: {self.reader.describe_row(int(self.row_indices[index]))}"

    @contextmanager
    def open_column(self, name: str) -> Iterator[pa.Array]:
        """Yield a column. A `ParseError` in the context becomes an `InputError` with the file, row and column."""
        try:
            yield self.columns[name]
        except ParseError as error:
            raise InputError(f"{self.describe_row(error.row_index)}: column {name!r} {error.message}") from None
        except pa.ArrowNotImplementedError, pa.ArrowTypeError:
            dtype = self.columns[name].type
            hint = "convert it to text, a number or a timestamp"
            raise InputError(f"{self.reader.name}: column {name!r} has the unsupported type {dtype}; {hint}") from None
