"""Stacking: a calibrated, non-negative combination of the base estimators' out-of-fold logits.

`base_logits` maps the name of a base estimator to its logits, shape [row_count, output_count].
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import softmax
lazy from scipy.optimize import minimize

from autorisk.estimators.base import (
    SampleWeight,
    compute_loss_and_gradient,
    compute_mean_and_scale,
    encode_targets,
    normalize_weights,
)
from autorisk.estimators.ensembles import EVERYTHING, WITHOUT_NETWORK, get_prior_weight, uses_network
from autorisk.estimators.metrics import compute_primary_metric

# The penalties are in units of the summed loss, so that many labels outweigh them.
_PRIOR_RATIO_PENALTY = 100.0  # Shrinks the ratios of the weights towards those of the prior weights.
_WEIGHT_SUM_PENALTY = 3.0  # Shrinks the sum of the weights towards 1.
_BIAS_PENALTY = 0.1  # Shrinks the bias towards the class prior, or the mean of a regression target.
# Above this loss the ratio penalty grows logarithmically (a Student-t prior), so a clearly best estimator can dominate.
_PRIOR_TAIL_LOSS = 2.5
_MIN_WEIGHT = 1e-3  # Positive, so that a stack of one estimator preserves its ranking.
_SELECTION_Z_SCORE = 2
_NETWORK_Z_SCORE = 1  # The one-standard-error rule: among equally good models, prefer the simpler.


@dataclass
class Stack:
    """A weighted sum of base logits, plus a bias.

    Attributes:
        base_estimators: The names of the base estimators.
        weights: Positive, shape [len(base_estimators)].
        bias: Shape [output_count].
    """

    base_estimators: tuple[str, ...]
    weights: np.ndarray
    bias: np.ndarray

    @classmethod
    def fit(
        cls,
        base_estimators: tuple[str, ...],
        base_logits: Mapping[str, np.ndarray],
        y: np.ndarray,
        sample_weight: SampleWeight = None,
        leak_free_mask: np.ndarray | None = None,
    ) -> Self:
        """Fit the weights and the bias.

        Args:
            base_estimators: The keys of `base_logits` to combine.
            base_logits: Out-of-fold logits.
            y: Class indices or regression targets, shape [row_count].
            sample_weight: Shape [row_count], or None for equal weights.
            leak_free_mask: The rows of which pretraining saw no event after the cut-off; by default all. The network
                may have memorised the outcomes of the other rows, so only these determine the weights of the estimators
                that use it. Without any such row, those estimators keep their prior weights.
        """
        logits = np.stack([base_logits[name] for name in base_estimators], dtype=np.float64)
        sample_weight = normalize_weights(sample_weight, len(y))
        estimator_count, _, output_count = logits.shape
        mean_logits = np.average(logits, axis=1, weights=sample_weight)
        if output_count == 1:
            y_mean, y_scale = compute_mean_and_scale(y, sample_weight)
            targets = y[:, None] / y_scale
            prior_bias = np.array([y_mean / y_scale])
        else:
            y_scale = 1.0
            targets = np.eye(output_count)[y]
            prior_bias = np.log(_compute_class_prior(y, output_count, sample_weight))

        prior_weights = np.array([get_prior_weight(name) for name in base_estimators])
        network_free = [index for index, name in enumerate(base_estimators) if not uses_network(name)]
        if leak_free_mask is not None and (leak_free_mask.all() or len(network_free) == estimator_count):
            leak_free_mask = None
        if leak_free_mask is not None and network_free:
            # All rows are valid for comparing the estimators that do not use the network with one another.
            names = tuple(base_estimators[index] for index in network_free)
            ratios = cls.fit(names, base_logits, y, sample_weight).weights
            prior_weights[network_free] = prior_weights[network_free].sum() * ratios / ratios.sum()
        prior_weights /= prior_weights.sum()

        objective = _StackObjective((logits - mean_logits[:, None]) / y_scale, targets, prior_weights, prior_bias)
        initial = np.append(prior_weights, np.zeros(output_count))
        positive_bounds = [(_MIN_WEIGHT, None)] * estimator_count
        if leak_free_mask is None:
            parameters = objective.solve(initial, sample_weight, positive_bounds)
        else:
            parameters = objective.solve(initial, sample_weight * leak_free_mask, positive_bounds)
            fixed_bounds = [(weight, weight) for weight in parameters[:estimator_count]]
            parameters = objective.solve(parameters, sample_weight, fixed_bounds)  # Fits the bias on all rows.
        weights, bias_offset = np.split(parameters, [estimator_count])
        return cls(base_estimators, weights, (prior_bias + bias_offset) * y_scale - weights @ mean_logits)

    def predict_logits(self, base_logits: Mapping[str, np.ndarray]) -> np.ndarray:
        """Return calibrated logits, or regression outputs. Shape [row_count, output_count]."""
        logits = np.stack([base_logits[name] for name in self.base_estimators], dtype=np.float64)
        return np.tensordot(self.weights, logits, 1) + self.bias

    def predict(self, base_logits: Mapping[str, np.ndarray]) -> np.ndarray:
        """Return class probabilities, or regression outputs. Shape [row_count, output_count]."""
        logits = self.predict_logits(base_logits)
        return logits if self.output_count == 1 else softmax(logits, axis=1)

    @property
    def output_count(self) -> int:
        """The number of classes, or 1 for regression."""
        return len(self.bias)


@dataclass
class _StackObjective:
    """The penalised loss of a stack. Its parameters are the weights, followed by the offset from `prior_bias`."""

    logits: np.ndarray  # Centred, shape [estimator_count, row_count, output_count].
    targets: np.ndarray  # Shape [row_count, output_count].
    prior_weights: np.ndarray  # They sum to 1.
    prior_bias: np.ndarray

    def solve(
        self, initial: np.ndarray, sample_weight: np.ndarray, weight_bounds: Sequence[tuple[float, float | None]]
    ) -> np.ndarray:
        """Return the parameters that minimise the objective, with the weights inside `weight_bounds`."""
        bounds = [*weight_bounds, *[(None, None)] * len(self.prior_bias)]
        options = {"gtol": 1e-6}
        return minimize(
            self._compute_objective,
            initial,
            (sample_weight,),
            jac=True,
            method="L-BFGS-B",
            bounds=bounds,
            options=options,
        ).x

    def _compute_objective(self, parameters: np.ndarray, sample_weight: np.ndarray) -> tuple[float, np.ndarray]:
        row_count, output_count = self.targets.shape
        weights = parameters[:-output_count]
        bias_offset = parameters[-output_count:]
        stacked_logits = np.tensordot(weights, self.logits, 1) + self.prior_bias + bias_offset
        losses, logit_gradient = compute_loss_and_gradient(stacked_logits, self.targets, output_count == 1)
        logit_gradient *= sample_weight[:, None]

        ratio_error = weights - weights.sum() * self.prior_weights
        sum_error = weights.sum() - 1
        tail_factor = 1 + _PRIOR_RATIO_PENALTY * ratio_error @ ratio_error / (2 * _PRIOR_TAIL_LOSS)
        penalty = (
            2 * _PRIOR_TAIL_LOSS * np.log(tail_factor)
            + _WEIGHT_SUM_PENALTY * sum_error**2
            + _BIAS_PENALTY * bias_offset @ bias_offset
        )
        ratio_gradient = _PRIOR_RATIO_PENALTY / tail_factor * (ratio_error - ratio_error @ self.prior_weights)
        weight_gradient = (
            np.tensordot(self.logits, logit_gradient, 2) + ratio_gradient + _WEIGHT_SUM_PENALTY * sum_error
        )
        bias_gradient = logit_gradient.sum(axis=0) + _BIAS_PENALTY * bias_offset
        return (losses @ sample_weight + penalty / 2) / row_count, np.append(weight_gradient, bias_gradient) / row_count


def _compute_class_prior(y: np.ndarray, class_count: int, sample_weight: np.ndarray) -> np.ndarray:
    """Return the weighted class frequencies. A class without rows gets a pseudo-count of 0.5."""
    counts = np.bincount(y, sample_weight, class_count)
    counts = np.where(counts > 0, counts, 0.5)
    return counts / counts.sum()


def select_best_method(
    stacks: Mapping[str, Stack],
    base_logits: Mapping[str, np.ndarray],
    y: np.ndarray,
    sample_weight: np.ndarray,
    groups: np.ndarray,
    leak_free_mask: np.ndarray | None = None,
) -> str:
    """Select a method by its out-of-fold loss, with standard errors that are clustered by `groups`.

    There are two finalists: `without_network` and `everything`, each unless another method of its kind reduces the
    loss by `_SELECTION_Z_SCORE` standard errors. The one with the network is selected only if it reduces the loss by
    `_NETWORK_Z_SCORE` standard errors and raises the primary metric. See `Stack.fit` for the arguments.
    """
    output_count = next(iter(stacks.values())).output_count
    targets = encode_targets(y, output_count)
    losses = {
        method: compute_loss_and_gradient(stack.predict_logits(base_logits), targets, output_count == 1)[0]
        for method, stack in stacks.items()
    }

    def compute_lower_bound(method: str, reference: str, weights: np.ndarray, z_score: float) -> float:
        reduction_by_group = np.bincount(groups, (losses[reference] - losses[method]) * weights)
        return reduction_by_group.sum() - z_score * np.linalg.norm(reduction_by_group)

    def select_finalist(methods: list[str], preferred: str, weights: np.ndarray) -> str:
        default = preferred if preferred in methods else methods[0]
        return max(
            [default, *methods], key=lambda name: compute_lower_bound(name, default, weights, _SELECTION_Z_SCORE)
        )

    leak_free_weights = sample_weight if leak_free_mask is None else sample_weight * leak_free_mask
    network_methods = [method for method, stack in stacks.items() if any(map(uses_network, stack.base_estimators))]
    other_methods = [method for method in stacks if method not in network_methods]
    if not network_methods:
        return select_finalist(other_methods, WITHOUT_NETWORK, sample_weight)
    with_network = select_finalist(network_methods, EVERYTHING, leak_free_weights)
    if not other_methods:
        return with_network
    without_network = select_finalist(other_methods, WITHOUT_NETWORK, sample_weight)
    if compute_lower_bound(with_network, without_network, leak_free_weights, _NETWORK_Z_SCORE) <= 0:
        return without_network
    metric_with, metric_without = (
        compute_primary_metric(y, stacks[method].predict(base_logits), leak_free_weights[:, None])[0]
        for method in (with_network, without_network)
    )
    return with_network if metric_with > metric_without else without_network
