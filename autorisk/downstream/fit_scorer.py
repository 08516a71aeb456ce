"""Fit a scorer on the training samples."""

import numpy as np

from autorisk.artifacts.finetuned import FINETUNE_HINT, FinetunedModel
from autorisk.data.labels import Labels
from autorisk.downstream.cross_fit import StackingEnsemble, cross_fit
from autorisk.downstream.cross_logits import load_cross_logits
from autorisk.downstream.fit_explainers import fit_explainer, fit_field_effects
from autorisk.downstream.labeled_dataset import LabeledDataset
from autorisk.downstream.training_digests import compute_training_digests
from autorisk.downstream.training_features import TrainingFeatures
from autorisk.drift.fitting import fit_references
from autorisk.drift.histogram import Histogram, fit_histogram
from autorisk.drift.measurement import measure_user_features
from autorisk.drift.reference import References
from autorisk.drift.sampling import MAX_MEASURED_SAMPLES, WeightedSample, subsample_indices
from autorisk.drift.statistics import Observations
from autorisk.errors import InputError, suggest_name
from autorisk.estimators.cross_validation import NO_FOLD
from autorisk.estimators.ensembles import (
    BASE_ESTIMATORS,
    BEST,
    FINETUNED,
    EnsembleSpec,
    build_method_catalog,
    list_base_estimators,
)
from autorisk.estimators.metrics import compute_primary_metric
from autorisk.features.user_features import UserFeatureSpecs, compute_reference_row
from autorisk.scoring.ensemble import FittedEnsemble
from autorisk.scoring.feature_matrices import FeatureMatrixCache
from autorisk.scoring.metadata import ScorerMetadata
from autorisk.scoring.scorer import Scorer, reduce_to_score


def fit_scorer(
    labeled: LabeledDataset, features: TrainingFeatures, labels: Labels, method: str, finetuned: FinetunedModel | None
) -> Scorer:
    """Fit a method and its explainers. With a held-out set, the result is the model that `evaluate` measures.

    Args:
        labeled: The samples.
        features: Their feature matrices.
        labels: The target.
        method: The name of a method, or `BEST` to select one.
        finetuned: The target's fine-tuned model, if it has one.

    Raises:
        InputError: `method` is not available, or the fine-tuned logits that it needs are missing or stale.
    """
    methods = _select_methods(features, method, has_finetuned=finetuned is not None)
    base_estimators = list_base_estimators(methods)
    finetuned_logits = {}
    if FINETUNED in base_estimators:
        saved_logits = load_cross_logits(labeled, labels.name)
        if saved_logits is None:
            raise InputError(f"target {labels.name!r}: the run lacks its fine-tuned logits; {FINETUNE_HINT}")
        finetuned_logits[FINETUNED] = saved_logits
    folds = labeled.make_folds()
    fitted = cross_fit(labeled, features, labels, folds, base_estimators, nested=False)
    logits = fitted.logits | finetuned_logits
    stacking = StackingEnsemble(methods, logits, labels, folds, labeled=labeled)

    stack = stacking.stacks[stacking.best_method]
    estimators = {name: fitted.estimators[name] for name in stack.base_estimators if name != FINETUNED}
    matrix_names = {BASE_ESTIMATORS[name].matrix_name for name in estimators}
    user_columns = {role: specs for role, specs in features.user_columns.items() if role in matrix_names}
    ensemble = FittedEnsemble(stack, estimators, finetuned, features.aggregates, user_columns)

    out_of_fold_logits = {name: folds.compute_out_of_fold_logits(logits[name]) for name in stack.base_estimators}
    rows = np.flatnonzero(labels.training_mask & (folds.assignments != NO_FOLD))
    predictions = stack.predict({name: values[rows] for name, values in out_of_fold_logits.items()})
    feature_references, score_histogram = fit_drift_references(features, features.user_columns, rows, predictions)
    as_of = labeled.dataset.samples.as_of
    metadata = ScorerMetadata(
        target=labels.name,
        classes=labels.classes,
        method=stacking.best_method,
        base_estimators=list(stack.base_estimators),
        user_columns=user_columns,
        decimal_marks=features.decimal_marks,
        typical_values={
            role: compute_reference_row(features[role][labels.training_mask], specs)
            for role, specs in user_columns.items()
        },
        pretrained_fingerprint=labeled.artifacts.fingerprint,
        **compute_training_digests(labeled, features.get_user_matrices(), labels, finetuned),
        last_as_of=None if as_of is None else int(as_of[labels.training_mask].max()),
        monitored_columns=features.user_columns,
        feature_references=feature_references,
        score_histogram=score_histogram,
        training_metric=float(
            compute_primary_metric(labels.y[rows], predictions, labeled.sample_weight[rows, None])[0]
        ),
    )
    explainer = fit_explainer(ensemble, features, labels, out_of_fold_logits)
    return Scorer(metadata, ensemble, explainer, fit_field_effects(ensemble, explainer, features, labels))


def fit_drift_references(
    features: FeatureMatrixCache, user_columns: UserFeatureSpecs, rows: np.ndarray, predictions: np.ndarray
) -> tuple[References, Histogram]:
    """Fit the reference distributions of `user_columns` and of the score.

    Args:
        features: The feature matrices of all samples.
        user_columns: The columns to describe, by role.
        rows: The indices of the reference samples.
        predictions: Those of the reference samples, shape [len(rows), output_count].
    """
    positions = subsample_indices(np.arange(len(rows)), MAX_MEASURED_SAMPLES)
    sampled_rows = rows[positions]
    sample = WeightedSample.from_dataset(features.dataset.select(sampled_rows))
    measurements = measure_user_features(user_columns, {role: features[role][sampled_rows] for role in user_columns})
    scores = Observations.from_column(reduce_to_score(predictions[positions]))
    return fit_references(measurements, sample), fit_histogram(scores, sample)


def requires_finetuning(method: str) -> bool:
    """Return whether the method name `method` includes the fine-tuned network, as `today+vectors+finetuned` does."""
    return FINETUNED in method


def _select_methods(features: TrainingFeatures, method: str, has_finetuned: bool) -> dict[str, EnsembleSpec]:
    """Return the candidate methods: all of them for `BEST`, and otherwise only `method`."""
    methods = features.build_method_catalog(has_finetuned).methods
    if method == BEST:
        return methods
    if method in methods:
        return {method: methods[method]}
    if (
        method in build_method_catalog(features.user_columns, has_finetuned=True).methods
        and features.constraints.named_inputs_only
    ):
        hint = "it cannot honour `scorer.exclude` or `scorer.monotone`, so use `best`"
    elif requires_finetuning(method) and not has_finetuned:
        hint = "run `autorisk finetune` first"
    else:
        hint = suggest_name(method, [BEST, *methods])
    raise InputError(f"method: this run has no {method!r}; {hint}")
