"""Add-one-in ablation: the gain over the reference from each source alone, and from each field alone.

No method is refitted. A small gradient-boosted model on one field's aggregates is fitted to the reference's residuals
on the training rows, and evaluated on the test rows. Fields are correlated, so their gains are not additive.
"""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy.special import expit, softmax
lazy import lightgbm

from autorisk.data.labels import Labels
from autorisk.downstream.labeled_dataset import LabeledDataset
from autorisk.downstream.training_features import TrainingFeatures
from autorisk.estimators.cross_validation import assign_folds
from autorisk.estimators.ensembles import MatrixName
from autorisk.estimators.intervals import Lift
from autorisk.estimators.metrics import compute_primary_metric
from autorisk.evaluation.bootstrap import PairedBootstrap
from autorisk.evaluation.predictions import TargetPredictions

# Larger datasets are subsampled, which keeps the ablation to seconds.
_MAX_TRAINING_ROWS = 20_000
_MAX_TEST_ROWS = 30_000
_FOLD_COUNT = 3
_EARLY_STOPPING_FOLD_COUNT = 4  # One of these folds is the validation set.
_EARLY_STOPPING_ROUNDS = 10
_MAX_BOOSTING_ROUNDS = 100
_RESAMPLE_COUNT = 300
_LIGHTGBM_PARAMETERS: dict[str, Any] = {
    "learning_rate": 0.1,
    "num_leaves": 4,
    "lambda_l2": 10.0,
    "feature_fraction": 0.5,
    "max_bin": 31,
    "force_col_wise": True,
    "deterministic": True,
    "num_threads": 1,
    "verbosity": -1,
}


@dataclass(frozen=True)
class AblationResult:
    """The gain in the primary metric from one source or field.

    Attributes:
        source: The source's name, or None for the user's features.
        field: `SOURCE.FIELD`, or None for all fields of the source.
        gain: Over the user's model or, if there is none, over a constant prediction.
    """

    source: str | None
    field: str | None
    gain: Lift


class _FeatureGroup(NamedTuple):
    """Identifies columns that are added together. See `AblationResult` for the fields."""

    source: str | None
    field: str | None


def run_ablation(
    labeled: LabeledDataset, features: TrainingFeatures, labels: Labels, predictions: TargetPredictions
) -> list[AblationResult]:
    """Measure every source and field, and the user's features if the reference is a numeric baseline score.

    Returns:
        The sources by descending gain, each followed by its fields by descending gain.
    """
    booster = ResidualBooster(labeled, labels, predictions)
    corrected_by_group = {
        group: booster.fit_predict(features[MatrixName.AGGREGATES], column_indices)
        for group, column_indices in _group_aggregate_columns(features).items()
    }
    if predictions.baseline_scores is not None and MatrixName.FEATURES in features.user_columns:
        matrix = features[MatrixName.FEATURES]
        corrected_by_group[_FeatureGroup(None, None)] = booster.fit_predict(matrix, list(range(matrix.shape[1])))
    uncorrected = booster.predict_uncorrected()

    bootstrap = PairedBootstrap(
        predictions.y, predictions.weights, predictions.clusters, seed=0, resample_count=_RESAMPLE_COUNT
    ).select(booster.test_rows)
    differences = defaultdict(list)
    for weights in bootstrap.iter_weights():
        reference_metric = compute_primary_metric(bootstrap.y, uncorrected, weights)
        for group, corrected in corrected_by_group.items():
            differences[group].append(compute_primary_metric(bootstrap.y, corrected, weights) - reference_metric)

    results = [
        AblationResult(group.source, group.field, Lift.from_bootstrap(np.concatenate(chunks)))
        for group, chunks in differences.items()
    ]
    results.sort(key=lambda result: (result.field is not None, -result.gain.value))
    source_order = list(dict.fromkeys(result.source for result in results))
    return sorted(results, key=lambda result: source_order.index(result.source))


def _group_aggregate_columns(features: TrainingFeatures) -> dict[_FeatureGroup, list[int]]:
    """Group column indices by source and by field. An aggregate of two fields belongs only to its source."""
    indices_by_group = defaultdict(list)
    for index, column in enumerate(features.aggregates.columns):
        indices_by_group[_FeatureGroup(column.source, None)].append(index)
        if column.secondary_field is None:
            indices_by_group[_FeatureGroup(column.source, column.field)].append(index)
    return dict(indices_by_group)


class ResidualBooster:
    """Gradient boosting that starts from the reference's logits, fitted on other users than those it predicts.

    Attributes:
        test_rows: The subsample of the test rows that is predicted, as ascending indices into the test rows.
    """

    def __init__(self, labeled: LabeledDataset, labels: Labels, predictions: TargetPredictions) -> None:
        self._labeled = labeled
        self._y = labels.y
        self._class_count = len(predictions.classes)
        self._seed = labeled.config.train.seed % 2**31  # LightGBM takes a signed 32-bit seed.
        rng = np.random.default_rng(self._seed)
        self.test_rows = np.sort(rng.permutation(predictions.row_count)[:_MAX_TEST_ROWS])
        self._test_indices = predictions.sample_indices[self.test_rows]

        reference = predictions.reference_for_all_samples
        eligible_indices = np.flatnonzero(labels.training_mask & np.isfinite(reference).all(axis=1))
        training_indices = rng.permutation(eligible_indices)[:_MAX_TRAINING_ROWS]
        if not predictions.has_user_reference:
            weights = labeled.sample_weight[eligible_indices]
            mean_prediction = np.average(reference[eligible_indices], axis=0, weights=weights)
            reference = np.broadcast_to(mean_prediction, reference.shape)
        self._initial_logits = _to_raw_scores(reference, self._class_count)

        # Each split is the sample indices to fit on, and a mask of the `test_rows` to predict.
        self._splits = [(training_indices, np.ones(len(self.test_rows), bool))]
        if labeled.is_cross_validated:
            folds = self._assign_folds(np.arange(len(labeled)), _FOLD_COUNT)
            self._splits = [
                (training_indices[folds[training_indices] != fold], folds[self._test_indices] == fold)
                for fold in range(_FOLD_COUNT)
            ]

    def predict_uncorrected(self) -> np.ndarray:
        """Return the starting predictions for `test_rows`, shape [len(test_rows), output_count]."""
        return _from_raw_scores(self._initial_logits[self._test_indices], self._class_count)

    def fit_predict(self, matrix: np.ndarray, column_indices: list[int]) -> np.ndarray:
        """Boost on some columns of `matrix`, shape [sample_count, width], and return predictions for `test_rows`."""
        logits = self._initial_logits[self._test_indices].copy()
        for training_indices, test_mask in self._splits:
            if test_mask.any():
                x_train = matrix[training_indices[:, None], column_indices]
                x_test = matrix[self._test_indices[test_mask, None], column_indices]
                logits[test_mask] += self._compute_correction(x_train, training_indices, x_test)
        return _from_raw_scores(logits, self._class_count)

    def _compute_correction(self, x: np.ndarray, sample_indices: np.ndarray, x_test: np.ndarray) -> np.ndarray:
        """Fit on `x`, the features of `sample_indices`, and return the change of the logits for `x_test`."""
        validation_mask = self._assign_folds(sample_indices, _EARLY_STOPPING_FOLD_COUNT) == 0
        if validation_mask.all():
            return np.zeros((len(x_test), 1))
        y = self._y[sample_indices]
        weights = self._labeled.sample_weight[sample_indices]
        weights = weights / weights.mean()
        initial_logits = self._initial_logits[sample_indices]
        if self._class_count <= 2:
            initial_logits = initial_logits[:, 0]

        def build_dataset(mask: np.ndarray) -> lightgbm.Dataset:
            return lightgbm.Dataset(x[mask], y[mask], weight=weights[mask], init_score=initial_logits[mask])

        parameters = _LIGHTGBM_PARAMETERS | {
            "seed": self._seed,
            "min_data_in_leaf": int(np.clip(len(sample_indices) // 40, 3, 50)),
            "objective": {0: "regression", 2: "binary"}.get(self._class_count, "multiclass"),
            "num_class": self._initial_logits.shape[1],
        }
        model = lightgbm.train(
            parameters,
            build_dataset(~validation_mask),
            num_boost_round=_MAX_BOOSTING_ROUNDS,
            valid_sets=[build_dataset(validation_mask)],
            callbacks=[lightgbm.early_stopping(_EARLY_STOPPING_ROUNDS, verbose=False)],
        )
        # A constant shift only recalibrates the reference, so it must not count as the gain of a field.
        mean_shift = np.average(model.predict(x, raw_score=True, num_threads=1), axis=0, weights=weights)
        return np.reshape(model.predict(x_test, raw_score=True, num_threads=1) - mean_shift, (len(x_test), -1))

    def _assign_folds(self, sample_indices: np.ndarray, fold_count: int) -> np.ndarray:
        """Assign folds by group, stratified by class."""
        strata = np.zeros((len(sample_indices), 1), np.int64)
        if self._class_count:
            strata = self._y[sample_indices, None].astype(np.int64)
        return assign_folds(self._labeled.groups[sample_indices], strata, fold_count, self._seed)


def _to_raw_scores(predictions: np.ndarray, class_count: int) -> np.ndarray:
    """Convert to LightGBM's raw scores: the value (no classes), the log-odds (two), or log-probabilities (more)."""
    if not class_count:
        return np.array(predictions, np.float64)
    log_probabilities = np.log(predictions.clip(1e-12))
    return log_probabilities[:, 1:] - log_probabilities[:, :1] if class_count == 2 else log_probabilities


def _from_raw_scores(raw_scores: np.ndarray, class_count: int) -> np.ndarray:
    """Invert `_to_raw_scores`."""
    if class_count == 2:
        return expit(np.hstack([-raw_scores, raw_scores]))
    return softmax(raw_scores, axis=1) if class_count else raw_scores
