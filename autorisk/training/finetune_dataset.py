"""The labeled samples of fine-tuning, partitioned into minibatches and collated as for inference."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from autorisk.batch import TILE_SIZE, Batch
from autorisk.config import TrainSettings
from autorisk.data.event_store import EventStore
from autorisk.data.point_in_time import iter_sample_sequences
from autorisk.features.segment_ops import compute_segment_positions
from autorisk.model.embedding_model import EmbeddingModel
from autorisk.model.inference import iter_model_batches
from autorisk.model.inputs.prefix_sharing import iter_shared_sequences
from autorisk.training.scaling import DEVICE_SCALES
from autorisk.utils.devices import move_to_device
from autorisk.utils.ragged import find_group_starts

_TARGET_STEPS_PER_EPOCH = 100
_MIN_ROWS_PER_STEP = 16
# Consecutive samples of one user share a forward pass, and at most this fraction of a minibatch is one such group.
_MAX_GROUP_FRACTION = 1 / 32
_MAX_CACHED_EVENTS = 5_000_000  # About a gigabyte of collated batches.


class FinetuneBatch(NamedTuple):
    """A micro-batch of samples, collated as for inference, with their labels."""

    batch: Batch
    count_features: Tensor | None  # The count projection's output, which is constant during fine-tuning.
    y: Tensor  # [row_count, target_count]: class indices or values, and NaN without a label.
    loss_weights: Tensor  # [row_count]: make the mean loss of a step's micro-batches a weighted mean over rows.


class FinetuneDataset:
    """Labeled samples, partitioned once into minibatches of one optimizer step each.

    A minibatch has rows of a single fold, so the models of all folds can share the collated batches.

    Args:
        model: The model that collates the batches.
        store: The samples' events.
        user_indices: The user of each row, shape [row_count].
        cutoff_times: The cutoff of each row, shape [row_count].
        y: Class indices or values, with NaN for a missing label, shape [row_count, target_count].
        sample_weight: Shape [row_count].
        fold_indices: The fold of each row, shape [row_count]. Rows with a negative fold are not used.
        settings: Supplies the seed and the micro-batch size.

    Attributes:
        minibatch_rows: The row indices of each minibatch.
    """

    def __init__(
        self,
        model: EmbeddingModel,
        store: EventStore,
        user_indices: np.ndarray,
        cutoff_times: np.ndarray,
        y: np.ndarray,
        sample_weight: np.ndarray,
        fold_indices: np.ndarray,
        settings: TrainSettings,
    ) -> None:
        self.y = y
        self._model = model
        self._store = store
        self._user_indices = user_indices
        self._cutoff_times = cutoff_times
        scale = DEVICE_SCALES[model.device.type]
        self._max_tile_count = (settings.batch_events or scale.max_batch_slots) // TILE_SIZE
        rows = np.flatnonzero(fold_indices >= 0)
        self._sample_weight = sample_weight / sample_weight[rows].mean()
        rows_per_step = int(
            np.clip(len(rows) // _TARGET_STEPS_PER_EPOCH, _MIN_ROWS_PER_STEP, scale.max_finetuning_rows)
        )
        group_size = max(1, int(_MAX_GROUP_FRACTION * rows_per_step)) if model.supports_prefix_sharing else 1
        rows = rows[np.lexsort((cutoff_times[rows], user_indices[rows]))]
        groups = np.cumsum(compute_segment_positions(find_group_starts(user_indices[rows])) % group_size == 0) - 1
        group_ranks = np.random.default_rng(settings.seed).permutation(len(rows))
        rows = rows[np.argsort(group_ranks[groups], kind="stable")]
        self.minibatch_rows: list[np.ndarray] = []
        for fold in np.unique(fold_indices[rows]):
            fold_rows = rows[fold_indices[rows] == fold]
            self.minibatch_rows += np.array_split(fold_rows, math.ceil(len(fold_rows) / rows_per_step))
        self._minibatch_folds = [int(fold_indices[minibatch[0]]) for minibatch in self.minibatch_rows]
        self._cache: dict[int, list[FinetuneBatch]] = {}
        self._cached_event_count = 0

    def select_minibatches(self, excluded_folds: Sequence[int]) -> list[int]:
        """Return the indices of the minibatches that are not in `excluded_folds`."""
        return [index for index, fold in enumerate(self._minibatch_folds) if fold not in excluded_folds]

    def load_minibatch(self, index: int) -> list[FinetuneBatch]:
        """Return a minibatch with full histories, in as many micro-batches as those need."""
        if index in self._cache:
            return self._cache[index]
        rows = self.minibatch_rows[index]
        batches, batch_rows = zip(*self._iter_batches(rows), strict=True)
        minibatch = [
            FinetuneBatch(
                batch=batch,
                count_features=self._compute_count_features(batch),
                y=torch.tensor(self.y[indices], dtype=torch.float32),
                loss_weights=torch.tensor(self._sample_weight[indices] * len(batches) / len(rows), dtype=torch.float32),
            )
            for batch, indices in zip(batches, batch_rows, strict=True)
        ]
        if self._cached_event_count < _MAX_CACHED_EVENTS:
            self._cache[index] = minibatch
            for batch in batches:  # A slot takes about an eighth of the memory of an event.
                self._cached_event_count += int(batch.length.sum()) + batch.layout.valid.numel() // 8
        return minibatch

    def _iter_batches(self, rows: np.ndarray) -> Iterator[tuple[Batch, np.ndarray]]:
        """Yield micro-batches, each with the rows that its outputs belong to."""
        model = self._model
        samples = (self._store, self._user_indices[rows], self._cutoff_times[rows], model.settings.max_events)
        if model.temporal_featurizer and model.supports_prefix_sharing:
            for chunk in iter_shared_sequences(*samples):
                tiling = model.temporal_featurizer.tiling
                for group in chunk.split_into_batches(self._max_tile_count * TILE_SIZE // tiling.tile_size, tiling):
                    yield model.collate(self._store, group.sequences, cutoffs=group.cutoffs), rows[group.sample_indices]
            return
        for batch in iter_model_batches(model, self._store, iter_sample_sequences(*samples), self._max_tile_count):
            batch_rows, rows = np.split(rows, [len(batch.user)])
            yield batch, batch_rows

    def _compute_count_features(self, batch: Batch) -> Tensor | None:
        projection = self._model.count_projection
        return projection(move_to_device(batch, self._model.device)) if projection else None
