"""Compare a challenger with the champion on labeled rows that neither was fitted on, by a paired bootstrap."""

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from rich.console import Group, RenderableType
from rich.jupyter import JupyterMixin
from rich.table import Column, Table
from rich.text import Text

from autorisk.downstream.sample_selection import MIN_USERS_FOR_VERDICT
from autorisk.errors import InputError
from autorisk.estimators.intervals import Lift, compute_percentile_interval, format_signed, iter_bootstrap_weights
from autorisk.estimators.metrics import aggregate_class_metrics, compute_class_metrics, compute_regression_metrics
from autorisk.evaluation.approval import SwapSets, compute_swap_sets
from autorisk.evaluation.method_metrics import METRIC_TITLES
from autorisk.evaluation.verdict import format_lift_with_interval

_CLASSIFICATION_METRICS = ("auc", "ks", "brier")


@dataclass(frozen=True)
class MetricDifference:
    """One metric of both scorers, and the challenger's value minus the champion's with its 95% interval."""

    champion: float
    challenger: float
    difference: float
    low: float
    high: float


@dataclass(repr=False)
class ChallengerComparison(JupyterMixin):
    """The result of `compare`.

    Attributes:
        target: The target's name.
        row_count: The number of rows compared.
        verdict: The line that says which scorer is better.
        metrics: By metric name. The first is the one that the verdict uses.
        approval_rate: The fraction of rows approved for `swaps`.
        swaps: The champion is the old score and the challenger the new one. None unless the target is binary.
    """

    target: str
    row_count: int
    verdict: str
    metrics: dict[str, MetricDifference]
    approval_rate: float
    swaps: SwapSets | None

    def __repr__(self) -> str:
        return self.verdict

    def as_json(self) -> dict[str, Any]:
        """Return the result as JSON-serializable values."""
        return {
            "target": self.target,
            "rows": self.row_count,
            "verdict": self.verdict,
            "metrics": {name: asdict(metric) for name, metric in self.metrics.items()},
            "approval_rate": self.approval_rate,
            "swaps": asdict(self.swaps) if self.swaps else None,
        }

    def __rich__(self) -> Group:
        headers = ("champion", "challenger", "difference", "95% interval")
        table = Table("", *(Column(header, justify="right") for header in headers), box=None)
        for name, metric in self.metrics.items():
            difference, low, high = format_signed(metric.difference, metric.low, metric.high, decimals=4)
            table.add_row(
                METRIC_TITLES[name],
                f"{metric.champion:.4f}",
                f"{metric.challenger:.4f}",
                difference,
                f"{low} to {high}",
            )
        renderables: list[RenderableType] = [Text(self.verdict), Text(), table]
        if self.swaps:
            renderables += [Text(), *map(Text, _describe_swaps(self.swaps))]
        return Group(*renderables)


def compare_predictions(
    target: str,
    champion: np.ndarray,
    challenger: np.ndarray,
    *,
    y: np.ndarray,
    weights: np.ndarray,
    clusters: np.ndarray,
    approval_rate: float,
) -> ChallengerComparison:
    """Compare the predictions of two scorers on the same rows.

    Args:
        target: The target's name.
        champion: Probabilities, shape [row_count, class_count], or numeric predictions, shape [row_count, 1].
        challenger: The same for the challenger.
        y: Class indices, or the values of a numeric target, shape [row_count].
        weights: Sample weights, shape [row_count].
        clusters: User or group of each row, shape [row_count]. A resample draws whole clusters.
        approval_rate: The fraction of rows that each scorer approves, for the swap sets of a binary target.

    Raises:
        InputError: If `y` is constant.
    """
    if len(np.unique(y)) < 2:
        raise InputError(f"target {target!r}: has the same value in all {len(y):,} rows to compare; give more samples")
    champion_metrics = _compute_metrics(y, champion, weights[:, None])
    challenger_metrics = _compute_metrics(y, challenger, weights[:, None])
    resampled_differences: dict[str, list[np.ndarray]] = {name: [] for name in champion_metrics}
    for resampled_weights in iter_bootstrap_weights(clusters, weights, seed=0):
        resampled_champion = _compute_metrics(y, champion, resampled_weights)
        resampled_challenger = _compute_metrics(y, challenger, resampled_weights)
        for name, chunks in resampled_differences.items():
            chunks.append(resampled_challenger[name] - resampled_champion[name])

    metrics = {}
    for name, chunks in resampled_differences.items():
        champion_value = float(champion_metrics[name][0])
        challenger_value = float(challenger_metrics[name][0])
        low, high = compute_percentile_interval(np.concatenate(chunks))
        metrics[name] = MetricDifference(champion_value, challenger_value, challenger_value - champion_value, low, high)
    output_count = champion.shape[1]
    swaps = None
    if output_count == 2:
        swaps = compute_swap_sets(y == 1, champion[:, 1], challenger[:, 1], weights, approval_rate)
    verdict = _format_verdict(target, metrics, len(y), _count_informative_users(y, clusters, output_count))
    return ChallengerComparison(target, len(y), verdict, metrics, approval_rate, swaps)


def _compute_metrics(y: np.ndarray, predictions: np.ndarray, weights: np.ndarray) -> dict[str, np.ndarray]:
    if predictions.shape[1] == 1:
        return compute_regression_metrics(y, predictions[:, 0], weights)
    metrics = aggregate_class_metrics(compute_class_metrics(y, predictions, predictions.argmax(axis=1), weights))
    return {name: metrics[name] for name in _CLASSIFICATION_METRICS}


def _count_informative_users(y: np.ndarray, clusters: np.ndarray, output_count: int) -> int:
    """Return the number of users in the second largest class, or of all users for a numeric target."""
    if output_count == 1:
        return len(np.unique(clusters))
    return sorted(len(np.unique(clusters[y == class_index])) for class_index in range(output_count))[-2]


def _format_verdict(target: str, metrics: dict[str, MetricDifference], row_count: int, user_count: int) -> str:
    name, metric = next(iter(metrics.items()))
    lift = Lift(metric.difference, metric.low, metric.high)
    if user_count < MIN_USERS_FOR_VERDICT:
        conclusion = "too few labels"
    elif lift.is_gain:
        conclusion = "the challenger is better"
    elif lift.is_loss:
        conclusion = "the champion is better"
    else:
        conclusion = "no significant difference"
    return (
        f"Target {target!r}: {conclusion}. "
        f"{METRIC_TITLES[name]} goes from {metric.champion:.3f} to {metric.challenger:.3f} "
        f"({format_lift_with_interval(lift)}; "
        f"{row_count:,} samples that neither was fitted on)."
    )


def _describe_swaps(swaps: SwapSets) -> list[str]:
    lines = [
        f"Approving {swaps.approval_rate:.0%}, the bad rate goes from {swaps.old_bad_rate:.1%} to "
        f"{swaps.new_bad_rate:.1%}."
    ]
    for direction, row_count, bad_rate in (
        ("in", swaps.swapped_in_rows, swaps.swapped_in_bad_rate),
        ("out", swaps.swapped_out_rows, swaps.swapped_out_bad_rate),
    ):
        suffix = "" if bad_rate is None else f", {bad_rate:.1%} bad"
        lines.append(f"Swapped {direction}: {row_count:,} samples{suffix}.")
    return lines
