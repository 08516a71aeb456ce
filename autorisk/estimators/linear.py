"""Linear estimators: logistic regression for classes, and linear regression for a numeric target.

See `Estimator` for the arguments of their methods. `weights` has shape [term_count, output_count], and `bias` has shape
[output_count].
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import sparse

from autorisk.estimators.base import ColumnInfo, Matrix, SampleWeight, encode_targets, normalize_weights
from autorisk.estimators.ridge import RidgeSolver, fit_ridge
from autorisk.estimators.row_views import RowView, count_cells, iter_row_slices, subsample_rows
from autorisk.features.tfidf import compute_tfidf, fit_idf

_SPLINE_KNOTS = (-0.8, 0.0, 0.8)  # In standard deviations.
_KNOT_PRIOR_SCALE = 0.8  # The prior scale of a knot's coefficient, relative to that of a linear term.
# These limits bound the memory of a fit. A linear model gains little from more.
_MAX_FIT_CELLS = 32_000_000
_MAX_RANK_RIDGE_ROWS = 200_000
_MAX_BASIS_CELLS = 64_000_000
_MIN_BASIS_TERMS = 1000  # Takes precedence over `_MAX_BASIS_CELLS`.
_PREDICTION_CHUNK_SIZE = 48  # Rows of a wide matrix that fit in the CPU cache.
_BASELINE_PRIOR_VARIANCE = 10


@dataclass
class LinearEstimator:
    """A regression whose L2 penalty is selected by validation."""

    weights: np.ndarray
    bias: np.ndarray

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
        """Fit on standardised features if `x` is dense. The returned weights apply to the unstandardised `x`."""
        x, y, groups, sample_weight = _load_training_rows(x, y, groups, sample_weight, seed)
        directions = columns.directions if columns and columns.directions.any() else None
        if sparse.issparse(x):
            return cls(*RidgeSolver(x, y, output_count, sample_weight, directions).fit_with_validation(groups, seed))
        mean = x.mean(axis=0, dtype=np.float64)
        std = x.std(axis=0, dtype=np.float64)
        inverse_std = (std > 1e-6 * np.abs(mean)) / np.maximum(std, 1e-12)  # 0 for a constant feature.
        standardized = ((x - mean.astype(x.dtype)) * inverse_std.astype(x.dtype)).astype(np.float32, copy=False)
        # On the principal axes, the optimiser needs a tenth of the iterations. Sign constraints do not rotate.
        if len(x) > x.shape[1] and directions is None:
            principal_axes = np.linalg.eigh(standardized.T @ standardized).eigenvectors
            solver = RidgeSolver(standardized @ principal_axes, y, output_count, sample_weight)
            weights, bias = solver.fit_with_validation(groups, seed)
            weights = principal_axes @ weights
        else:
            solver = RidgeSolver(standardized, y, output_count, sample_weight, directions)
            weights, bias = solver.fit_with_validation(groups, seed)
        weights = weights * inverse_std[:, None]
        return cls(weights, bias - mean @ weights)

    def predict_logits(self, x: Matrix) -> np.ndarray:
        return x @ self.weights + self.bias

    def to_state(self) -> dict[str, np.ndarray]:
        return {"weights": self.weights, "bias": self.bias}

    @classmethod
    def from_state(cls, state: Mapping[str, np.ndarray]) -> Self:
        return cls(state["weights"], state["bias"])


@dataclass
class RankRidge:
    """An adaptive ridge regression on a linear spline basis of rank-normalised features.

    A term's penalty decreases with its marginal correlation with the target, so that hundreds of uninformative features
    do not dilute the few informative ones. That selection would bias a validation loss, so the penalty is fixed.

    The terms are the features, followed by their absolute distances from each of the three knots. A feature with a
    monotone constraint has only its linear term. With many rows, the terms with the lowest correlations are dropped.
    """

    weights: np.ndarray
    bias: np.ndarray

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
        rows = subsample_rows(len(y), _MAX_RANK_RIDGE_ROWS, seed)
        row_weights = normalize_weights(sample_weight, len(y))[rows]
        x = RowView(x, rows)
        y = y[rows]
        feature_count = x.shape[1]
        group_count = len(np.unique(groups[rows]))
        mean, std, correlations = _summarize_spline_basis(x, encode_targets(y, output_count), row_weights)
        relevance = np.sqrt(np.square(correlations).mean(axis=1) + 1 / group_count)
        relevance[feature_count:] *= _KNOT_PRIOR_SCALE

        directions = (columns or ColumnInfo.create_default(feature_count)).directions
        is_allowed = np.append(np.ones(feature_count, bool), np.tile(directions == 0, len(_SPLINE_KNOTS)))
        ranking = np.argsort(-relevance, kind="stable")
        terms = np.sort(ranking[is_allowed[ranking]][: max(_MIN_BASIS_TERMS, _MAX_BASIS_CELLS // len(y))])
        prior_scale = relevance[terms] / std[terms]
        basis = np.empty((len(y), len(terms)), np.float32)
        for chunk in iter_row_slices(x):
            basis[chunk] = _build_spline_basis(x[chunk]).take(terms, axis=1)
        basis -= mean[terms].astype(np.float32)
        basis *= prior_scale.astype(np.float32)

        penalty_scale = (len(y) / group_count) ** 0.5  # The rows of one group are not independent.
        term_directions = directions[terms % feature_count]
        term_weights, bias = fit_ridge(basis, y, output_count, row_weights, penalty_scale, term_directions)
        weights = np.zeros((len(mean), output_count))
        weights[terms] = term_weights * prior_scale[:, None]
        return cls(weights.astype(np.float32), bias - mean @ weights)

    def predict_logits(self, x: Matrix) -> np.ndarray:
        linear_weights, *knot_weights = np.split(self.weights, 1 + len(_SPLINE_KNOTS))
        logits = x @ linear_weights + self.bias
        for start in range(0, len(x), _PREDICTION_CHUNK_SIZE):
            rows = slice(start, start + _PREDICTION_CHUNK_SIZE)
            for knot, weights in zip(_SPLINE_KNOTS, knot_weights, strict=True):
                logits[rows] += np.abs(x[rows] - knot) @ weights
        return logits

    def compute_contributions(self, x: np.ndarray, contrast: np.ndarray) -> np.ndarray:
        linear_weights, *knot_weights = np.split((self.weights @ contrast).astype(np.float32), 1 + len(_SPLINE_KNOTS))
        knot_terms = (np.abs(x - knot) * weights for knot, weights in zip(_SPLINE_KNOTS, knot_weights, strict=True))
        return x * linear_weights + sum(knot_terms)

    def to_state(self) -> dict[str, np.ndarray]:
        return {"weights": self.weights, "bias": self.bias}

    @classmethod
    def from_state(cls, state: Mapping[str, np.ndarray]) -> Self:
        return cls(state["weights"], state["bias"])


@dataclass
class RobustLinearEstimator:
    """A regression on the user's features, after robust asinh scaling and with missing-value indicators."""

    center: np.ndarray
    scale: np.ndarray
    weights: np.ndarray
    bias: np.ndarray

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
        x, y, groups, sample_weight = _load_training_rows(x, y, groups, sample_weight, seed)
        center, scale = fit_robust_scale(x)
        scaled = scale_asinh(x, center, scale).astype(np.float32)
        linear = LinearEstimator.fit(scaled, y, groups, output_count, seed, sample_weight, _describe_scaled(x, columns))
        return cls(center, scale, linear.weights, linear.bias)

    def predict_logits(self, x: Matrix) -> np.ndarray:
        return scale_asinh(x, self.center, self.scale) @ self.weights + self.bias

    def compute_contributions(self, x: np.ndarray, contrast: np.ndarray) -> np.ndarray:
        terms = scale_asinh(x, self.center, self.scale) * (self.weights @ contrast)
        value_terms, missing_terms = np.hsplit(terms, 2)
        return value_terms + missing_terms

    def to_state(self) -> dict[str, np.ndarray]:
        return {"center": self.center, "scale": self.scale, "weights": self.weights, "bias": self.bias}

    @classmethod
    def from_state(cls, state: Mapping[str, np.ndarray]) -> Self:
        return cls(state["center"], state["scale"], state["weights"], state["bias"])


class BaselineCalibrator(RobustLinearEstimator):
    """Maps the user's existing score to a logit. The map is strictly monotonic, so it preserves the ranking."""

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
        x = x[:]
        center, scale = fit_robust_scale(x)
        observed = x[~np.isnan(x)]
        is_probability = len(observed) > 0 and observed.min() >= 0 and observed.max() <= 1
        if output_count == 1:
            scale = scale * 100  # asinh is then almost linear, as suits a prediction of the target.
        elif is_probability and center[0] < 0.4:
            # asinh is then almost logarithmic, and the logit of a small probability is its logarithm.
            center = np.zeros(1)
            scale = scale / 20
        scaled = scale_asinh(x, center, scale)
        values, is_missing = np.hsplit(scaled, 2)
        # A missing score counts as the mean score, plus whatever its indicator learns. `center` is not always typical.
        fill_values = values.sum(axis=0) / (1 - is_missing).sum(axis=0).clip(1)
        values += is_missing * fill_values
        mean = scaled.mean(axis=0)
        inverse_std = 1 / np.maximum(scaled.std(axis=0), 1e-9)
        directions = _describe_scaled(x, columns).directions
        solver = RidgeSolver((scaled - mean) * inverse_std, y, output_count, sample_weight, directions)
        weights, bias = solver.fit_with_prior(_BASELINE_PRIOR_VARIANCE)
        weights = weights * inverse_std[:, None]
        bias = bias - mean @ weights
        value_weights, indicator_weights = np.split(weights, 2)
        indicator_weights += value_weights * fill_values[:, None]
        return cls(center, scale, weights, bias)


@dataclass
class TfidfEstimator:
    """A regression on the TF-IDF of token counts."""

    idf: np.ndarray
    weights: np.ndarray
    bias: np.ndarray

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
        x, y, groups, sample_weight = _load_training_rows(x, y, groups, sample_weight, seed)
        idf = fit_idf(x)
        linear = LinearEstimator.fit(compute_tfidf(x, idf), y, groups, output_count, seed, sample_weight)
        return cls(idf, linear.weights, linear.bias)

    def predict_logits(self, x: Matrix) -> np.ndarray:
        return compute_tfidf(x, self.idf) @ self.weights + self.bias

    def to_state(self) -> dict[str, np.ndarray]:
        return {"idf": self.idf, "weights": self.weights, "bias": self.bias}

    @classmethod
    def from_state(cls, state: Mapping[str, np.ndarray]) -> Self:
        return cls(state["idf"], state["weights"], state["bias"])


def fit_robust_scale(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each column's median and interdecile range, ignoring NaN. A range of 0 is returned as 1."""
    is_empty_column = np.isnan(x).all(axis=0)
    low, median, high = np.nanquantile(np.where(is_empty_column, 0, x), [0.1, 0.5, 0.9], axis=0)
    return median, np.where(high > low, high - low, 1)


def scale_asinh(x: np.ndarray, center: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """Compress outliers with asinh, and append a missing-value indicator for each column.

    Returns:
        Shape [row_count, 2 * column_count]: the scaled values with 0 for NaN, then the indicators.
    """
    return np.hstack([np.nan_to_num(np.arcsinh((x - center) / scale)), np.isnan(x)])


def _describe_scaled(x: np.ndarray, columns: ColumnInfo | None) -> ColumnInfo:
    """Describe the result of `scale_asinh(x, ...)`: the values keep their directions, and the indicators have none."""
    scaled_columns = ColumnInfo.create_default(2 * x.shape[1])
    if columns:
        scaled_columns.directions[: x.shape[1]] = columns.directions
    return scaled_columns


def _load_training_rows(
    x: Matrix, y: np.ndarray, groups: np.ndarray, sample_weight: SampleWeight, seed: int
) -> tuple[Matrix, np.ndarray, np.ndarray, SampleWeight]:
    """Read the rows of `x` into memory, or a random subset if it has more than `_MAX_FIT_CELLS` values."""
    cell_count = count_cells(x)
    if cell_count <= _MAX_FIT_CELLS:
        return x[:] if isinstance(x, RowView) else x, y, groups, sample_weight
    rows = subsample_rows(len(y), len(y) * _MAX_FIT_CELLS // cell_count, seed)
    return x[rows], y[rows], groups[rows], None if sample_weight is None else sample_weight[rows]


def _build_spline_basis(x: np.ndarray) -> np.ndarray:
    return np.hstack([x, *(np.abs(x - knot) for knot in _SPLINE_KNOTS)])


def _summarize_spline_basis(
    x: Matrix, targets: np.ndarray, row_weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each term's mean, its scale, and its correlations with `targets`, shape [term_count, output_count]."""
    targets = (targets - np.average(targets, axis=0, weights=row_weights)) / targets.std(axis=0).clip(1e-12)
    weighted_targets = (targets * row_weights[:, None] / row_weights.sum()).astype(np.float32)
    term_count = x.shape[1] * (1 + len(_SPLINE_KNOTS))
    mean = np.zeros(term_count)
    mean_squares = np.zeros(term_count)
    covariances = np.zeros((term_count, targets.shape[1]))
    for chunk in iter_row_slices(x):
        basis = _build_spline_basis(x[chunk])
        mean += basis.sum(axis=0) / len(targets)
        mean_squares += np.einsum("ij,ij->j", basis, basis) / len(targets)
        covariances += basis.T @ weighted_targets[chunk]
    scale = np.sqrt((mean_squares - np.square(mean)).clip(0)) + 0.2  # The offset limits the scale of a rare flag.
    return mean, scale, covariances / scale[:, None]
