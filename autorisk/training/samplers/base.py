"""User sampling and task preparation that all pretraining samplers share."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np
import torch

from autorisk.batch import Batch
from autorisk.clock import MAX_TIMESTAMP
from autorisk.config import Config
from autorisk.data.event_store import DiskEventStore
from autorisk.data.labels import UNLABELED
from autorisk.model.inputs.static_shapes import BatchPadder
from autorisk.plugins import Task
from autorisk.training.splits import PretrainingLabels

DEFAULT_BATCH_SLOTS = 8192
_CAPACITY_PROBE_COUNT = 24  # The batches on which the static shapes are measured.
_LABELED_FRACTION = 0.25  # Of the sampled users, if the supervised task is not the only one.


class SampledUsers(NamedTuple):
    """Users for one batch. Only those drawn through a labeled sample have a cutoff and labels."""

    user_indices: np.ndarray  # [user_count]
    cutoff_times: np.ndarray  # [user_count]; MAX_TIMESTAMP without a cutoff.
    class_indices: np.ndarray  # [user_count, target_count]; UNLABELED without a label.


class BatchSampler(ABC):
    """A map-style dataset of pretraining batches: `sampler[batch_index]` is deterministic and thread-safe.

    Args:
        store: The training store.
        user_indices: The users to sample from.
        config: Supplies the seed and the batch size settings.
        tasks: The pretraining tasks, whose `prepare` is applied to each batch.
        stream: Selects an independent random stream, so that training and validation batches differ.
        labels: The samples for a supervised task, if there is one.

    Attributes:
        slots_per_batch: The approximate number of slots in a batch, padding included.
        events_per_batch: The approximate number of events in a batch.
        batches_per_epoch: The number of batches in which each event is sampled about once.
        max_sequence_tiles: An upper bound on the tiles of one sequence.
    """

    slots_per_batch: float
    events_per_batch: float
    batches_per_epoch: float
    max_sequence_tiles: int

    def __init__(
        self,
        store: DiskEventStore,
        user_indices: np.ndarray,
        config: Config,
        tasks: list[Task],
        stream: int,
        labels: PretrainingLabels | None = None,
    ) -> None:
        self._padder: BatchPadder | None = None
        self._store = store
        self._user_indices = user_indices
        self._tasks = tasks
        self._seed = (config.train.seed, stream)
        self._labels = labels.select_users(user_indices) if labels else None
        self._max_events = config.model.max_events
        self._batch_users = config.train.batch_users
        self._has_paired_task = any(task.paired for task in tasks)
        self._has_time = np.array([source.read_options.has_time for source in store.sources])

    def __getitem__(self, batch_index: int) -> Batch:
        rng = np.random.default_rng([*self._seed, batch_index])
        batch, class_indices = self._sample_batch(batch_index, rng)
        if self._labels:
            batch = batch._replace(targets={"labels": torch.from_numpy(class_indices)})
        for task in self._tasks:
            batch = task.prepare(batch, rng)
        return self._padder.pad(batch) if self._padder else batch

    def enable_static_shapes(self) -> None:
        """Pad all later batches to the same shapes. Every plugin of the model and every task must support padding."""
        probes = (self[batch_index] for batch_index in range(_CAPACITY_PROBE_COUNT))
        self._padder = BatchPadder(probes, self.max_sequence_tiles)

    @abstractmethod
    def _sample_batch(self, batch_index: int, rng: np.random.Generator) -> tuple[Batch, np.ndarray]:
        """Return a collated batch, and the class indices of its sequences, shape [sequence_count, target_count]."""

    def _mix_in_labeled_samples(self, user_indices: np.ndarray, rng: np.random.Generator) -> SampledUsers:
        """Replace some of the users by those of random labeled samples, if there is a supervised task."""
        count = len(user_indices)
        user_indices = user_indices.copy()
        cutoff_times = np.full(count, MAX_TIMESTAMP)
        labels = self._labels
        class_indices = np.full((count, len(labels.class_counts) if labels else 0), UNLABELED)
        if labels and len(labels.user_indices):
            is_labeled = rng.random(count) < (_LABELED_FRACTION if len(self._tasks) > 1 else 1)
            sample_indices = rng.integers(len(labels.user_indices), size=is_labeled.sum())
            user_indices[is_labeled] = labels.user_indices[sample_indices]
            cutoff_times[is_labeled] = labels.cutoff_times[sample_indices]
            class_indices[is_labeled] = labels.class_indices[sample_indices]
        return SampledUsers(user_indices, cutoff_times, class_indices)

    def _sample_source_cutoffs(self, user_indices: np.ndarray, max_length: int, rng: np.random.Generator) -> np.ndarray:
        """Return the training cutoffs, shape [user_count, source_count].

        Only the latest `max_length` events are gathered, so the cutoffs of a longer history are moved back to a
        random event. Otherwise its older events would never be sampled.
        """
        cutoffs = self._store.training_cutoffs[user_indices]
        event_counts = self._store.training_event_counts[user_indices]
        for source_index, source in enumerate(self._store.sources):
            long_indices = np.flatnonzero(event_counts[:, source_index] > max_length)
            if not source.read_options.has_time or source.read_options.snapshot or not len(long_indices):
                continue
            positions = rng.integers(max_length, event_counts[long_indices, source_index])
            rows = source.offsets[user_indices[long_indices]] + positions
            entries = np.ix_(long_indices, self._has_time)
            cutoffs[entries] = np.minimum(cutoffs[entries], source.known[rows][:, None] + 1)
        return cutoffs
