"""A scorer: one method, fitted for one target on the training samples, with what explains its scores."""

from dataclasses import dataclass

import numpy as np

from autorisk.estimators.stacking import Stack
from autorisk.scoring.ensemble import FittedEnsemble
from autorisk.scoring.explain.field_effects import FieldEffects
from autorisk.scoring.explain.surrogate import Explainer
from autorisk.scoring.feature_matrices import FeatureMatrixCache
from autorisk.scoring.metadata import ScorerMetadata
from autorisk.utils.progress import log_progress


@dataclass
class Scorer:
    """A fitted ensemble with its metadata and its explainers.

    Attributes:
        metadata: The content of scorer.json.
        ensemble: Computes the predictions.
        explainer: None for a scorer of format 2.
        field_effects: None too if `explainer` attributes the score exactly.
    """

    metadata: ScorerMetadata
    ensemble: FittedEnsemble
    explainer: Explainer | None = None
    field_effects: FieldEffects | None = None

    @property
    def stack(self) -> Stack:
        """The stack of `ensemble`."""
        return self.ensemble.stack

    def predict(self, features: FeatureMatrixCache) -> np.ndarray:
        """Return class probabilities, or regression outputs. Shape [sample_count, output_count]."""
        return self.ensemble.predict(features)

    def predict_in_chunks(self, features: FeatureMatrixCache) -> np.ndarray:
        """Return the result of `predict` in bounded memory. Chunks are by user, since a user's samples share work."""
        order = np.argsort(features.dataset.user_indices, kind="stable")
        chunks = (self.predict(features.select(order[rows])) for rows in features.dataset.get_chunk_slices())
        predictions = np.concatenate(list(log_progress(chunks, "Scored", "samples", len(order))))
        return predictions[np.argsort(order)]


def reduce_to_score(predictions: np.ndarray) -> np.ndarray:
    """Reduce predictions to shape [row_count].

    The score is the probability of the positive class, the highest of more than two probabilities, or the regression
    output.
    """
    scores = predictions.max(axis=1) if predictions.shape[1] > 2 else predictions[:, -1]
    return scores.astype(np.float64)
