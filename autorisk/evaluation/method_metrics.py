"""Every metric of every method, with bootstrap intervals of the differences between methods."""

from dataclasses import dataclass

import numpy as np

from autorisk.estimators.intervals import Lift
from autorisk.estimators.metrics import aggregate_class_metrics, compute_class_metrics, compute_regression_metrics
from autorisk.evaluation.bootstrap import PairedBootstrap
from autorisk.evaluation.predictions import TargetPredictions

METRIC_TITLES = {
    "auc": "AUC",
    "gini": "Gini",
    "ks": "KS",
    "pr_auc": "PR-AUC",
    "precision": "Precision",
    "recall": "Recall",
    "brier": "Brier",
    "r2": "R²",
    "rmse": "RMSE",
    "mae": "MAE",
    "spearman": "Spearman",
}


@dataclass(frozen=True)
class MethodResult:
    """One method's metrics on the test rows. All of them are computed from `probabilities`.

    Attributes:
        method: The name that `score --method` accepts.
        title: The display name.
        metrics: auc, gini, ks, pr_auc, precision, recall and brier; for a numeric target r2, rmse, mae and spearman.
        lifts: Difference from the reference method, by metric. Empty for the reference itself.
        by_class: `rows`, `precision` and `recall`, by class name.
        probabilities: Shape [row_count, class_count]; for a numeric target, predictions of shape [row_count, 1].
        description: One sentence that describes the method.
    """

    method: str
    title: str
    metrics: dict[str, float]
    lifts: dict[str, Lift]
    by_class: dict[str, dict[str, float]]
    probabilities: np.ndarray
    description: str = ""


class BootstrappedMetrics:
    """The metrics of all methods, on the test rows and on resamples that the methods share."""

    def __init__(self, predictions: TargetPredictions, bootstrap: PairedBootstrap, class_weights: np.ndarray) -> None:
        """Compute all metrics.

        Args:
            predictions: The predictions of every method.
            bootstrap: The labels and resamples of the same rows.
            class_weights: Total sample weight of each class in the training rows, shape [output_count].
        """
        self._predictions = predictions
        self._bootstrap = bootstrap
        self._class_priors = class_weights.clip(1e-9) / class_weights.sum()
        chunks = [
            {method: self._compute_metrics(method, weights) for method in predictions.by_method}
            for weights in bootstrap.iter_weights()
        ]
        # By method and metric, shape [1 + resample_count]. Index 0 is the value on the original rows.
        self._values = {
            method: {metric: np.concatenate([chunk[method][metric] for chunk in chunks]) for metric in metrics}
            for method, metrics in chunks[0].items()
        }

    def compute_lift(self, method: str, reference_method: str, metric: str | None = None) -> Lift:
        """Return `metric` of `method` minus that of `reference_method`. The default is the primary metric."""
        metric = metric or self._predictions.primary_metric
        return Lift.from_bootstrap(self._values[method][metric] - self._values[reference_method][metric])

    def build_result(self, method: str, title: str, description: str) -> MethodResult:
        """Return the metrics of `method`, and its lifts over the reference method."""
        reference_method = self._predictions.reference_method
        metrics = {metric: float(values[0]) for metric, values in self._values[method].items()}
        lifts = {}
        if method != reference_method:
            lifts = {metric: self.compute_lift(method, reference_method, metric) for metric in metrics}
        by_class = {} if self._predictions.is_regression else self._summarize_classes(method)
        return MethodResult(method, title, metrics, lifts, by_class, self._predictions.by_method[method], description)

    def _summarize_classes(self, method: str) -> dict[str, dict[str, float]]:
        class_metrics = self._compute_class_metrics(method, self._bootstrap.weights[:, None])
        class_indices, row_counts = np.unique(self._bootstrap.y, return_counts=True)
        return {
            self._predictions.classes[class_index]: {
                "rows": int(row_count),
                "precision": float(class_metrics["precision"][class_index, 0]),
                "recall": float(class_metrics["recall"][class_index, 0]),
            }
            for class_index, row_count in zip(class_indices, row_counts, strict=True)
        }

    def _compute_metrics(self, method: str, weights: np.ndarray) -> dict[str, np.ndarray]:
        if self._predictions.is_regression:
            return compute_regression_metrics(self._bootstrap.y, self._predictions.by_method[method][:, 0], weights)
        return aggregate_class_metrics(self._compute_class_metrics(method, weights))

    def _compute_class_metrics(self, method: str, weights: np.ndarray) -> dict[str, np.ndarray]:
        probabilities = self._predictions.by_method[method]
        # Dividing by the prior lets a rare class be predicted too.
        predicted_classes = (probabilities / self._class_priors).argmax(axis=1)
        return compute_class_metrics(self._bootstrap.y, probabilities, predicted_classes, weights)
