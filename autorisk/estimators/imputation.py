"""Median imputation for trees, of the columns that were hardly ever missing in training.

LightGBM learns a branch for missing values only from rows that have them. Without such rows it reads NaN as 0, which
is the worst possible value of a bureau score.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np

from autorisk.estimators.base import Matrix
from autorisk.estimators.row_views import iter_row_slices, subsample_rows
from autorisk.features.aggregates import compute_column_quantiles
from autorisk.utils.rounding import round_array_significant

# A column with fewer missing values than both of these is imputed. They would not fill a leaf.
_MIN_MISSING_COUNT = 20
_MIN_MISSING_FRACTION = 0.05
_MEDIAN_SAMPLE_SIZE = 2000
_MEDIAN_DIGITS = 4  # Medians are rounded, so that the model directory holds no individual's value.


@dataclass
class Imputer:
    """Selects columns and fills their missing values. Each array has one entry for each selected column.

    Attributes:
        feature_indices: The ascending indices of the selected columns in the input matrix.
        fill_values: The training median, or NaN for a column whose missing values the trees have learned from.
        missing_indicators: The input column that is 1 where a one-hot column is to be filled, or else -1.
    """

    feature_indices: np.ndarray
    fill_values: np.ndarray
    missing_indicators: np.ndarray

    @classmethod
    def fit(cls, x: Matrix, feature_indices: np.ndarray, missing_indicators: np.ndarray, seed: int) -> Self:
        """Fit on the columns `feature_indices` of `x`. See `ColumnInfo` for `missing_indicators`."""
        row_count = x.shape[0]
        indicators = missing_indicators[feature_indices]
        missing_counts = np.zeros(len(feature_indices), np.int64)
        for rows in iter_row_slices(x):
            block = x[rows]
            missing_counts += _find_missing(block, block.take(feature_indices, axis=1), indicators).sum(axis=0)
        is_imputed = missing_counts < min(_MIN_MISSING_COUNT, _MIN_MISSING_FRACTION * row_count)
        sample = x[subsample_rows(row_count, _MEDIAN_SAMPLE_SIZE, seed)].take(feature_indices, axis=1)
        [medians] = round_array_significant(compute_column_quantiles(sample, np.array([0.5])), _MEDIAN_DIGITS)
        fill_values = np.where(is_imputed, medians, np.nan).astype(np.float32)
        return cls(feature_indices, fill_values, np.where(is_imputed, indicators, -1))

    def transform(self, x: np.ndarray) -> np.ndarray:
        """Return a copy of the selected columns of `x`, with the missing values filled."""
        selected = x.take(self.feature_indices, axis=1)
        np.copyto(selected, self.fill_values, where=_find_missing(x, selected, self.missing_indicators))
        return selected

    def to_state(self) -> dict[str, np.ndarray]:
        """Return the arrays to store."""
        return {
            "feature_indices": self.feature_indices,
            "fill_values": self.fill_values,
            "missing_indicators": self.missing_indicators,
        }

    @classmethod
    def from_state(cls, state: Mapping[str, np.ndarray]) -> Self:
        """Restore an imputer from the result of `to_state`."""
        return cls(state["feature_indices"], state["fill_values"], state["missing_indicators"])


def _find_missing(x: np.ndarray, selected: np.ndarray, missing_indicators: np.ndarray) -> np.ndarray:
    """Return the mask of the missing values of `selected`, which holds some columns of `x`."""
    is_missing = np.isnan(selected)
    is_one_hot = missing_indicators >= 0
    is_missing[:, is_one_hot] = x[:, missing_indicators[is_one_hot]] == 1
    return is_missing
