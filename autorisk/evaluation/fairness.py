"""Metrics and approval rates by protected group, and how well the embeddings predict a protected column."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from scipy.special import softmax

from autorisk.downstream.labeled_dataset import LabeledDataset
from autorisk.estimators.cross_validation import assign_folds
from autorisk.estimators.linear import LinearEstimator
from autorisk.estimators.metrics import compute_auc, compute_primary_metric
from autorisk.evaluation.approval import compute_approvals
from autorisk.evaluation.bootstrap import PairedBootstrap
from autorisk.evaluation.estimates import Estimate, can_compute_metric, estimate_mean
from autorisk.evaluation.policy_analysis import PRIMARY_APPROVAL_RATE
from autorisk.evaluation.predictions import TargetPredictions
from autorisk.evaluation.protected_groups import MIN_USERS_PER_GROUP, MISSING_GROUP, OTHER_GROUP, ProtectedGroups

_MIN_BENCHMARK_GROUP_ROWS = 30  # A smaller group too often has the highest approval rate by chance.
_MAX_PROBE_ROWS = 10_000
_PROBE_FOLD_COUNT = 3
_RESAMPLE_COUNT = 300


@dataclass
class GroupMetrics:
    """One model's metrics in one protected group.

    Attributes:
        primary_metric: AUC, or R² for a numeric target, within the group.
        approval_rate: Under one threshold for all rows. Binary targets only.
        approval_ratio: `approval_rate` divided by the highest of any group (the adverse impact ratio).
    """

    primary_metric: Estimate = field(default_factory=Estimate)
    approval_rate: Estimate = field(default_factory=Estimate)
    approval_ratio: Estimate = field(default_factory=Estimate)


@dataclass
class GroupResult:
    """The test rows of one protected group. A metric is undefined if it does not apply or the group is too small.

    Attributes:
        column: The protected column.
        group: The group's name.
        row_count: The number of test rows.
        positive_count: The number of positive test rows. Binary targets only.
        mean_prediction: The selected method's mean probability of the positive class, or its mean prediction.
        reference_mean_prediction: The same for the reference method.
        observed_mean: The positive rate, or the mean of a numeric target.
        reference: The metrics of the reference method.
        selected: The metrics of the selected method.
    """

    column: str
    group: str
    row_count: int
    positive_count: int | None = None
    mean_prediction: float | None = None
    reference_mean_prediction: float | None = None
    observed_mean: Estimate = field(default_factory=Estimate)
    reference: GroupMetrics = field(default_factory=GroupMetrics)
    selected: GroupMetrics = field(default_factory=GroupMetrics)

    def to_record(self) -> dict[str, Any]:
        """Return this group's entry in metrics.json, with None for undefined values."""
        estimates = {
            "auc": self.selected.primary_metric,
            "observed": self.observed_mean,
            "approved": self.selected.approval_rate,
            "approval_ratio": self.selected.approval_ratio,
            "old_auc": self.reference.primary_metric,
            "old_approved": self.reference.approval_rate,
            "old_approval_ratio": self.reference.approval_ratio,
        }
        values = {key: value if math.isfinite(value) else None for key, (value, _, _) in estimates.items()}
        intervals = {
            key: [estimate.low, estimate.high] for key, estimate in estimates.items() if np.isfinite(estimate).all()
        }
        return {
            "column": self.column,
            "group": self.group,
            "rows": self.row_count,
            "auc": values.pop("auc"),
            "predicted": self.mean_prediction,
            **values,
            "positives": self.positive_count,
            "intervals": intervals or None,
        }


def evaluate_groups(predictions: TargetPredictions, groups_by_column: dict[str, ProtectedGroups]) -> list[GroupResult]:
    """Measure the reference and the selected method in each protected group that has test rows."""
    bootstrap = PairedBootstrap(
        predictions.y, predictions.weights, predictions.clusters, seed=0, resample_count=_RESAMPLE_COUNT
    )
    results = []
    for column, groups in groups_by_column.items():
        group_indices = groups.group_indices[predictions.sample_indices]
        measured_results = []
        measured_masks = []
        for group_index, name in enumerate(groups.names):
            row_mask = group_indices == group_index
            if not row_mask.any():
                continue
            result = GroupResult(column, name, int(row_mask.sum()))
            results.append(result)
            if len(np.unique(predictions.clusters[row_mask])) >= MIN_USERS_PER_GROUP:
                _add_accuracy_metrics(result, predictions, bootstrap, row_mask)
                measured_results.append(result)
                measured_masks.append(row_mask)
        if measured_results and predictions.is_binary:
            _add_approval_metrics(measured_results, np.array(measured_masks, np.float32), predictions, bootstrap)
    return results


def _add_accuracy_metrics(
    result: GroupResult, predictions: TargetPredictions, bootstrap: PairedBootstrap, row_mask: np.ndarray
) -> None:
    """Set the ranking and calibration metrics of `result`, whose test rows are `row_mask`."""
    rows = bootstrap.select(row_mask)
    if can_compute_metric(predictions, row_mask):
        result.selected.primary_metric = _estimate_primary_metric(rows, predictions.selected[row_mask])
        result.reference.primary_metric = _estimate_primary_metric(rows, predictions.reference[row_mask])
    if predictions.is_multiclass:
        return
    result.mean_prediction = float(np.average(predictions.selected[row_mask, -1], weights=rows.weights))
    result.reference_mean_prediction = float(np.average(predictions.reference[row_mask, -1], weights=rows.weights))
    result.observed_mean = estimate_mean(rows.y == 1 if predictions.is_binary else rows.y, rows.weights, rows.clusters)
    if predictions.is_binary:
        result.positive_count = int(rows.y.sum())


def _estimate_primary_metric(bootstrap: PairedBootstrap, predictions: np.ndarray) -> Estimate:
    values = [compute_primary_metric(bootstrap.y, predictions, weights) for weights in bootstrap.iter_weights()]
    return Estimate.from_bootstrap(np.concatenate(values))


def _add_approval_metrics(
    results: list[GroupResult], membership: np.ndarray, predictions: TargetPredictions, bootstrap: PairedBootstrap
) -> None:
    """Set the approval rates and ratios of one column's groups. `membership` has shape [group_count, row_count]."""
    is_named = np.array([result.group not in (MISSING_GROUP, OTHER_GROUP) for result in results])
    is_large = is_named & (membership.sum(axis=1) >= _MIN_BENCHMARK_GROUP_ROWS)
    is_benchmark_candidate = is_large if is_large.any() else is_named
    models = [
        (predictions.selected, [result.selected for result in results]),
        (predictions.reference, [result.reference for result in results]),
    ]
    for probabilities, metrics_by_group in models:
        approvals = compute_approvals(probabilities[:, 1], predictions.weights, PRIMARY_APPROVAL_RATE)
        with np.errstate(invalid="ignore", divide="ignore"):  # A resample may have no rows of a group.
            rates = np.hstack(  # [group_count, 1 + resample_count]
                [(membership * approvals) @ weights / (membership @ weights) for weights in bootstrap.iter_weights()]
            )
            benchmark_index = np.where(is_benchmark_candidate, rates[:, 0], -1).argmax()
            ratios = rates / rates[benchmark_index]
        for metrics, group_rates, group_ratios in zip(metrics_by_group, rates, ratios, strict=True):
            metrics.approval_rate = Estimate.from_bootstrap(group_rates)
            if len(results) > 1:
                metrics.approval_ratio = Estimate.from_bootstrap(group_ratios)


def compute_attribute_auc(labeled: LabeledDataset, groups: ProtectedGroups) -> float | None:
    """Return the cross-validated AUC of a linear probe that predicts `groups` from the embeddings.

    Returns None if fewer than two groups are named.
    """
    seed = labeled.config.train.seed
    is_named = ~np.isin(groups.names, [MISSING_GROUP, OTHER_GROUP])[groups.group_indices]
    sample_indices = np.random.default_rng(seed).permutation(np.flatnonzero(is_named))[:_MAX_PROBE_ROWS]
    classes, y = np.unique(groups.group_indices[sample_indices], return_inverse=True)
    if len(classes) < 2:
        return None
    x = labeled.embeddings[sample_indices]
    clusters = labeled.groups[sample_indices]
    weights = labeled.sample_weight[sample_indices]
    folds = assign_folds(clusters, y[:, None], _PROBE_FOLD_COUNT, seed)
    aucs = []
    for fold in range(_PROBE_FOLD_COUNT):
        is_test = folds == fold
        probe = LinearEstimator.fit(x[~is_test], y[~is_test], clusters[~is_test], len(classes), seed)
        probabilities = softmax(probe.predict_logits(x[is_test]), axis=1)
        aucs.append(compute_auc(y[is_test], probabilities, weights[is_test]))
    return float(np.nanmean(aucs))
