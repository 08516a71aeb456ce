"""Detect a spurious lift: label leakage in an input, or a reference that is weaker than the user's real model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.stats import ks_2samp

from autorisk.config.scorer import matches_pattern
from autorisk.data.labels import Labels
from autorisk.downstream.labeled_dataset import LabeledDataset
from autorisk.downstream.sample_selection import get_overlap_mask, has_enough_for_verdict
from autorisk.downstream.training_features import TrainingFeatures
from autorisk.estimators.ensembles import MatrixName
from autorisk.estimators.intervals import Lift
from autorisk.evaluation.comparison import MethodComparison
from autorisk.evaluation.leakage import UnivariateScore, compute_univariate_scores
from autorisk.evaluation.predictions import FEATURES_METHOD
from autorisk.evaluation.raw_column import RawColumn
from autorisk.features.user_features import ColumnSpec, get_column_slices, is_numeric

_MIN_BASELINE_COVERAGE = 0.05
_PERIOD_COUNT = 8
_MIN_ROWS_PER_PERIOD = 30
_MAX_PERIOD_KS_DISTANCE = 0.5  # Between one period's scores and the rest. Population drift alone stays below this.


class NaiveBaseline(NamedTuple):
    """A trivial predictor that outperforms the reference, so that outperforming the reference proves little."""

    title: str
    metric_value: float
    lift: Lift  # Of the selected method over this predictor.


class CoverageDrop(NamedTuple):
    """A column that the reference depends on, with the fraction of rows that have a usable value."""

    column_name: str
    training_coverage: float
    test_coverage: float


@dataclass(frozen=True)
class ValidityChecks:
    """What the verdict considers in addition to the lift.

    Attributes:
        leaks: The inputs that alone nearly determine the label, and that the user does not trust.
        trusted_signals: Those that the user trusts to be known at the observation date.
        is_all_trusted: Whether the user trusts every input.
        coverage_drop: A column of the reference that the test rows mostly lack.
        has_scale_change: Whether the baseline score changes its scale within the test rows.
        unscored_fraction: The fraction of test rows without a baseline score.
        scored_rows_lift: The lift on the rows that have a baseline score. None if all or too few have one.
        unseen_users_lift: The lift on users without a training label. None if all or too few are such users.
        naive_baseline: The best trivial predictor, if it outperforms the reference.
    """

    leaks: list[UnivariateScore]
    trusted_signals: list[UnivariateScore]
    is_all_trusted: bool
    coverage_drop: CoverageDrop | None
    has_scale_change: bool
    unscored_fraction: float
    scored_rows_lift: Lift | None
    unseen_users_lift: Lift | None
    naive_baseline: NaiveBaseline | None


def run_validity_checks(
    labeled: LabeledDataset,
    features: TrainingFeatures,
    labels: Labels,
    comparison: MethodComparison,
    trusted_patterns: Sequence[str] = (),
) -> ValidityChecks:
    """Look for reasons why the lift in `comparison` may be spurious. See `evaluate` for `trusted_patterns`."""
    predictions = comparison.predictions
    test_indices = predictions.sample_indices

    def compute_subset_lift(row_mask: np.ndarray) -> Lift | None:
        if row_mask.all() or not has_enough_for_verdict(labeled, labels, test_indices[row_mask]):
            return None
        bootstrap = comparison.bootstrap.select(row_mask)
        return bootstrap.compute_lift(predictions.selected[row_mask], predictions.reference[row_mask])

    baseline = comparison.baseline_column
    is_scored = ~np.isnan(baseline.values[test_indices]) if baseline else np.ones(len(test_indices), bool)
    has_scale_change = False
    if baseline and baseline.is_numeric:
        scored_indices = test_indices[is_scored]
        cutoff_times = labeled.dataset.samples.cutoff_times
        has_scale_change = _has_scale_change(baseline.values[scored_indices], cutoff_times[scored_indices])
    scores = compute_univariate_scores(labeled.dataset, features.user_columns, features, labels, labels.labeled_mask)
    scores = [score for score in scores if _is_model_input(score.name, features)]
    trusted = [score for score in scores if any(matches_pattern(score.name, pattern) for pattern in trusted_patterns)]
    return ValidityChecks(
        leaks=[score for score in scores if score.is_leak and score not in trusted],
        trusted_signals=[score for score in trusted if score.is_leak],
        is_all_trusted=len(trusted) == len(scores),
        coverage_drop=_find_coverage_drop(labeled, features, labels, comparison),
        has_scale_change=has_scale_change,
        unscored_fraction=float(np.mean(~is_scored)),
        scored_rows_lift=compute_subset_lift(is_scored),
        unseen_users_lift=compute_subset_lift(~get_overlap_mask(labeled, labels)[test_indices]),
        naive_baseline=_find_naive_baseline(labeled, features, labels, comparison),
    )


def _is_model_input(name: str, features: TrainingFeatures) -> bool:
    """Return whether any method reads the column, field or source `name`. `scorer.exclude` can remove one entirely."""
    if not features.constraints.named_inputs_only or any(name in specs for specs in features.user_columns.values()):
        return True
    return any(name in (column.source, column.field, column.secondary_field) for column in features.aggregates.columns)


def _has_scale_change(scores: np.ndarray, times: np.ndarray) -> bool:
    """Test whether the scores of one period are distributed unlike the rest, as after a change of scorecard."""
    if len(scores) < 2 * _MIN_ROWS_PER_PERIOD:
        return False
    period_edges = np.quantile(times, np.arange(1, _PERIOD_COUNT) / _PERIOD_COUNT)
    period_indices = np.searchsorted(period_edges, times)
    for period_index in range(_PERIOD_COUNT):
        period_mask = period_indices == period_index
        if min(period_mask.sum(), (~period_mask).sum()) < _MIN_ROWS_PER_PERIOD:
            continue
        if ks_2samp(scores[period_mask], scores[~period_mask], method="asymp").statistic > _MAX_PERIOD_KS_DISTANCE:
            return True
    return False


def _find_naive_baseline(
    labeled: LabeledDataset, features: TrainingFeatures, labels: Labels, comparison: MethodComparison
) -> NaiveBaseline | None:
    """Return the better of a constant prediction and the best single feature, if it outperforms the reference."""
    predictions = comparison.predictions
    bootstrap = comparison.bootstrap
    test_indices = predictions.sample_indices
    mean_label = np.average(bootstrap.y, weights=bootstrap.weights)
    candidates = [("a constant prediction", np.full((len(test_indices), labels.output_count), mean_label))]
    if predictions.reference_method == FEATURES_METHOD:
        specs = {FEATURES_METHOD: features.user_columns[FEATURES_METHOD]}
        test_mask = np.isin(np.arange(len(labeled)), test_indices)
        scores = compute_univariate_scores(labeled.dataset, specs, features, labels, test_mask, include_events=False)
        best_name = max(scores, key=lambda score: score.value).name
        for calibrated in RawColumn.read(labeled, best_name, test_indices).iter_predictions(labels, bootstrap):
            candidates.append((f"feature {best_name!r} alone", calibrated[test_indices]))
    title, naive_predictions = max(candidates, key=lambda candidate: bootstrap.compute_primary_metric(candidate[1]))
    metric_value = bootstrap.compute_primary_metric(naive_predictions)
    if metric_value <= comparison.reference.metrics[predictions.primary_metric]:
        return None
    return NaiveBaseline(title, metric_value, bootstrap.compute_lift(predictions.selected, naive_predictions))


def _find_coverage_drop(
    labeled: LabeledDataset, features: TrainingFeatures, labels: Labels, comparison: MethodComparison
) -> CoverageDrop | None:
    """Return a column that the reference depends on and that the test rows mostly lack."""
    predictions = comparison.predictions
    if not predictions.has_user_reference:
        return None
    role = MatrixName(predictions.reference_method)
    specs = features.user_columns[role]
    drops = {}
    for name, column_slice in get_column_slices(specs).items():
        matrix = features[role][:, column_slice]
        training_coverage = _compute_coverage(matrix[labels.training_mask], specs[name])
        test_coverage = _compute_coverage(matrix[predictions.sample_indices], specs[name])
        is_sparse_baseline = role is MatrixName.BASELINE and test_coverage < _MIN_BASELINE_COVERAGE
        if test_coverage < training_coverage / 2 or is_sparse_baseline:
            drops[name] = CoverageDrop(name, training_coverage, test_coverage)
    if role is MatrixName.BASELINE or not drops:
        return next(iter(drops.values()), None)

    # Among many features, some always lose coverage. One matters only if its univariate score on the training rows
    # exceeds the score of the entire reference on the test rows.
    reference_value = comparison.reference.metrics["spearman" if labels.is_regression else "auc"]
    scores = compute_univariate_scores(
        labeled.dataset, features.user_columns, features, labels, labels.training_mask, include_events=False
    )
    return next((drops[score.name] for score in scores if score.name in drops and score.value > reference_value), None)


def _compute_coverage(matrix: np.ndarray, spec: ColumnSpec) -> float:
    """Return the fraction of rows with a number or a known category, or 0 if all of those have the same value."""
    covered = matrix[~np.isnan(matrix[:, 0]), :1] if is_numeric(spec) else matrix[matrix[:, :-1].any(axis=1)]
    is_constant = not (covered != covered[:1]).any()
    return 0.0 if is_constant else len(covered) / len(matrix)
