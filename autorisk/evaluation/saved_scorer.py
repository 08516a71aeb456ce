"""Measure a saved scorer that differs from the one that would be fitted today, since it is what `score` uses."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from autorisk.data.labels import Labels
from autorisk.downstream.labeled_dataset import LabeledDataset
from autorisk.downstream.sample_selection import get_test_mask
from autorisk.downstream.staleness import describe_changes, list_changes
from autorisk.downstream.training_features import TrainingFeatures
from autorisk.errors import InputError
from autorisk.estimators.ensembles import BEST
from autorisk.scoring.feature_matrices import FeatureMatrixCache
from autorisk.scoring.repository import ScorerRepository
from autorisk.scoring.scorer import Scorer
from autorisk.scoring.training_overlap import mark_training_samples

SAVED_METHOD = "saved"


class StaleScorer(NamedTuple):
    """The saved `best` scorer of a target, when a refit would replace it by another.

    Attributes:
        reason: A clause that says why it is stale.
        predictions: Of the test rows, shape [row_count, output_count]. None if it was fitted on some of them, or if it
            cannot read them.
    """

    reason: str
    predictions: np.ndarray | None


def find_stale_scorer(
    labeled: LabeledDataset, features: TrainingFeatures, labels: Labels, digests: Mapping[str, Any]
) -> StaleScorer | None:
    """Return None if `score` would use the model that is fitted on `features`, whose training digests are `digests`."""
    repository = ScorerRepository(labeled.artifacts, labels.name, BEST)
    scorer = repository.load()
    if scorer is None:
        return None
    reason = _explain_staleness(scorer, features, digests)
    if reason is None:
        return None
    metadata = scorer.metadata
    test_indices = np.flatnonzero(get_test_mask(labeled, labels))
    dataset = labeled.dataset.select(test_indices)
    trained_on = mark_training_samples(repository.read_training_keys(), dataset.samples, metadata.last_as_of)
    if metadata.classes == labels.classes and trained_on.false_count == len(trained_on):
        with suppress(InputError):  # The samples may have lost one of its columns.
            user_matrices = metadata.read_user_matrices(labeled.samples_config)
            test_matrices = {role: matrix[test_indices] for role, matrix in user_matrices.items()}
            test_features = FeatureMatrixCache(labeled.artifacts, dataset, test_matrices)
            return StaleScorer(reason, scorer.predict_in_chunks(test_features))
    return StaleScorer(reason, None)


def _explain_staleness(scorer: Scorer, features: TrainingFeatures, digests: Mapping[str, Any]) -> str | None:
    metadata = scorer.metadata
    aggregates = scorer.ensemble.aggregates
    if changes := list_changes(metadata, digests):
        return describe_changes(changes)
    if metadata.events_digest is None or aggregates is None:
        return "it was fitted by an earlier release"
    if metadata.finetuned_fingerprint != digests["finetuned_fingerprint"]:
        return "the network was fine-tuned after it was fitted"
    if not np.array_equal(aggregates.bin_edges, features.aggregates.bin_edges, equal_nan=True):
        return describe_changes(["unlabelled samples"])
    return None
