"""The feature matrices of a set of samples, computed on first use."""

from collections.abc import Iterator, Mapping

import numpy as np

from autorisk.artifacts.finetuned import FinetunedModel
from autorisk.artifacts.model_artifacts import ModelArtifacts
from autorisk.data.dataset import Dataset
from autorisk.data.point_in_time import EventSequences
from autorisk.estimators.base import Matrix
from autorisk.estimators.ensembles import MatrixName
from autorisk.estimators.row_views import RowView
from autorisk.features.aggregates import AggregateTransformer
from autorisk.features.legacy_aggregates import compute_legacy_aggregates
from autorisk.features.tfidf import count_tokens
from autorisk.utils.progress import log_progress


class FeatureMatrixCache:
    """Matrices by name, each with one row for each sample of `dataset`.

    The matrices that come from the events are computed when they are first read. See `MatrixName` for the names.
    """

    def __init__(
        self,
        artifacts: ModelArtifacts,
        dataset: Dataset,
        matrices: Mapping[str, Matrix],
        aggregates: AggregateTransformer | None = None,
    ) -> None:
        """Create a cache.

        Args:
            artifacts: The pretrained model, which provides the embeddings.
            dataset: The samples and their events.
            matrices: The matrices that cannot be computed from the events: the user's baseline and features.
            aggregates: Required for `MatrixName.AGGREGATES` and `MatrixName.RANKS`.
        """
        self.artifacts = artifacts
        self.dataset = dataset
        self._matrices = dict(matrices)
        self._aggregates = aggregates

    @property
    def aggregates(self) -> AggregateTransformer:
        """The transformer whose `columns` describe the aggregates and their ranks. Replacing it evicts both."""
        assert self._aggregates, "this FeatureMatrixCache has no AggregateTransformer"
        return self._aggregates

    @aggregates.setter
    def aggregates(self, aggregates: AggregateTransformer | None) -> None:
        if aggregates is not self._aggregates:
            previous_max_events = self._max_events
            self._aggregates = aggregates
            if self._max_events != previous_max_events:
                self._matrices.pop(MatrixName.TOKEN_COUNTS, None)
            self._matrices.pop(MatrixName.AGGREGATES, None)
            self._matrices.pop(MatrixName.RANKS, None)

    @property
    def _max_events(self) -> int | None:
        """The limit on the events that are counted and aggregated, or None for the whole history."""
        return self._aggregates.max_events if self._aggregates else self.artifacts.max_events

    def __getitem__(self, name: str) -> Matrix:
        if name not in self._matrices:
            self._matrices |= self._compute_matrices(name)
        return self._matrices[name]

    def get_view(self, name: str) -> Matrix:
        """Return the matrix `name` for reading by rows. The ranks, as large as the aggregates, are not stored."""
        if name == MatrixName.RANKS and not self.is_cached(name):
            aggregates = self[MatrixName.AGGREGATES]
            return RowView(aggregates, np.arange(len(aggregates)), self.aggregates.compute_normal_scores)
        return self[name]

    def is_cached(self, name: str) -> bool:
        """Return whether the matrix `name` is available without computation."""
        return name in self._matrices

    def update(self, matrices: Mapping[str, Matrix]) -> None:
        """Add or replace matrices."""
        self._matrices.update(matrices)

    def select(self, rows: slice | np.ndarray) -> FeatureMatrixCache:
        """Return a cache for a subset of the samples, with the rows of the matrices that are already computed."""
        matrices = {name: matrix[rows] for name, matrix in self._matrices.items()}
        return FeatureMatrixCache(self.artifacts, self.dataset.select(rows), matrices, self._aggregates)

    def get_finetuned_embeddings(self, finetuned: FinetunedModel) -> np.ndarray:
        """Return the embeddings of a fine-tuned network, shape [sample_count, width]. They are cached too."""
        name = f"{MatrixName.EMBEDDINGS}/{finetuned.fingerprint}"
        if name not in self._matrices:
            embeddings, event_counts = finetuned.embedder.embed(self.dataset)
            self.update({name: embeddings, MatrixName.EVENT_COUNTS: event_counts})
        return self._matrices[name]

    def compute_finetuned_logits(self, finetuned: FinetunedModel) -> np.ndarray:
        """Return the logits of a fine-tuned network, shape [sample_count, output_count]."""
        return finetuned.head.compute_logits(self.get_finetuned_embeddings(finetuned))

    def _compute_matrices(self, name: str) -> dict[str, Matrix]:
        """Return the matrix `name`, and any other that the same pass produces."""
        store = self.dataset.store
        match name:
            case MatrixName.EMBEDDINGS:
                embeddings, event_counts = self._compute_embeddings()
                return {name: embeddings, MatrixName.EVENT_COUNTS: event_counts}
            case MatrixName.EVENT_COUNTS:
                return {name: np.concatenate([chunk.lengths for chunk in self._iter_sequences(name)])}
            case MatrixName.TOKEN_COUNTS:
                return {name: count_tokens(store, self._iter_sequences(name))}
            case MatrixName.AGGREGATES:
                return {name: self._compute_aggregates()}
            case MatrixName.RANKS:
                return {name: self.aggregates.compute_normal_scores(self[MatrixName.AGGREGATES])}
            case MatrixName.LEGACY_AGGREGATES:
                return {name: compute_legacy_aggregates(store, self._iter_sequences(name))}
        raise KeyError(name)

    def _compute_aggregates(self) -> np.ndarray:
        """Fill the matrix a chunk at a time, because concatenating the chunks would double the peak memory."""
        matrix = np.empty((len(self.dataset.samples), len(self.aggregates.columns)), np.float32)
        chunks = self.dataset.get_chunk_slices()
        for rows in log_progress(
            chunks, "Computing aggregates", "samples", len(matrix), lambda rows: len(matrix[rows])
        ):
            sequences = self.dataset.select(rows).iter_sequences(self._max_events)
            matrix[rows] = self.aggregates.transform(self.dataset.store, sequences)
        return matrix

    def _compute_embeddings(self) -> tuple[np.ndarray, np.ndarray]:
        return self.artifacts.embedder.embed(self.dataset)

    def _iter_sequences(self, name: str) -> Iterator[EventSequences]:
        max_events = self.artifacts.max_events if name == MatrixName.EVENT_COUNTS else self._max_events
        return log_progress(
            self.dataset.iter_sequences(max_events),
            f"Computing {name.replace('_', ' ')}",
            "samples",
            len(self.dataset.samples),
            lambda chunk: len(chunk.user_indices),
        )
