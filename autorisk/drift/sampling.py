"""Sample weights, effective sample size, monthly periods and deterministic subsampling."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from autorisk.clock import convert_utc_to_local
from autorisk.data.dataset import Dataset
from autorisk.data.samples import get_local_timezone
from autorisk.io.parsing.timestamps import TimestampKind

MAX_MEASURED_SAMPLES = 3000  # a larger set is subsampled before its inputs are measured
UNDATED_PERIOD = "all"  # the single period of samples whose cut-offs are not dates


@dataclass
class WeightedSample:
    """The weight, cluster and month of each row of a statistical sample. All arrays have shape [row_count].

    Attributes:
        weights: Non-negative sample weights.
        clusters: Index of each row's user or group. Rows of one cluster are not independent.
        periods: Month of each row's cut-off as `datetime64[M]`, or NaT.
    """

    weights: np.ndarray
    clusters: np.ndarray
    periods: np.ndarray

    @classmethod
    def from_dataset(cls, dataset: Dataset) -> Self:
        """Describe the samples of `dataset`."""
        samples = dataset.samples
        weights = samples.get_weights(np.zeros(len(samples), bool))
        return cls(weights, samples.compute_clusters(), get_periods(dataset))

    def compute_effective_size(self, mask: np.ndarray | None = None) -> float:
        """Return Kish's effective sample size over the cluster totals of the rows in `mask` (by default, all rows)."""
        rows = slice(None) if mask is None else mask
        cluster_weights = np.bincount(self.clusters[rows], self.weights[rows])
        return float(cluster_weights.sum() ** 2 / (np.square(cluster_weights).sum() or 1))

    def compute_mean(self, values: np.ndarray) -> float | None:
        """Return the weighted mean of the non-NaN `values`, or None if their total weight is 0."""
        weights = self.weights * ~np.isnan(values)
        if not weights.any():
            return None
        return float(np.average(np.nan_to_num(values), weights=weights))

    def select(self, indices: np.ndarray) -> WeightedSample:
        """Return the rows at `indices`, with the clusters renumbered from 0."""
        _, clusters = np.unique(self.clusters[indices], return_inverse=True)
        return WeightedSample(self.weights[indices], clusters, self.periods[indices])


def subsample_indices(indices: np.ndarray, max_count: int) -> np.ndarray:
    """Return `indices` if there are at most `max_count`, and otherwise a sorted random subset with a fixed seed."""
    if len(indices) <= max_count:
        return indices
    return np.sort(np.random.default_rng(0).choice(indices, max_count, replace=False))


def get_periods(dataset: Dataset) -> np.ndarray:
    """Return the month of each sample's cut-off in local time, or NaT if the cut-offs are not dates."""
    samples = dataset.samples
    if samples.as_of is None or samples.timestamp_kind in (None, TimestampKind.COUNTER):
        return np.full(len(samples), "NaT", "datetime64[M]")
    timezone = get_local_timezone(dataset.config)
    local_times = samples.as_of
    if timezone and samples.timestamp_kind == TimestampKind.ZONED:
        local_times = convert_utc_to_local(samples.as_of, timezone)
    return local_times.astype("datetime64[us]").astype("datetime64[M]")


def group_by_period(periods: np.ndarray) -> dict[str, np.ndarray]:
    """Return the row indices of each month, in chronological order, under keys such as `2025-03`."""
    if np.isnat(periods).all():
        return {UNDATED_PERIOD: np.arange(len(periods))}
    order = np.argsort(periods, kind="stable")
    months, starts = np.unique(periods[order], return_index=True)
    return dict(zip(map(str, months), np.split(order, starts[1:]), strict=True))
