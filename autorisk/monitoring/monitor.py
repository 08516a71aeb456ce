"""Apply a saved scorer to new data, and test its inputs, scores and outcomes month by month."""

from contextlib import suppress

import numpy as np

from autorisk.artifacts.model_artifacts import ModelArtifacts
from autorisk.data.dataset import Dataset
from autorisk.data.labels import read_outcomes
from autorisk.drift.detection import check_histogram_shift, detect_event_drift, iter_subject_drift
from autorisk.drift.measurement import measure_user_features
from autorisk.drift.results import SCORE_SUBJECT, DriftResult, DriftTest
from autorisk.drift.sampling import MAX_MEASURED_SAMPLES, WeightedSample, group_by_period, subsample_indices
from autorisk.drift.statistics import Observations
from autorisk.errors import InputError
from autorisk.features.user_features import UserFeatureSpecs, read_user_features
from autorisk.monitoring.backtest import OutcomeBacktest
from autorisk.monitoring.event_drift import load_or_fit_references
from autorisk.monitoring.results import ExcludedCounts, MonitoringResult, OutcomeMetrics
from autorisk.scoring.feature_matrices import FeatureMatrixCache
from autorisk.scoring.metadata import ScorerMetadata
from autorisk.scoring.repository import ScorerRepository
from autorisk.scoring.scorer import Scorer, reduce_to_score
from autorisk.scoring.training_overlap import mark_training_samples


def monitor_events(artifacts: ModelArtifacts, dataset: Dataset) -> MonitoringResult:
    """Test the events of each month of `dataset`, for a model without a target."""
    drift = detect_event_drift(load_or_fit_references(artifacts), dataset)
    if not drift:
        raise InputError(
            f"{artifacts.path}: has no profile of its training data; pass the run directory that it was copied from"
        )
    return MonitoringResult(artifacts.path.name, artifacts.fingerprint, None, drift, {}, {})


def monitor_scorer(repository: ScorerRepository, scorer: Scorer, dataset: Dataset) -> MonitoringResult:
    """Test the events, user features, scores and matured labels of each month of `dataset`.

    Args:
        repository: The repository that `scorer` was loaded from.
        scorer: A scorer that has its reference distributions (see `ensure_explainers`).
        dataset: The samples to monitor. Labels are optional.
    """
    artifacts = repository.artifacts
    metadata = scorer.metadata
    event_drift = detect_event_drift(load_or_fit_references(artifacts), dataset)
    sample = WeightedSample.from_dataset(dataset)
    feature_specs, matrices = _read_monitored_features(metadata, dataset)
    features = FeatureMatrixCache(artifacts, dataset, {role: matrices[role] for role in metadata.user_columns})
    predictions = scorer.predict_in_chunks(features)
    is_training = mark_training_samples(repository.read_training_keys(), dataset.samples, metadata.last_as_of)
    # A model directory holds no training keys, so it cannot rule out a sample from before `last_as_of`.
    is_unverified = is_training.is_null().to_numpy(zero_copy_only=False)
    is_unseen = ~is_training.fill_null(True).to_numpy(zero_copy_only=False)
    # Without dates no sample can be ruled out. The scores of all are then tested, but never their outcomes.
    has_dates = dataset.samples.as_of is not None and metadata.last_as_of is not None
    is_score_tested = is_unseen if has_dates else is_unseen | is_unverified
    labels = read_outcomes(dataset.config, dataset.store, dataset.samples, metadata.target, metadata.classes)
    is_testable = is_unseen & labels.labeled_mask if labels else np.zeros_like(is_unseen)

    backtest = OutcomeBacktest(metadata.classes, metadata.training_metric)
    scorer_drift: list[DriftResult] = []
    outcomes: dict[str, OutcomeMetrics] = {}
    excluded: dict[str, ExcludedCounts] = {}
    for period, indices in group_by_period(sample.periods).items():
        score_drift = _detect_score_drift(metadata, predictions, sample, period, indices, is_score_tested)
        test_indices = indices[is_testable[indices]]
        excluded[period] = ExcludedCounts(
            training=int((~is_unseen & ~is_unverified)[indices].sum()),
            unverified=int(is_unverified[indices].sum()),
            immature=int(is_unseen[indices].sum()) - len(test_indices),
        )
        if labels and len(test_indices):
            findings, outcomes[period] = backtest.update(
                labels.y[test_indices], predictions[test_indices], sample.select(test_indices)
            )
            for test, finding in findings.items():
                score_drift.add_finding(test, finding)
        scorer_drift.append(score_drift)

        measured_indices = subsample_indices(indices, MAX_MEASURED_SAMPLES)
        measured_matrices = {role: matrices[role][measured_indices] for role in feature_specs}
        measurements = measure_user_features(feature_specs, measured_matrices)
        measured_sample = sample.select(measured_indices)
        for result in iter_subject_drift(
            metadata.feature_references, measurements, measured_sample, period, len(indices)
        ):
            if result.subject == SCORE_SUBJECT:  # a user feature with the reserved name
                result.subject = f"samples.{SCORE_SUBJECT}"
            scorer_drift.append(result)
    drift = sorted(scorer_drift + event_drift, key=lambda result: result.period)
    return MonitoringResult(artifacts.path.name, artifacts.fingerprint, metadata, drift, outcomes, excluded)


def _read_monitored_features(
    metadata: ScorerMetadata, dataset: Dataset
) -> tuple[UserFeatureSpecs, dict[str, np.ndarray]]:
    """Read all the run's user features or, if the samples lack some, only those that the scorer needs."""
    samples_config = dataset.config.samples
    with suppress(InputError):
        matrices, _ = read_user_features(samples_config, metadata.monitored_columns, metadata.decimal_marks)
        return metadata.monitored_columns, matrices
    return metadata.user_columns, metadata.read_user_matrices(samples_config)


def _detect_score_drift(
    metadata: ScorerMetadata,
    predictions: np.ndarray,
    sample: WeightedSample,
    period: str,
    indices: np.ndarray,
    is_unseen: np.ndarray,
) -> DriftResult:
    """Test the score distribution of the month whose rows are `indices`. The other arrays cover all months.

    In-sample scores are more extreme than out-of-sample ones. A month with only training rows therefore gets a PSI, but
    its status stays OK.
    """
    assert metadata.score_histogram
    result = DriftResult(period, SCORE_SUBJECT, len(indices))
    unseen_indices = indices[is_unseen[indices]]
    tested_indices = unseen_indices if len(unseen_indices) else indices
    scores = Observations.from_column(reduce_to_score(predictions[tested_indices]))
    result.psi, finding = check_histogram_shift(
        metadata.score_histogram, scores, sample.select(tested_indices), "the score distribution"
    )
    if len(unseen_indices):
        result.add_finding(DriftTest.DISTRIBUTION, finding)
    return result
