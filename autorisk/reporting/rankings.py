"""ROC curves, decile tables and calibration for report.json."""

from typing import Any

import numpy as np
from sklearn.metrics import roc_curve

from autorisk.evaluation.estimates import Estimate, estimate_mean
from autorisk.evaluation.predictions import TargetPredictions
from autorisk.utils.frequencies import find_top_values

MAX_CHARTED_CLASSES = 20
_ROC_POINT_COUNT = 100


def build_rankings(predictions: TargetPredictions) -> list[dict[str, Any]]:
    """Return one entry for the positive class, for each of the largest classes, or for a numeric target."""
    if predictions.is_regression:
        output_indices = [0]
    elif predictions.is_binary:
        output_indices = [1]
    else:
        output_indices = find_charted_classes(predictions.y)
    return [_build_ranking(predictions, output_index) for output_index in output_indices]


def find_charted_classes(y: np.ndarray) -> list[int]:
    """Return the indices of the most frequent classes in `y`, in descending order of frequency."""
    return find_top_values(np.bincount(y), MAX_CHARTED_CLASSES).tolist()


def compute_roc_curve(is_positive: np.ndarray, scores: np.ndarray, weights: np.ndarray) -> dict[str, np.ndarray]:
    """Return the ROC curve, downsampled to about 200 points. The point that defines the KS statistic is retained."""
    false_positive_rates, true_positive_rates, _ = roc_curve(is_positive, scores, sample_weight=weights)
    path_lengths = false_positive_rates + true_positive_rates
    even_indices = np.searchsorted(path_lengths, np.linspace(0, 2, _ROC_POINT_COUNT)).clip(max=len(path_lengths) - 1)
    # Including each predecessor retains both ends of a long straight segment, which tied scores produce.
    predecessor_indices = np.maximum(even_indices - 1, 0)
    ks_index = np.abs(true_positive_rates - false_positive_rates).argmax()
    indices = np.unique([*even_indices, *predecessor_indices, ks_index])
    return {
        "false_positive_rate": false_positive_rates[indices].round(4),
        "true_positive_rate": true_positive_rates[indices].round(4),
    }


def compute_deciles(
    y: np.ndarray, scores: np.ndarray, weights: np.ndarray, clusters: np.ndarray
) -> list[dict[str, Any]]:
    """Summarize each weighted decile of `scores`, highest first. Tied scores stay in one decile.

    Args:
        y: Boolean labels, or the values of a numeric target, shape [row_count].
        scores: Predictions, shape [row_count].
        weights: Sample weights, shape [row_count].
        clusters: User or group of each row, shape [row_count].
    """
    _, score_ranks = np.unique(-scores, return_inverse=True)
    rank_weights = np.bincount(score_ranks, weights)
    fraction_above = (rank_weights.cumsum() - rank_weights) / weights.sum()
    row_deciles = (1 + np.floor(10 * fraction_above + 1e-9)).clip(max=10).astype(int)[score_ranks]
    total = float(weights @ y)
    has_capture_rate = total and y.min() >= 0  # A fraction of the total is meaningless if values can be negative.
    records = []
    for decile in np.unique(row_deciles):
        row_mask = row_deciles == decile
        cumulative_mask = row_deciles <= decile
        records.append(
            {
                "decile": decile,
                "row_count": row_mask.sum(),
                "positive_count": y[row_mask].sum() if y.dtype == bool else None,
                "predicted": np.average(scores[row_mask], weights=weights[row_mask]),
                "observed": estimate_mean(y[row_mask], weights[row_mask], clusters[row_mask]),
                "capture_rate": weights[cumulative_mask] @ y[cumulative_mask] / total if has_capture_rate else None,
            }
        )
    return records


def _build_ranking(predictions: TargetPredictions, output_index: int) -> dict[str, Any]:
    """Describe the reference and the selected method for one class against the rest, or for a numeric target."""
    y = predictions.y if predictions.is_regression else predictions.y == output_index
    weights = predictions.weights
    scores_by_method = {
        method: predictions.by_method[method][:, output_index]
        for method in (predictions.reference_method, predictions.selected_method)
    }
    deciles = {
        method: compute_deciles(y, scores, weights, predictions.clusters) for method, scores in scores_by_method.items()
    }
    roc_curves = {}
    if not predictions.is_regression:
        roc_curves = {method: compute_roc_curve(y, scores, weights) for method, scores in scores_by_method.items()}
    observed = estimate_mean(y, weights, predictions.clusters)
    calibration = {}
    for method, scores in scores_by_method.items():
        predicted = float(np.average(scores, weights=weights))
        calibration[method] = {
            "predicted": predicted,
            "bias": _describe_bias(predicted, observed),
            "miscalibrated_decile_count": sum(
                not record["observed"].low <= record["predicted"] <= record["observed"].high
                for record in deciles[method]
            ),
        }
    return {
        "class": None if predictions.is_regression else predictions.classes[output_index],
        "observed": observed,
        "calibration": calibration,
        "deciles": deciles,
        "roc": roc_curves,
    }


def _describe_bias(predicted: float, observed: Estimate) -> str | None:
    if predicted > observed.high:
        return "too high"
    return "too low" if predicted < observed.low else None
