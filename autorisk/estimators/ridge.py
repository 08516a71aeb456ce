"""L2-penalised logistic and linear regression, solved with L-BFGS.

The penalty is parameterised by the prior variance of the logit: penalty = total feature variance / prior variance.
"""

import numpy as np
from scipy import sparse
lazy from scipy.optimize import Bounds, minimize

from autorisk.estimators.base import (
    Matrix,
    SampleWeight,
    compute_loss_and_gradient,
    compute_mean_and_scale,
    normalize_weights,
)
from autorisk.estimators.cross_validation import assign_folds

_CANDIDATE_PRIOR_VARIANCES = 0.1 * 3.0 ** np.arange(11)  # From the strongest penalty to the weakest.
# About the logit variance of a good risk score. A few hundred labels cannot give a better estimate.
_DEFAULT_PRIOR_VARIANCE = 1.0
_VALIDATION_FOLD_COUNT = 4
_MIN_ROWS_FOR_SINGLE_VALIDATION_FOLD = 5000
_BIAS_PENALTY = 0.01  # Keeps the logit of a class without rows finite.
_MAX_ITERATIONS = 100
_GRADIENT_TOLERANCE = 0.02  # In standard errors of a weight.


class RidgeSolver:
    """Fits one design matrix under one or several penalties.

    Internally, parameters have shape [feature_count + 1, logit_count] with the bias in the last row. `logit_count` is 1
    for regression and for two classes. The public methods return weights of shape [feature_count, output_count] and a
    bias of shape [output_count].
    """

    def __init__(
        self,
        x: Matrix,
        y: np.ndarray,
        output_count: int,
        sample_weight: SampleWeight,
        directions: np.ndarray | None = None,
    ) -> None:
        """Prepare the problem. `directions` restricts the sign of each weight; see `ColumnInfo`."""
        self._bounds = None
        if directions is not None and directions.any():
            signs = np.append(directions, 0)
            self._bounds = Bounds(np.where(signs > 0, 0, -np.inf), np.where(signs < 0, 0, np.inf))
        self._x = x
        self._y = y
        self._output_count = output_count
        self._sample_weight = normalize_weights(sample_weight, len(y))
        if output_count == 1:
            self._y_mean, self._y_scale = compute_mean_and_scale(y, self._sample_weight)
            self._targets = (y[:, None] - self._y_mean) / self._y_scale
        else:
            first_column = 1 if output_count == 2 else 0
            self._targets = np.eye(output_count)[y][:, first_column:]
        mean_squares = x.power(2).mean(axis=0) if sparse.issparse(x) else np.einsum("ij,ij->j", x, x) / len(y)
        self._total_variance = max(float(mean_squares.sum() - np.square(x.mean(axis=0)).sum()), 1e-6)
        target_variance = max(self._targets.var(axis=0).mean(), 0.01)
        self._hessian_diagonal = np.append(mean_squares, 1) * self._sample_weight.sum() * target_variance

    def fit_with_validation(self, groups: np.ndarray, seed: int) -> tuple[np.ndarray, np.ndarray]:
        """Weaken the penalty until the validation loss rises, then refit on all rows with the best penalty."""
        validation_masks = self._make_validation_masks(groups, seed)
        solutions = [self._make_zero_parameters()] * len(validation_masks)
        best_loss = np.inf
        best_penalty = 0.0
        best_solution = solutions[0]
        for prior_variance in _CANDIDATE_PRIOR_VARIANCES:
            penalty = self._total_variance / prior_variance
            solutions = [
                self._solve(penalty, self._sample_weight * ~mask, warm_start)
                for mask, warm_start in zip(validation_masks, solutions, strict=True)
            ]
            loss = sum(
                self._compute_loss_and_gradient(solution)[0] @ (self._sample_weight * mask)
                for mask, solution in zip(validation_masks, solutions, strict=True)
            )
            loss += np.log(prior_variance / _DEFAULT_PRIOR_VARIANCE) ** 2  # A log-normal hyperprior.
            if loss >= best_loss:
                break
            best_loss = loss
            best_penalty = penalty
            best_solution = solutions[0]
        return self._unpack_parameters(self._solve(best_penalty, self._sample_weight, best_solution))

    def fit_with_prior(self, prior_variance: float) -> tuple[np.ndarray, np.ndarray]:
        """Fit with the penalty that corresponds to `prior_variance`, without validation."""
        penalty = self._total_variance / prior_variance
        return self._unpack_parameters(self._solve(penalty, self._sample_weight, self._make_zero_parameters()))

    def _make_validation_masks(self, groups: np.ndarray, seed: int) -> list[np.ndarray]:
        strata = np.zeros(len(self._y), np.int64) if self._output_count == 1 else self._y
        fold_indices = assign_folds(groups, strata[:, None], _VALIDATION_FOLD_COUNT, seed)
        mask_count = _VALIDATION_FOLD_COUNT if len(self._y) < _MIN_ROWS_FOR_SINGLE_VALIDATION_FOLD else 1
        return [fold_indices == fold for fold in range(mask_count)]

    def _make_zero_parameters(self) -> np.ndarray:
        return np.zeros((len(self._hessian_diagonal), self._targets.shape[1]))

    def _solve(self, penalty: float, sample_weight: np.ndarray, initial: np.ndarray) -> np.ndarray:
        """Minimise the penalised loss. A diagonal preconditioner scales each parameter by about its standard error."""
        penalties = np.append(np.full(len(initial) - 1, penalty), _BIAS_PENALTY)[:, None]
        preconditioner = 1 / np.sqrt(self._hessian_diagonal[:, None] + penalties)

        def compute_objective(scaled_parameters: np.ndarray) -> tuple[float, np.ndarray]:
            parameters = scaled_parameters.reshape(initial.shape) * preconditioner
            losses, logit_gradient = self._compute_loss_and_gradient(parameters)
            logit_gradient *= sample_weight[:, None]
            weight_gradient = self._x.T @ logit_gradient.astype(np.float32)
            gradient = np.vstack([weight_gradient, logit_gradient.sum(axis=0)]) + penalties * parameters
            objective = losses @ sample_weight + (penalties * np.square(parameters)).sum() / 2
            return objective, (gradient * preconditioner).ravel()

        options = {"maxiter": _MAX_ITERATIONS, "gtol": _GRADIENT_TOLERANCE, "ftol": 1e-7}
        scaled_initial = (initial / preconditioner).ravel()
        result = minimize(
            compute_objective, scaled_initial, jac=True, method="L-BFGS-B", bounds=self._bounds, options=options
        )
        return result.x.reshape(initial.shape) * preconditioner

    def _compute_loss_and_gradient(self, parameters: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        logits = self._x @ parameters[:-1].astype(np.float32) + parameters[-1]
        return compute_loss_and_gradient(logits, self._targets, is_regression=self._output_count == 1)

    def _unpack_parameters(self, parameters: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the weights and the bias, with one column for each output and in the unit of the target."""
        if self._output_count == 1:
            return parameters[:-1] * self._y_scale, parameters[-1] * self._y_scale + self._y_mean
        if self._output_count == 2:
            parameters = np.hstack([np.zeros_like(parameters), parameters])
        return parameters[:-1], parameters[-1]


def fit_ridge(
    x: np.ndarray,
    y: np.ndarray,
    output_count: int,
    sample_weight: SampleWeight,
    penalty_scale: float = 1,
    directions: np.ndarray | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Fit a regression with a fixed penalty.

    Args:
        x: Features, shape [row_count, feature_count]. It is centred in place, because it may be large.
        y: Class indices or regression targets, shape [row_count].
        output_count: The number of classes, or 1 for regression.
        sample_weight: Shape [row_count], or None for equal weights.
        penalty_scale: Multiplies the default penalty, which suits a good risk score.
        directions: The sign that each weight must have, or 0 for either. Shape [feature_count].

    Returns:
        The weights, shape [feature_count, output_count], and the bias, shape [output_count], for the uncentred `x`.
    """
    mean = x.mean(axis=0)
    x -= mean
    prior_variance = _DEFAULT_PRIOR_VARIANCE / penalty_scale
    if output_count == 1:
        prior_variance /= 4  # The prediction of a standardised target varies less than a logit.
    solver = RidgeSolver(x.astype(np.float32, copy=False), y, output_count, sample_weight, directions)
    weights, bias = solver.fit_with_prior(prior_variance)
    return weights, bias - mean @ weights
