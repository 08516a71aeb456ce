"""Statistics of value frequencies."""

from collections.abc import Callable
from typing import Any

import numpy as np


def find_top_values(counts: np.ndarray, max_count: int | None = None) -> np.ndarray:
    """Return the most frequent values, in descending order of frequency. Ties go to the lower value.

    Args:
        counts: The frequency of each integer value, as from `np.bincount`. Values with a count of 0 are excluded.
        max_count: The maximum number of values to return. None means no limit.
    """
    return np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)][:max_count]


def compute_idf(document_frequencies: Any, document_count: int, log: Callable[[Any], Any] = np.log) -> Any:
    """Return the smoothed inverse document frequency, as scikit-learn's `TfidfTransformer` defines it.

    Args:
        document_frequencies: The number of documents that contain each token, as an array or a tensor.
        document_count: The total number of documents.
        log: The elementwise logarithm. Pass `torch.log` for a tensor.
    """
    return 1 + log((1 + document_count) / (1 + document_frequencies))
