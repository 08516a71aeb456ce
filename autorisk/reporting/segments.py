"""The primary metric by period, by history length and for returning users, for report.json."""

from itertools import pairwise
from typing import Any

import numpy as np

from autorisk.estimators.metrics import compute_primary_metric
from autorisk.evaluation.estimates import can_compute_metric
from autorisk.evaluation.predictions import TargetPredictions

type Segmentation = dict[str, np.ndarray]  # A mask of the test rows for each segment name.

_MIN_MINORITY_ROWS_PER_PERIOD = 10  # With fewer, the metric of a period is too noisy to read.
_MAX_MONTHS_AS_QUARTERS = 24
_LENGTH_BIN_COUNT = 5


def build_segmentations(
    predictions: TargetPredictions, as_of: np.ndarray | None, event_counts: np.ndarray
) -> list[dict[str, Any]]:
    """Compare the reference and the selected method within each segment of the test rows.

    Args:
        predictions: The test rows and their predictions.
        as_of: Observation dates as `datetime64`, shape [sample_count], or None if the samples have no dates.
        event_counts: History lengths, shape [sample_count].
    """
    segmentations = {}
    if as_of is not None:
        row_count = predictions.row_count
        majority_count = row_count // 2 if predictions.is_regression else int(np.bincount(predictions.y).max())
        segmentations = segment_by_period(as_of[predictions.sample_indices], row_count - majority_count)
    segmentations["By history length, in events"] = segment_by_length(event_counts[predictions.sample_indices])
    if predictions.is_returning.any():
        segmentations["New against returning users"] = {
            "New": ~predictions.is_returning,
            "Returning": predictions.is_returning,
        }
    return [_measure_segments(title, segmentation, predictions) for title, segmentation in segmentations.items()]


def segment_by_period(as_of: np.ndarray, minority_count: int) -> dict[str, Segmentation]:
    """Segment by month, and also by quarter or by year if the months have few informative rows.

    Args:
        as_of: Observation dates as `datetime64`, shape [row_count].
        minority_count: The number of rows outside the largest class.

    Returns:
        Segmentations by title.
    """
    row_months = as_of.astype("datetime64[M]")
    months = {str(month): row_months == month for month in np.unique(row_months)}
    segmentations = {"By month": months}
    minority_rows_per_month = minority_count / len(months)
    if minority_rows_per_month >= _MIN_MINORITY_ROWS_PER_PERIOD:
        return segmentations
    use_years = 3 * minority_rows_per_month < _MIN_MINORITY_ROWS_PER_PERIOD and len(months) > _MAX_MONTHS_AS_QUARTERS
    periods: Segmentation = {}
    for month_name, row_mask in months.items():
        year, month_number = month_name.rsplit("-", 1)
        period = year if use_years else f"{year} Q{(int(month_number) + 2) // 3}"
        periods[period] = periods.get(period, False) | row_mask
    if len(periods) > 1:
        segmentations["By year" if use_years else "By quarter"] = periods
    return segmentations


def segment_by_length(event_counts: np.ndarray) -> Segmentation:
    """Segment into quintiles of `event_counts`, with a separate segment for empty histories."""
    positive_counts = event_counts[event_counts > 0]
    quantiles = np.arange(_LENGTH_BIN_COUNT) / _LENGTH_BIN_COUNT
    inner_edges = np.quantile(positive_counts, quantiles, method="higher") if len(positive_counts) else []
    segmentation = {}
    for lower_edge, upper_edge in pairwise(np.unique([0, *inner_edges, event_counts.max() + 1])):
        row_mask = (lower_edge <= event_counts) & (event_counts < upper_edge)
        if row_mask.any():
            bounds = sorted({event_counts[row_mask].min(), event_counts[row_mask].max()})
            segmentation["–".join(f"{bound:,}" for bound in bounds)] = row_mask
    return segmentation


def _measure_segments(title: str, segmentation: Segmentation, predictions: TargetPredictions) -> dict[str, Any]:
    def compute_metric(method: str, row_mask: np.ndarray) -> float | None:
        if not can_compute_metric(predictions, row_mask):
            return None
        weights = predictions.weights[row_mask, None]
        return compute_primary_metric(predictions.y[row_mask], predictions.by_method[method][row_mask], weights)[0]

    row_masks = segmentation.values()
    metrics = {
        method: [compute_metric(method, row_mask) for row_mask in row_masks]
        for method in dict.fromkeys([predictions.reference_method, predictions.selected_method])
    }
    selected_metrics = np.array(metrics[predictions.selected_method], float)
    lifts = selected_metrics - np.array(metrics[predictions.reference_method], float)
    return {
        "title": title,
        "names": list(segmentation),
        "row_counts": [row_mask.sum() for row_mask in row_masks],
        "positive_counts": [predictions.y[row_mask].sum() for row_mask in row_masks] if predictions.is_binary else None,
        "metrics": metrics,
        "compared_count": np.isfinite(lifts).sum(),
        "improved_count": (lifts > 0).sum(),
    }
