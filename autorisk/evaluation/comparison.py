"""Fit every method for one target, and compare them with the reference on the same test rows."""

from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

import numpy as np

from autorisk.data.labels import Labels
from autorisk.downstream.cross_fit import StackingEnsemble, cross_fit
from autorisk.downstream.labeled_dataset import LabeledDataset
from autorisk.downstream.sample_selection import get_test_mask
from autorisk.downstream.training_features import TrainingFeatures
from autorisk.drift.histogram import compute_psi
from autorisk.estimators.cross_validation import NO_FOLD, CrossFitLogits, Folds
from autorisk.estimators.ensembles import (
    BEST,
    EVERYTHING,
    FINETUNED,
    WITHOUT_NETWORK,
    EnsembleSpec,
    MethodCatalog,
    list_base_estimators,
)
from autorisk.estimators.intervals import Lift
from autorisk.evaluation.bootstrap import PairedBootstrap
from autorisk.evaluation.method_metrics import BootstrappedMetrics, MethodResult
from autorisk.evaluation.predictions import AGGREGATES_METHOD, BASELINE_METHOD, FEATURES_METHOD, TargetPredictions
from autorisk.evaluation.raw_column import RawColumn
from autorisk.evaluation.saved_scorer import SAVED_METHOD, StaleScorer
from autorisk.features.user_features import read_column_matrix

# The first available method is the reference, so labels have no influence on which one it is.
_REFERENCE_PRIORITY = (BASELINE_METHOD, FEATURES_METHOD, AGGREGATES_METHOD)
_BASELINE_DESCRIPTION = "Your score in its own order. Missing values and codes rank where their outcomes put them."
_SAVED_METHOD_SPEC = EnsembleSpec("Saved scorer", (), "The stale scorer that `score` uses until `--refit`.")


class GainComponent(StrEnum):
    """One component of the total lift. The values are the public keys of `TargetResult.gains`."""

    SEQUENCES = "The sequences add"  # Features of the events, over the user's score and features.
    NETWORK = "The network adds"  # The pretrained or fine-tuned network, over everything else.


@dataclass(frozen=True)
class MethodComparison:
    """The metrics of all methods for one target.

    Attributes:
        predictions: The test rows and their predictions.
        bootstrap: The resamples from which the intervals were computed.
        methods: The metrics of each method, by name.
        gains: The lift in the primary metric, by component.
        has_event_gain: Whether the selected method is significantly better than the user's score and features combined.
        score_psi: PSI of the selected method's scores, training against held-out rows. None under cross-validation,
            and for a stale scorer.
        baseline_column: `samples.baseline`, if configured.
        refit_method: The method that `score --refit` would select.
        stale_scorer: The saved scorer, if it is stale. If it has predictions, it is the selected method.
    """

    predictions: TargetPredictions
    bootstrap: PairedBootstrap
    methods: dict[str, MethodResult]
    gains: dict[GainComponent, Lift]
    has_event_gain: bool
    score_psi: float | None
    baseline_column: RawColumn | None
    refit_method: str
    stale_scorer: StaleScorer | None

    @property
    def reference(self) -> MethodResult:
        """The metrics of the reference method."""
        return self.methods[self.predictions.reference_method]

    @property
    def selected(self) -> MethodResult:
        """The metrics of the selected method."""
        return self.methods[self.predictions.selected_method]


class _EnsembleOutput(NamedTuple):
    """The predictions of the stacked ensembles. See `TargetPredictions` for the fields."""

    by_method: dict[str, np.ndarray]
    selected_method: str
    reference_for_all_samples: np.ndarray
    score_psi: float | None


def compare_methods(
    labeled: LabeledDataset,
    features: TrainingFeatures,
    labels: Labels,
    finetuned_logits: CrossFitLogits | None,
    stale_scorer: StaleScorer | None = None,
) -> MethodComparison:
    """Fit every method on the training rows of one target, and measure it on the test rows.

    Args:
        labeled: The samples and their split.
        features: The feature matrices of `labeled`.
        labels: The target.
        finetuned_logits: Cross-fitted logits of the fine-tuned network. Without them, its methods are omitted.
        stale_scorer: The result of `find_stale_scorer`.
    """
    test_indices = np.flatnonzero(get_test_mask(labeled, labels))
    bootstrap = PairedBootstrap(
        y=labels.y[test_indices],
        weights=labeled.sample_weight[test_indices],
        clusters=labeled.groups[test_indices],
        seed=labeled.config.train.seed,
    )
    catalog = features.build_method_catalog(has_finetuned=finetuned_logits is not None)
    reference_method = next(method for method in _REFERENCE_PRIORITY if method in catalog.methods)
    output = _fit_and_predict(
        labeled, features, labels, finetuned_logits, catalog.methods, reference_method, test_indices
    )

    refit_method = output.selected_method
    if stale_scorer and stale_scorer.predictions is not None:
        output.by_method[SAVED_METHOD] = stale_scorer.predictions
        catalog.methods[SAVED_METHOD] = _SAVED_METHOD_SPEC
        output = output._replace(selected_method=SAVED_METHOD, score_psi=None)

    reference_for_all_samples = output.reference_for_all_samples
    baseline_column = None
    baseline_scores = None
    if labeled.samples_config.baseline:
        baseline_column = RawColumn.read(labeled, labeled.samples_config.baseline, test_indices)
        reference_for_all_samples = _select_baseline_calibration(
            labeled, labels, bootstrap, baseline_column, reference_for_all_samples
        )
        output.by_method[BASELINE_METHOD] = reference_for_all_samples[test_indices]
        if baseline_column.is_numeric:
            baseline_scores = baseline_column.values[test_indices]

    predictions = TargetPredictions(
        classes=labels.classes,
        reference_method=reference_method,
        selected_method=output.selected_method,
        by_method=output.by_method,
        sample_indices=test_indices,
        y=bootstrap.y,
        weights=labeled.dataset.samples.get_weights(labels.labeled_mask)[test_indices],
        clusters=bootstrap.clusters,
        is_returning=_mark_returning_users(labeled)[test_indices],
        reference_for_all_samples=reference_for_all_samples,
        exposure=_read_exposure(labeled, test_indices),
        baseline_scores=baseline_scores,
    )
    class_weights = np.bincount(
        labels.class_indices[labels.training_mask], labeled.sample_weight[labels.training_mask], labels.output_count
    )
    metrics = BootstrappedMetrics(predictions, bootstrap, class_weights)
    return MethodComparison(
        predictions=predictions,
        bootstrap=bootstrap,
        methods={
            method: metrics.build_result(
                method, spec.title, _BASELINE_DESCRIPTION if method == BASELINE_METHOD else spec.description
            )
            for method, spec in catalog.methods.items()
        },
        gains=_compute_gains(metrics, catalog),
        has_event_gain=metrics.compute_lift(output.selected_method, catalog.user_method or reference_method).is_gain,
        score_psi=output.score_psi,
        baseline_column=baseline_column,
        refit_method=refit_method,
        stale_scorer=stale_scorer,
    )


def _fit_and_predict(
    labeled: LabeledDataset,
    features: TrainingFeatures,
    labels: Labels,
    finetuned_logits: CrossFitLogits | None,
    methods: dict[str, EnsembleSpec],
    reference_method: str,
    test_indices: np.ndarray,
) -> _EnsembleOutput:
    """Fit `methods` as `score` does, and predict each test row with models that have not seen its label."""
    folds = labeled.make_folds()
    base_estimators = list_base_estimators(methods)

    def compute_base_logits(nested: bool) -> dict[str, CrossFitLogits]:
        logits = cross_fit(labeled, features, labels, folds, base_estimators, nested=nested).logits
        return logits | {FINETUNED: finetuned_logits} if finetuned_logits else logits

    base_logits = compute_base_logits(nested=False)
    ensemble = StackingEnsemble(methods, base_logits, labels, folds, labeled=labeled)
    if labeled.is_cross_validated:
        by_method = _predict_nested(labeled, labels, methods, compute_base_logits(nested=True), folds, test_indices)
        score_psi = None
    else:
        by_method = ensemble.predict(test_indices)
        score_psi = _compute_score_psi(labeled, labels, ensemble)
    # Under cross-validation the method was selected with all labels, so its own metrics would be optimistic. Use, for
    # each fold, the predictions of the method that was selected without that fold.
    best_predictions = by_method.pop(BEST)
    if ensemble.best_method != reference_method:
        by_method[ensemble.best_method] = best_predictions

    reference_stack = ensemble.stacks[reference_method]
    has_fold = folds.assignments != NO_FOLD
    reference_for_all_samples = np.full((len(labeled), labels.output_count), np.nan)
    reference_for_all_samples[has_fold] = reference_stack.predict(
        {
            name: folds.compute_out_of_fold_logits(base_logits[name])[has_fold]
            for name in reference_stack.base_estimators
        }
    )
    reference_for_all_samples[test_indices] = by_method[reference_method]
    return _EnsembleOutput(by_method, ensemble.best_method, reference_for_all_samples, score_psi)


def _predict_nested(
    labeled: LabeledDataset,
    labels: Labels,
    methods: dict[str, EnsembleSpec],
    nested_logits: dict[str, CrossFitLogits],
    folds: Folds,
    test_indices: np.ndarray,
) -> dict[str, np.ndarray]:
    """Predict each fold with stacks that were fitted and selected without it (nested cross-validation)."""
    by_method = {method: np.empty((len(test_indices), labels.output_count)) for method in [*methods, BEST]}
    test_folds = folds.assignments[test_indices]
    for fold in np.unique(test_folds):
        fold_mask = test_folds == fold
        ensemble = StackingEnsemble(methods, nested_logits, labels, folds, int(fold), labeled=labeled)
        for method, predictions in ensemble.predict(test_indices[fold_mask]).items():
            by_method[method][fold_mask] = predictions
    return by_method


def _compute_score_psi(labeled: LabeledDataset, labels: Labels, ensemble: StackingEnsemble) -> float:
    """Return the largest PSI of any output of the best method, between the training rows and the held-out rows."""
    training_scores = ensemble.predict_training_rows()
    held_out_scores = ensemble.predict(np.flatnonzero(labeled.held_out_mask))[BEST]
    outputs = [1] if labels.is_binary else range(labels.output_count)
    return max(compute_psi(training_scores[:, output], held_out_scores[:, output]) for output in outputs)


def _select_baseline_calibration(
    labeled: LabeledDataset,
    labels: Labels,
    bootstrap: PairedBootstrap,
    column: RawColumn,
    stacked_predictions: np.ndarray,
) -> np.ndarray:
    """Return the baseline's predictions for all samples, under the calibration that is best on the test rows."""
    candidates = list(column.iter_predictions(labels, bootstrap))
    # One calibration preserves the order of a numeric score. Cross-validation has one for each fold, which does not.
    if not (labeled.is_cross_validated and column.is_numeric):
        candidates.insert(0, stacked_predictions)
    return max(
        candidates, key=lambda candidate: round(bootstrap.compute_primary_metric(candidate[column.test_indices]), 9)
    )


def _compute_gains(metrics: BootstrappedMetrics, catalog: MethodCatalog) -> dict[GainComponent, Lift]:
    gains = {}
    if catalog.user_method:
        gains[GainComponent.SEQUENCES] = metrics.compute_lift(WITHOUT_NETWORK, catalog.user_method)
    if EVERYTHING in catalog.methods:
        gains[GainComponent.NETWORK] = metrics.compute_lift(EVERYTHING, WITHOUT_NETWORK)
    return gains


def _read_exposure(labeled: LabeledDataset, sample_indices: np.ndarray) -> np.ndarray | None:
    column_name = labeled.samples_config.exposure
    if not column_name:
        return None
    matrix, _ = read_column_matrix(labeled.samples_config, {column_name: None}, {})
    return matrix[sample_indices, 0]


def _mark_returning_users(labeled: LabeledDataset) -> np.ndarray:
    """Return a mask of the samples whose user has an earlier sample, by `as_of` or else by row order."""
    as_of = labeled.dataset.samples.as_of
    times = np.arange(len(labeled)) if as_of is None else as_of
    first_times = np.full(labeled.user_indices.max() + 1, np.iinfo(np.int64).max)
    np.minimum.at(first_times, labeled.user_indices, times)
    return times > first_times[labeled.user_indices]
