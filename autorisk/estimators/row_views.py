"""Row-wise access to matrices that are too large to copy."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from autorisk.estimators.base import Matrix

_CHUNK_CELL_COUNT = 2_000_000


@dataclass(frozen=True)
class RowView:
    """A matrix whose rows are computed when they are read. `view[:]` returns all of them.

    Attributes:
        source: The matrix or the view that is read.
        row_indices: The rows of `source` that the view consists of.
        transform: Maps a block of rows of `source` to a block of the same shape.
    """

    source: Matrix
    row_indices: np.ndarray
    transform: Callable[[Matrix], Matrix] | None = None

    @property
    def shape(self) -> tuple[int, int]:
        """The number of rows and of columns."""
        return len(self.row_indices), self.source.shape[1]

    def __getitem__(self, rows: slice | np.ndarray) -> Matrix:
        block = self.source[self.row_indices[rows]]
        return self.transform(block) if self.transform else block


def count_cells(x: Matrix) -> int:
    """Return the number of stored values of an array, a sparse array or a `RowView`. For a view it is an estimate."""
    if isinstance(x, RowView):
        return count_cells(x.source) * x.shape[0] // max(x.source.shape[0], 1)
    return x.nnz if sparse.issparse(x) else x.size


def iter_row_slices(x: Matrix) -> Iterator[slice]:
    """Divide the rows of `x` into consecutive chunks of a few megabytes."""
    row_count = x.shape[0]
    chunk_size = max(1, _CHUNK_CELL_COUNT * row_count // max(count_cells(x), 1))
    return (slice(start, start + chunk_size) for start in range(0, row_count, chunk_size))


def subsample_rows(row_count: int, max_count: int, seed: int) -> np.ndarray:
    """Return the ascending indices of all rows, or of `max_count` random ones if there are more."""
    if row_count <= max_count:
        return np.arange(row_count)
    return np.sort(np.random.default_rng(seed).choice(row_count, max_count, replace=False))
