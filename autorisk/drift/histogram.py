"""Weighted histograms, the population stability index (PSI) and the G-test between two histograms."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.special import chdtrc, xlogy

from autorisk.drift.sampling import WeightedSample, group_by_period
from autorisk.drift.statistics import Observations
from autorisk.fields.tokens import MISSING_TOKEN, RESERVED_TOKEN_COUNT, UNKNOWN_TOKEN
from autorisk.utils.frequencies import find_top_values
from autorisk.utils.rounding import round_significant

WATCH_P_VALUE = 1e-3  # a difference with a higher p-value is not reported
MAX_STORED_VALUE = 1e300  # JSON has no infinity
_MAX_TOKEN_BINS = 15
_MIN_BIN_PROPORTION = 1e-4  # keeps the PSI finite when a bin is empty
_MAX_TRAINING_PSI = 1.0  # so that one corrupt training month cannot mask all later drift


class HistogramShift(NamedTuple):
    """The difference between two histograms: its effect size and its significance."""

    psi: float
    p_value: float


@dataclass(frozen=True)
class Histogram:
    """The distribution of recent values. A sample's weight is divided equally among its values.

    Attributes:
        bin_edges: Edges of a numeric histogram. Bin 0 holds the missing values.
        tokens: Tokens of a categorical histogram, one for each bin. A final bin holds all other tokens.
        proportions: Fraction of the total weight in each bin.
        effective_size: Effective number of independent samples behind `proportions`.
        max_training_psi: Highest significant PSI of one training month against the full training period.
    """

    bin_edges: list[float] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    proportions: list[float] = field(default_factory=list)
    effective_size: float = 0.0
    max_training_psi: float = 0.0

    def count(self, observations: Observations, sample: WeightedSample) -> Histogram:
        """Return the histogram of the recent `observations` over the bins of this one."""
        mask = observations.is_recent & (sample.weights[observations.sample_indices] > 0)
        sample_indices = observations.sample_indices[mask]
        values = observations.values[mask]
        if observations.is_categorical:
            bin_by_token = np.full(max(values.max(initial=0), *self.tokens) + 1, len(self.tokens))
            bin_by_token[self.tokens] = np.arange(len(self.tokens))
            bin_indices = bin_by_token[values]
            bin_count = len(self.tokens) + 1
        else:
            bin_indices = _assign_bins(values, np.array(self.bin_edges))
            bin_count = len(self.bin_edges) + 2
        value_counts = np.bincount(sample_indices, minlength=len(sample.weights))
        bin_weights = np.bincount(bin_indices, sample.weights[sample_indices] / value_counts[sample_indices], bin_count)
        return replace(
            self,
            proportions=(bin_weights / (bin_weights.sum() or 1)).round(5).tolist(),
            effective_size=round(sample.compute_effective_size(value_counts > 0), 1),
        )

    def compare(self, other: Histogram) -> HistogramShift:
        """Return the PSI of `other`, which must have the same bins, and the p-value of a G-test of homogeneity."""
        if not self.effective_size or not other.effective_size:
            return HistogramShift(psi=0.0, p_value=1.0)
        counts = np.array([np.multiply(histogram.proportions, histogram.effective_size) for histogram in (self, other)])
        counts = counts[:, counts.any(axis=0)]
        expected_counts = np.outer(counts.sum(axis=1), counts.sum(axis=0)) / counts.sum()
        g_statistic = max(0, 2 * xlogy(counts, counts / expected_counts).sum())
        degrees_of_freedom = max(1, counts.shape[1] - 1)
        psi = _compute_psi_from_proportions(np.array(self.proportions), np.array(other.proportions))
        return HistogramShift(psi, float(chdtrc(degrees_of_freedom, g_statistic)))

    def to_state(self) -> dict[str, Any]:
        """Return the stored form, which consists of JSON values."""
        return {
            "bin_edges": self.bin_edges,
            "tokens": self.tokens,
            "proportions": self.proportions,
            "effective_size": self.effective_size,
            "max_training_psi": self.max_training_psi,
        }

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        """Restore a histogram from the result of `to_state`."""
        return cls(
            bin_edges=list(map(float, state["bin_edges"])),
            tokens=list(map(int, state["tokens"])),
            proportions=list(map(float, state["proportions"])),
            effective_size=float(state["effective_size"]),
            max_training_psi=float(state["max_training_psi"]),
        )


def fit_histogram(observations: Observations, sample: WeightedSample) -> Histogram:
    """Build the reference histogram of training values: deciles for numbers, or the most frequent tokens."""
    observations = Observations(*(column[observations.is_recent] for column in observations))
    if observations.is_categorical:
        token_counts = np.bincount(observations.values, minlength=RESERVED_TOKEN_COUNT)[RESERVED_TOKEN_COUNT:]
        top_tokens = RESERVED_TOKEN_COUNT + find_top_values(token_counts, _MAX_TOKEN_BINS)
        bins = Histogram(tokens=[MISSING_TOKEN, UNKNOWN_TOKEN, *top_tokens.tolist()])
    else:
        bins = Histogram(bin_edges=_compute_decile_edges(observations.values, digits=4).tolist())
    histogram = bins.count(observations, sample)

    max_psi = 0.0
    for indices in group_by_period(sample.periods).values():
        month_weights = np.zeros_like(sample.weights)
        month_weights[indices] = sample.weights[indices]
        shift = histogram.compare(bins.count(observations, replace(sample, weights=month_weights)))
        if shift.p_value < WATCH_P_VALUE:
            max_psi = max(max_psi, min(round_finite(shift.psi, 2), _MAX_TRAINING_PSI))
    return replace(histogram, max_training_psi=max_psi)


def compute_psi(expected: np.ndarray, actual: np.ndarray) -> float:
    """Return the PSI of `actual` over the deciles of `expected`. NaN has its own bin. An empty array gives 0."""
    if not len(expected) or not len(actual):
        return 0.0
    bin_edges = _compute_decile_edges(np.asarray(expected, np.float64))

    def compute_proportions(values: np.ndarray) -> np.ndarray:
        bin_indices = _assign_bins(np.asarray(values, np.float64), bin_edges)
        return np.bincount(bin_indices, minlength=len(bin_edges) + 2) / len(values)

    return _compute_psi_from_proportions(compute_proportions(expected), compute_proportions(actual))


def round_finite(value: float, digits: int) -> float:
    """Clip `value` to `MAX_STORED_VALUE`, and round it to `digits` significant digits."""
    return round_significant(min(value, MAX_STORED_VALUE), digits)


def _compute_decile_edges(values: np.ndarray, digits: int = 17) -> np.ndarray:
    """Return the deciles as bin edges.

    A value that spans several deciles gets a bin of its own, so that a shift in either direction is detected.
    """
    finite_values = values[np.isfinite(values)]
    deciles = np.quantile(finite_values, np.arange(1, 10) / 10) if len(finite_values) else []
    edges, counts = np.unique([round_finite(decile, digits) for decile in deciles], return_counts=True)
    return np.union1d(edges, np.nextafter(edges[counts > 1], -np.inf))


def _assign_bins(values: np.ndarray, bin_edges: np.ndarray) -> np.ndarray:
    """Return the bin index of each value, with 0 for NaN."""
    return np.where(np.isnan(values), 0, 1 + np.searchsorted(bin_edges, values))


def _compute_psi_from_proportions(expected: np.ndarray, actual: np.ndarray) -> float:
    expected = np.maximum(expected, _MIN_BIN_PROPORTION)
    actual = np.maximum(actual, _MIN_BIN_PROPORTION)
    return float(np.sum((actual - expected) * np.log(actual / expected)))
