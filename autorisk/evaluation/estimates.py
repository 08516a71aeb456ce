"""Point estimates with 95% intervals, for subsets of the test rows."""

import math
from typing import NamedTuple, Self

import numpy as np

from autorisk.estimators.intervals import compute_normal_interval, compute_percentile_interval, compute_wilson_interval
from autorisk.evaluation.predictions import TargetPredictions

_MIN_ROWS_PER_CLASS = 3
_MIN_BOOTSTRAP_RANGE = 1e-6


class Estimate(NamedTuple):
    """A value and its 95% interval. What is undefined is NaN."""

    value: float = math.nan
    low: float = math.nan
    high: float = math.nan

    @classmethod
    def from_bootstrap(cls, values: np.ndarray) -> Self:
        """Build a percentile interval. `values[0]` is the estimate on the original rows, and the rest are resamples.

        If all resamples agree, the bootstrap carries no information and the interval is undefined.
        """
        resampled = values[1:][np.isfinite(values[1:])]
        if not len(resampled) or np.ptp(resampled) <= _MIN_BOOTSTRAP_RANGE:
            return cls(float(values[0]))
        return cls(float(values[0]), *compute_percentile_interval(resampled))


def estimate_mean(values: np.ndarray, weights: np.ndarray, clusters: np.ndarray) -> Estimate:
    """Return the weighted mean of `values`, with an interval from the cluster-robust variance.

    Boolean `values` get a Wilson interval on the effective sample size. It stays within [0, 1], and has a positive
    width even if no value is true. All arrays have shape [row_count].
    """
    mean = float(np.average(values, weights=weights))
    _, cluster_indices = np.unique(clusters, return_inverse=True)
    cluster_count = int(cluster_indices.max()) + 1
    residuals = np.bincount(cluster_indices, weights * (values - mean)) / weights.sum()
    variance = residuals @ residuals * cluster_count / (cluster_count - 1) if cluster_count > 1 else np.nan
    if values.dtype != bool:
        return Estimate(mean, *compute_normal_interval(mean, np.sqrt(variance)))
    max_sample_size = weights.sum() / weights.min()
    effective_sample_size = min(mean * (1 - mean) / variance, max_sample_size) if variance > 1e-20 else cluster_count
    return Estimate(mean, *compute_wilson_interval(mean, effective_sample_size))


def can_compute_metric(predictions: TargetPredictions, row_mask: np.ndarray) -> bool:
    """Return whether the test rows in `row_mask` are enough for an AUC, or for an R²."""
    if predictions.is_regression:
        return bool(row_mask.sum() >= 2 * _MIN_ROWS_PER_CLASS)
    return bool((np.bincount(predictions.y[row_mask]) >= _MIN_ROWS_PER_CLASS).sum() > 1)
