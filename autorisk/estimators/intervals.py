"""95% confidence intervals, and the cluster bootstrap that the percentile intervals come from."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from autorisk.utils.progress import log_progress

Z_95 = 1.96
_INTERVAL_QUANTILES = (0.025, 0.975)
_MIN_RESAMPLES = 200
_MAX_RESAMPLES = 1000
_TOTAL_RESAMPLED_ROWS = 30_000_000  # Sets the default number of resamples, between the two limits above.
_WEIGHT_CHUNK_SIZE = 4_000_000  # Matrix entries in one chunk of resamples.
_DISPLAY_DECIMALS = 3
_MAX_DISPLAY_DECIMALS = 6


class Interval(NamedTuple):
    """The bounds of a 95% confidence interval."""

    low: float
    high: float


@dataclass
class Lift:
    """The difference between two methods' metrics on the same rows, with a 95% interval from a paired bootstrap."""

    value: float
    low: float
    high: float

    @classmethod
    def from_bootstrap(cls, differences: np.ndarray) -> Self:
        """Build a lift from `differences`: the first is on the original rows, and the others are on resamples."""
        return cls(float(differences[0]), *compute_percentile_interval(differences[1:]))

    def __str__(self) -> str:
        value, low, high = format_signed(self.value, self.low, self.high)
        return f"{value} ({low} to {high})"

    @property
    def is_gain(self) -> bool:
        """Whether the interval is above zero. With `is_loss`, this is the only test of significance of a difference."""
        return bool(self.low > 0)

    @property
    def is_loss(self) -> bool:
        """Whether the interval is below zero."""
        return bool(self.high < 0)


def format_signed(*numbers: float, decimals: int = _DISPLAY_DECIMALS) -> list[str]:
    """Format `numbers` with their signs and at least `decimals` decimals, so that only zero is displayed as zero.

    All get the same number of decimals. A number that would need over `_MAX_DISPLAY_DECIMALS` gets an exponent.
    """
    regular_numbers = [number for number in numbers if round(number, _MAX_DISPLAY_DECIMALS)]
    while not all(round(number, decimals) for number in regular_numbers):
        decimals += 1
    return [
        f"{number:+z.{decimals}f}" if round(number, decimals) or not number else f"{number:+.0e}" for number in numbers
    ]


def iter_bootstrap_weights(
    clusters: np.ndarray, sample_weight: np.ndarray, seed: int, resample_count: int | None = None
) -> Iterator[np.ndarray]:
    """Yield the row weights of cluster bootstrap resamples, in chunks of bounded size.

    Args:
        clusters: The cluster of each row, shape [row_count]. The rows of a cluster are drawn together.
        sample_weight: Shape [row_count].
        seed: Seed of the draws.
        resample_count: Defaults to 1,000, and to as few as 200 for many rows.

    Yields:
        `sample_weight` times the number of draws of each row's cluster: float32, shape [row_count, resamples in chunk].
    """
    unique_clusters, cluster_indices = np.unique(clusters, return_inverse=True)
    cluster_count = len(unique_clusters)
    row_count = len(cluster_indices)
    rng = np.random.default_rng(seed)
    resample_count = resample_count or int(np.clip(_TOTAL_RESAMPLED_ROWS / row_count, _MIN_RESAMPLES, _MAX_RESAMPLES))
    max_chunk_size = max(1, _WEIGHT_CHUNK_SIZE // row_count)
    chunk_sizes = [min(max_chunk_size, resample_count - start) for start in range(0, resample_count, max_chunk_size)]
    for chunk_size in log_progress(chunk_sizes, "Bootstrapping", "resamples", resample_count, int):
        draws = rng.integers(cluster_count, size=(chunk_size, cluster_count))
        draw_counts = np.stack([np.bincount(draw, minlength=cluster_count) for draw in draws], axis=1, dtype=np.float32)
        yield draw_counts[cluster_indices] * sample_weight[:, None].astype(np.float32)


def compute_percentile_interval(resampled: np.ndarray) -> Interval:
    """Return the percentile bootstrap interval of a statistic's values on resamples, ignoring NaN."""
    low, high = np.nanquantile(resampled, _INTERVAL_QUANTILES)
    return Interval(float(low), float(high))


def compute_wilson_interval(rate: float, sample_size: float) -> Interval:
    """Return the Wilson score interval of a proportion. It stays in [0, 1], and is not empty at a `rate` of 0 or 1.

    Args:
        rate: The observed proportion.
        sample_size: The (effective) number of independent observations.
    """
    center = rate + Z_95**2 / (2 * sample_size)
    half_width = Z_95 * np.sqrt(rate * (1 - rate) / sample_size + (Z_95 / (2 * sample_size)) ** 2)
    bounds = np.array([center - half_width, center + half_width]) / (1 + Z_95**2 / sample_size)
    return Interval(*np.clip(bounds, 0, 1).round(12).tolist())  # Rounded, so that a bound of 0 or 1 is exact.


def compute_normal_interval(mean: float, standard_error: float) -> Interval:
    """Return the normal approximation interval of an estimate."""
    return Interval(float(mean - Z_95 * standard_error), float(mean + Z_95 * standard_error))
