"""Paired cluster bootstrap: compare predictions on the same rows and the same resamples."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from autorisk.estimators.intervals import Lift, iter_bootstrap_weights
from autorisk.estimators.metrics import compute_primary_metric


class PairedBootstrap(NamedTuple):
    """The labels of some test rows, and the definition of their resamples.

    Attributes:
        y: Class indices, or the values of a numeric target, shape [row_count].
        weights: Sample weights, shape [row_count].
        clusters: User or group of each row, shape [row_count]. A resample draws whole clusters.
        seed: Seed of the resampling. Every comparison uses the same resamples.
        resample_count: Number of resamples. By default it depends on the number of rows.
    """

    y: np.ndarray
    weights: np.ndarray
    clusters: np.ndarray
    seed: int
    resample_count: int | None = None

    def select(self, rows: np.ndarray) -> PairedBootstrap:
        """Return the bootstrap of a subset of the rows, given as a Boolean mask or as indices."""
        return self._replace(y=self.y[rows], weights=self.weights[rows], clusters=self.clusters[rows])

    def iter_weights(self) -> Iterator[np.ndarray]:
        """Yield the original weights, shape [row_count, 1], then chunks of shape [row_count, chunk_resample_count]."""
        yield self.weights[:, None]
        yield from iter_bootstrap_weights(self.clusters, self.weights, self.seed, self.resample_count)

    def compute_primary_metric(self, predictions: np.ndarray) -> float:
        """Return the AUC, or R² for a numeric target, of `predictions` of shape [row_count, output_count]."""
        return float(compute_primary_metric(self.y, predictions, self.weights[:, None])[0])

    def compute_lift(self, predictions: np.ndarray, reference_predictions: np.ndarray) -> Lift:
        """Return the primary metric of `predictions` minus that of `reference_predictions`, with its interval."""
        differences = [
            compute_primary_metric(self.y, predictions, weights)
            - compute_primary_metric(self.y, reference_predictions, weights)
            for weights in self.iter_weights()
        ]
        return Lift.from_bootstrap(np.concatenate(differences))
