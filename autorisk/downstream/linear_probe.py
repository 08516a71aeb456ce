"""Linear heads on the frozen embeddings, from which fine-tuning starts.

A few hundred labels cannot find the right direction in 512 dimensions, but they can identify the pretrained forecasts
that correlate with the target. So the initial head blends a regression on the embeddings with one on those forecasts.
Validation sets the blend, because a target that is not a future outcome gains nothing from forecasts.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import softmax

from autorisk.data.labels import Labels
from autorisk.downstream.labeled_dataset import LabeledDataset
from autorisk.estimators.base import (
    compute_loss_and_gradient,
    compute_mean_and_scale,
    encode_targets,
    normalize_weights,
)
from autorisk.estimators.cross_validation import assign_folds
from autorisk.estimators.linear import LinearEstimator
from autorisk.estimators.ridge import fit_ridge
from autorisk.model.linear_head import LinearHead

_MAX_PROBE_ROWS = 3000  # Fine-tuning learns from the remaining rows.
_MIN_USERS_FOR_FORECASTS = 20
_MAX_ROWS_FOR_FORECASTS = 1500  # With more rows, the regression on the embeddings finds the same directions.
_VALIDATION_FOLD_COUNT = 4
_CANDIDATE_FORECAST_WEIGHTS = np.linspace(0, 1, 11)
_FORECAST_WEIGHT_PRIOR = 1.05 - _CANDIDATE_FORECAST_WEIGHTS  # Unnormalised. It favours the embeddings.
_CORRELATION_EXPONENT = 3  # A forecast's prior scale is its correlation with the target, to this power.


def fit_linear_probe(labeled: LabeledDataset, labels: Labels, rows: np.ndarray) -> LinearHead:
    """Fit a penalised regression on the frozen embeddings of the samples with indices `rows`."""
    embeddings = labeled.embeddings
    seed = labeled.config.train.seed
    if len(rows) > _MAX_PROBE_ROWS:
        rows = np.random.default_rng(seed).choice(rows, _MAX_PROBE_ROWS, replace=False)
    groups = labeled.groups[rows]
    if len(np.unique(groups)) < 2:  # All users of a rare target can be in the excluded folds.
        return LinearHead(np.zeros((embeddings.shape[1], labels.output_count)), np.zeros(labels.output_count))
    estimator = LinearEstimator.fit(
        embeddings[rows], labels.y[rows], groups, labels.output_count, seed, labeled.sample_weight[rows]
    )
    return LinearHead(estimator.weights, estimator.bias)


def fit_initial_head(labeled: LabeledDataset, labels: Labels, rows: np.ndarray) -> LinearHead:
    """Fit the head from which fine-tuning on the samples with indices `rows` starts."""
    return blend_with_forecasts(fit_linear_probe(labeled, labels, rows), labeled, labels, rows)


def blend_with_forecasts(probe: LinearHead, labeled: LabeledDataset, labels: Labels, rows: np.ndarray) -> LinearHead:
    """Blend `probe`, which was fitted on `rows`, with a regression on the forecasts of the same samples.

    `probe` is returned unchanged if the model has no forecasts, or if there are too few users or many rows.
    """
    groups = labeled.groups[rows]
    if len(np.unique(groups)) < _MIN_USERS_FOR_FORECASTS or len(rows) > _MAX_ROWS_FOR_FORECASTS:
        return probe
    projections = labeled.artifacts.forecast_projections
    if projections is None:
        return probe
    embeddings = labeled.embeddings[rows]
    fitter = HeadFitter(embeddings, labels.y[rows], labeled.sample_weight[rows], labels.output_count, *projections)
    strata = labels.class_indices[rows, None]
    fold_indices = assign_folds(groups, strata, _VALIDATION_FOLD_COUNT, labeled.config.train.seed)
    # A strong signal needs less than the default penalty, or validation would underrate the embeddings.
    signal_variance = 1.5 * probe.compute_logits(embeddings).var(axis=0).max() if labels.output_count > 1 else 1
    forecast_weight = fitter.estimate_forecast_weight(fold_indices, penalty_scale=1 / max(signal_variance, 1))
    forecast_head = fitter.fit_on_forecasts(np.ones(len(rows), bool))
    return LinearHead(
        _interpolate(probe.weights, forecast_head.weights, forecast_weight),
        _interpolate(probe.bias, forecast_head.bias, forecast_weight),
    )


@dataclass
class HeadFitter:
    """Fits heads on labelled embeddings, whose forecasts are a linear function of them.

    Attributes:
        embeddings: Shape [row_count, width].
        y: Class indices or regression targets, shape [row_count].
        sample_weight: Shape [row_count].
        output_count: The number of classes, or 1 for regression.
        hidden_projection: Maps an embedding to the network's hidden state. Shape [width, hidden_size].
        forecast_projection: Maps a hidden state to the forecasts (without bias). Shape [hidden_size, forecast_count].
    """

    embeddings: np.ndarray
    y: np.ndarray
    sample_weight: np.ndarray
    output_count: int
    hidden_projection: np.ndarray
    forecast_projection: np.ndarray

    def fit_on_forecasts(self, mask: np.ndarray) -> LinearHead:
        """Regress on the standardised forecasts, with a weaker penalty on those that correlate more with the target."""
        hidden_states = self.embeddings[mask] @ self.hidden_projection
        centered = hidden_states - hidden_states.mean(axis=0)
        targets = encode_targets(self.y[mask], self.output_count)
        targets = (targets - targets.mean(axis=0)) / targets.std(axis=0).clip(1e-12)
        covariance = centered.T @ centered / len(targets)
        forecast_variances = ((covariance @ self.forecast_projection) * self.forecast_projection).sum(axis=0)
        standardized_projection = self.forecast_projection / np.sqrt(forecast_variances.clip(1e-12))
        correlations = np.abs(targets.T @ centered / len(targets) @ standardized_projection).max(axis=0)
        prior_scales = (correlations / correlations.max().clip(1e-12)) ** _CORRELATION_EXPONENT
        scaled_projection = standardized_projection * prior_scales
        # A ridge regression on the many forecasts equals one on a basis of the subspace that they span.
        eigenvalues, basis = np.linalg.eigh(scaled_projection @ scaled_projection.T)
        basis *= np.sqrt(eigenvalues.clip(0))
        weights, bias = fit_ridge(hidden_states @ basis, self.y[mask], self.output_count, self.sample_weight[mask])
        return LinearHead(self.hidden_projection @ (basis @ weights), bias)

    def fit_on_embeddings(self, mask: np.ndarray, penalty_scale: float = 1) -> LinearHead:
        """Regress on the standardised embeddings with a fixed penalty, because selecting one by validation is slow."""
        inverse_std = 1 / self.embeddings[mask].std(axis=0).clip(1e-4)
        x = self.embeddings[mask] * inverse_std
        weights, bias = fit_ridge(x, self.y[mask], self.output_count, self.sample_weight[mask], penalty_scale)
        return LinearHead(inverse_std[:, None] * weights, bias)

    def estimate_forecast_weight(self, fold_indices: np.ndarray, penalty_scale: float = 1) -> float:
        """Return the posterior mean of the forecast head's weight in the blend, given the out-of-fold losses.

        Args:
            fold_indices: The validation fold of each row, shape [row_count].
            penalty_scale: Passed to `fit_on_embeddings`.
        """
        embedding_logits, forecast_logits = np.zeros((2, len(fold_indices), self.output_count))
        for fold in np.unique(fold_indices):
            in_fold = fold_indices == fold
            embeddings = self.embeddings[in_fold]
            embedding_logits[in_fold] = self.fit_on_embeddings(~in_fold, penalty_scale).compute_logits(embeddings)
            forecast_logits[in_fold] = self.fit_on_forecasts(~in_fold).compute_logits(embeddings)

        sample_weight = normalize_weights(self.sample_weight, len(fold_indices))
        is_regression = self.output_count == 1
        y_scale = compute_mean_and_scale(self.y, sample_weight)[1] if is_regression else 1.0
        targets = encode_targets(self.y, self.output_count) / y_scale
        losses = []
        for forecast_weight in _CANDIDATE_FORECAST_WEIGHTS:
            logits = _interpolate(embedding_logits, forecast_logits, forecast_weight) / y_scale
            row_losses, _ = compute_loss_and_gradient(logits, targets, is_regression)
            losses.append(row_losses @ sample_weight)
        posterior = softmax(np.log(_FORECAST_WEIGHT_PRIOR) - np.array(losses))
        return float(posterior @ _CANDIDATE_FORECAST_WEIGHTS)


def _interpolate(start: np.ndarray, end: np.ndarray, fraction: float) -> np.ndarray:
    return start + fraction * (end - start)
