"""The estimator interface, and the loss and weighting that all estimators share.

`output_count` is the number of classes, or 1 for a regression target.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol, Self, runtime_checkable

import numpy as np
from scipy.special import expit, log_softmax

# Shape [row_count, feature_count]: a NumPy array or a SciPy CSR array. `Estimator.fit` also takes a `RowView`.
type Matrix = Any
# Shape [row_count], or None for equal weights.
type SampleWeight = np.ndarray | None


class ColumnInfo(NamedTuple):
    """What an estimator must know about the columns of its matrix. Both arrays have shape [feature_count].

    Attributes:
        directions: 1 if the output must not fall as the column rises, -1 if it must not rise, and otherwise 0. They
            apply to a binary or regression target.
        missing_indicators: For a one-hot column, the index of the column that is 1 where its category is missing.
            Otherwise -1.
    """

    directions: np.ndarray
    missing_indicators: np.ndarray

    @classmethod
    def create_default(cls, feature_count: int) -> Self:
        """Describe `feature_count` numeric columns without constraints."""
        return cls(np.zeros(feature_count, np.int64), np.full(feature_count, -1))


class Estimator(Protocol):
    """A fitted model. Its state is a dict of arrays, so that it is saved without pickle."""

    @classmethod
    def fit(
        cls,
        x: Matrix,
        y: np.ndarray,
        groups: np.ndarray,
        output_count: int,
        seed: int,
        sample_weight: SampleWeight = None,
        columns: ColumnInfo | None = None,
    ) -> Self:
        """Fit a new estimator.

        Args:
            x: Features, shape [row_count, feature_count].
            y: Class indices below `output_count`, or regression targets if `output_count` is 1. Shape [row_count].
            groups: Shape [row_count]. An internal validation split never divides a group.
            output_count: The number of classes, or 1 for regression.
            seed: Seed of all random choices.
            sample_weight: Shape [row_count], or None for equal weights.
            columns: By default all columns are numeric and unconstrained.
        """

    def predict_logits(self, x: Matrix) -> np.ndarray:
        """Return class logits, or regression outputs in the unit of the target. Shape [row_count, output_count]."""

    def to_state(self) -> dict[str, np.ndarray]:
        """Return the arrays to store."""

    @classmethod
    def from_state(cls, state: Mapping[str, np.ndarray]) -> Self:
        """Restore an estimator from the result of `to_state`."""


@runtime_checkable
class AdditiveEstimator(Protocol):
    """An estimator whose logits decompose into one term for each feature."""

    def compute_contributions(self, x: np.ndarray, contrast: np.ndarray) -> np.ndarray:
        """Attribute `predict_logits(x) @ contrast` to the features, up to a constant.

        Args:
            x: Features, shape [row_count, feature_count].
            contrast: A coefficient for each output, shape [output_count].

        Returns:
            Contributions with the shape of `x`.
        """


def encode_targets(y: np.ndarray, output_count: int) -> np.ndarray:
    """Return `y` with shape [row_count, output_count]: one-hot classes, or a regression target as one column."""
    return y[:, None] if output_count == 1 else np.eye(output_count)[y]


def normalize_weights(sample_weight: SampleWeight, row_count: int) -> np.ndarray:
    """Scale weights to sum to Kish's effective sample size, so that a penalty means the same with and without them."""
    if sample_weight is None:
        return np.ones(row_count)
    return sample_weight * (sample_weight.sum() / max(sample_weight @ sample_weight, 1e-300))


def compute_mean_and_scale(values: np.ndarray, sample_weight: np.ndarray) -> tuple[float, float]:
    """Return the weighted mean and standard deviation. The standard deviation of a constant is returned as 1."""
    mean = np.average(values, weights=sample_weight)
    variance = np.average(np.square(values - mean), weights=sample_weight)
    return float(mean), float(np.sqrt(variance)) or 1.0


def compute_loss_and_gradient(
    logits: np.ndarray, targets: np.ndarray, is_regression: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Compute half the squared error, or the cross-entropy, of each row.

    Args:
        logits: Shape [row_count, column_count]. In classification, a single column is the logit of the positive class.
        targets: The same shape as `logits`: one-hot classes or regression targets.
        is_regression: Whether to use the squared error.

    Returns:
        The losses, shape [row_count], and their gradient with respect to `logits`.
    """
    if is_regression:
        return np.square(logits - targets)[:, 0] / 2, logits - targets
    if logits.shape[1] == 1:
        return (np.logaddexp(0, logits) - targets * logits)[:, 0], expit(logits) - targets
    log_probabilities = log_softmax(logits, axis=1)
    return -(log_probabilities * targets).sum(axis=1), np.exp(log_probabilities) - targets
