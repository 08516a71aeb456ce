"""Padding of matrices to bucketed sizes."""

from collections.abc import Callable

from torch import Tensor
from torch.nn import functional

from autorisk.batch.sizes import round_up_size


def apply_with_padded_rows(function: Callable[..., Tensor], *matrices: Tensor) -> Tensor:
    """Return `function(*matrices)`, computed on zero-padded matrices with `round_up_size(row_count)` rows.

    Args:
        function: A row-wise operation, such as a linear layer.
        *matrices: Each of shape [row_count, any].
    """
    row_count = len(matrices[0])
    padded_row_count = round_up_size(row_count)
    if row_count in (1, padded_row_count):  # One row is a single request, whose shape recurs.
        return function(*matrices)
    padding = (0, 0, 0, padded_row_count - row_count)
    return function(*(functional.pad(matrix, padding) for matrix in matrices))[:row_count]
