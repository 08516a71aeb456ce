"""Weighted metrics, vectorised over many sets of row weights so that a bootstrap sorts each score only once.

Throughout this module:

- `y` has shape [row_count], and holds class indices or the values of a regression target.
- `weights` has shape [row_count, set_count]. Each column is one set of row weights, such as a bootstrap resample.
- `predictions` holds probabilities of shape [row_count, class_count], or regression outputs of shape [row_count, 1].
"""

import warnings
from typing import NamedTuple

import numpy as np


class _RankingMetrics(NamedTuple):
    """Metrics that depend only on the order of the scores. Each has shape [class_count, set_count]."""

    auc: np.ndarray
    ks: np.ndarray
    average_precision: np.ndarray


def compute_primary_metric(y: np.ndarray, predictions: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the metric that models are compared on, shape [set_count]: AUC, or R² for a regression target."""
    if predictions.shape[1] == 1:
        return _compute_r2(y, predictions[:, 0], weights)
    return compute_nanmean(_compute_ranking_metrics(y, predictions, weights).auc)


def compute_auc(y: np.ndarray, probabilities: np.ndarray, sample_weight: np.ndarray | None = None) -> float:
    """Return the AUC of the positive class, or the macro-averaged one-vs-rest AUC of more than two classes.

    Args:
        y: Class indices, shape [row_count].
        probabilities: Shape [row_count, class_count].
        sample_weight: Shape [row_count], or None for equal weights.
    """
    weights = np.ones((len(y), 1)) if sample_weight is None else sample_weight[:, None]
    return float(compute_primary_metric(y, probabilities, weights)[0])


def compute_class_metrics(
    y: np.ndarray, probabilities: np.ndarray, predicted_classes: np.ndarray, weights: np.ndarray
) -> dict[str, np.ndarray]:
    """Compute one-vs-rest classification metrics.

    Args:
        y: Class indices, shape [row_count].
        probabilities: Shape [row_count, class_count].
        predicted_classes: The class indices that precision and recall are computed from, shape [row_count].
        weights: Shape [row_count, set_count].

    Returns:
        Each metric by name, shape [class_count, set_count]. A value is NaN if the class or its complement has no
        weight. With two classes, both rows of a ranking metric are those of the positive class.
    """
    one_hot = np.eye(probabilities.shape[1], dtype=weights.dtype)
    is_actual = one_hot[y].T
    is_predicted = one_hot[predicted_classes].T
    true_positives = (is_actual * is_predicted) @ weights
    actual_totals = is_actual @ weights
    predicted_totals = is_predicted @ weights
    squared_errors = np.square(probabilities.T - is_actual).astype(weights.dtype)
    ranking = _compute_ranking_metrics(y, probabilities, weights)
    with np.errstate(invalid="ignore", divide="ignore"):
        return {
            "auc": ranking.auc,
            "gini": 2 * ranking.auc - 1,
            "ks": ranking.ks,
            "pr_auc": ranking.average_precision,
            "precision": np.where(actual_totals > 0, np.nan_to_num(true_positives / predicted_totals), np.nan),
            "recall": true_positives / actual_totals,
            "brier": squared_errors @ weights / actual_totals.sum(axis=0),
        }


def aggregate_class_metrics(class_metrics: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Reduce the result of `compute_class_metrics` to shape [set_count].

    With two classes the result is that of the positive class. With more it is the macro average, except that the Brier
    score is summed.
    """
    if len(class_metrics["auc"]) == 2:
        return {name: values[1] for name, values in class_metrics.items()}
    return {
        name: values.sum(axis=0) if name == "brier" else compute_nanmean(values)
        for name, values in class_metrics.items()
    }


def compute_regression_metrics(y: np.ndarray, predictions: np.ndarray, weights: np.ndarray) -> dict[str, np.ndarray]:
    """Return R², RMSE, MAE and Spearman's correlation, each of shape [set_count]. `predictions` is [row_count]."""
    residuals = predictions - y
    total_weight = weights.sum(axis=0)
    return {
        "r2": _compute_r2(y, predictions, weights),
        "rmse": np.sqrt(np.square(residuals) @ weights / total_weight),
        "mae": np.abs(residuals) @ weights / total_weight,
        "spearman": compute_spearman(y, predictions, weights),
    }


def compute_spearman(first: np.ndarray, second: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the weighted rank correlation of two [row_count] arrays, shape [set_count]; 0 if either is constant."""
    first_ranks = _compute_centered_ranks(first, weights)
    second_ranks = _compute_centered_ranks(second, weights)
    first_sum_of_squares = (weights * first_ranks * first_ranks).sum(axis=0)
    second_sum_of_squares = (weights * second_ranks * second_ranks).sum(axis=0)
    norm = np.sqrt(first_sum_of_squares * second_sum_of_squares)
    return (weights * first_ranks * second_ranks).sum(axis=0) / np.maximum(norm, 1e-12)


def compute_nanmean(values: np.ndarray | list[np.ndarray]) -> np.ndarray:
    """Return `np.nanmean` over the first axis, without the warning for a slice that is all NaN."""
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        return np.nanmean(values, axis=0)


def _compute_r2(y: np.ndarray, predictions: np.ndarray, weights: np.ndarray) -> np.ndarray:
    centered = y - y.mean()  # Avoids catastrophic cancellation when the mean is large.
    total_weight = weights.sum(axis=0, dtype=np.float64)
    sum_of_squares = np.square(centered) @ weights - np.square(centered @ weights) / total_weight
    return 1 - np.square(predictions - y) @ weights / np.where(sum_of_squares > 0, sum_of_squares, np.nan)


def _compute_centered_ranks(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return weighted midranks scaled to [-0.5, 0.5], shape [row_count, set_count]."""
    order = np.argsort(values, kind="stable")
    sorted_values = values[order]
    cumulative_weights = _compute_prefix_sums(weights[order])
    weight_below = cumulative_weights[np.searchsorted(sorted_values, values, "left")]
    weight_at_or_below = cumulative_weights[np.searchsorted(sorted_values, values, "right")]
    return (weight_below + weight_at_or_below) / (2 * cumulative_weights[-1]) - 0.5


def _compute_ranking_metrics(y: np.ndarray, probabilities: np.ndarray, weights: np.ndarray) -> _RankingMetrics:
    class_count = probabilities.shape[1]
    with np.errstate(invalid="ignore", divide="ignore"):
        if class_count == 2:
            by_class = [_compute_binary_ranking_metrics(y == 1, probabilities[:, 1], weights)] * 2
        else:
            by_class = [
                _compute_binary_ranking_metrics(y == class_index, probabilities[:, class_index], weights)
                for class_index in range(class_count)
            ]
    return _RankingMetrics(*np.stack(by_class, axis=1))


def _compute_binary_ranking_metrics(is_positive: np.ndarray, scores: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return AUC, the Kolmogorov-Smirnov statistic and average precision, shape [3, set_count].

    All three change only where recall does, so the thresholds are the distinct scores of the positive rows.
    """
    if not is_positive.any():
        return np.full((3, weights.shape[1]), np.nan)
    order = np.argsort(-scores, kind="stable")
    positive_indices = order[is_positive[order]]
    negative_indices = order[~is_positive[order]]
    # Negated, so that both arrays ascend, as `searchsorted` requires.
    positive_scores = -scores[positive_indices]
    negative_scores = -scores[negative_indices]
    thresholds = np.unique(positive_scores)

    cumulative_negatives = _compute_prefix_sums(weights[negative_indices])
    negative_total = cumulative_negatives[-1]
    false_positives_without_ties = cumulative_negatives[np.searchsorted(negative_scores, thresholds, "left")]
    false_positives = cumulative_negatives[np.searchsorted(negative_scores, thresholds, "right")]
    cumulative_positives = _compute_prefix_sums(weights[positive_indices])
    true_positives = cumulative_positives[np.append(0, np.searchsorted(positive_scores, thresholds, "right"))]
    recall = true_positives / true_positives[-1]
    recall_steps = np.diff(recall, axis=0)

    specificity = 1 - (false_positives_without_ties + false_positives) / (2 * negative_total)  # Ties count half.
    auc = (recall_steps * specificity).sum(axis=0)
    ks = np.maximum(
        (recall[1:] - false_positives / negative_total).max(axis=0),
        (false_positives_without_ties / negative_total - recall[:-1]).max(axis=0),
    )
    predicted_positives = np.maximum(true_positives[1:] + false_positives, 1e-9)
    average_precision = (recall_steps * true_positives[1:] / predicted_positives).sum(axis=0)
    return np.stack([auc, ks, average_precision])


def _compute_prefix_sums(matrix: np.ndarray) -> np.ndarray:
    """Return the cumulative sums down the rows, with a leading row of zeros."""
    sums = np.zeros((len(matrix) + 1, matrix.shape[1]), matrix.dtype)
    np.cumsum(matrix, axis=0, out=sums[1:])
    return sums
