"""A run's samples with their labels, weights, held-out split and folds."""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum
from functools import cached_property

import numpy as np

from autorisk.artifacts.embedder import Embeddings
from autorisk.artifacts.model_artifacts import ModelArtifacts
from autorisk.config import Config, SamplesConfig, TargetConfig
from autorisk.data.dataset import DataSelection, Dataset
from autorisk.data.labels import UNLABELED, Labels, read_targets
from autorisk.data.splits import get_oot_start, get_pretraining_label_mask
from autorisk.downstream.cache import load_or_compute_embeddings
from autorisk.errors import InputError
from autorisk.estimators.cross_validation import NO_FOLD, Folds, assign_folds

_REGRESSION_STRATUM_COUNT = 5
# Many rows need fewer folds, and each fold costs more.
_FOLD_COUNT_BY_MAX_ROWS = {10_000: 5, 40_000: 4}
_MIN_FOLD_COUNT = 3


class ValidationScheme(StrEnum):
    """How the test rows are separated from the training rows."""

    HOLDOUT = "oot"  # The config has a `split`: by date (out of time), or by a column.
    CROSS_VALIDATION = "cv"


class LabeledDataset:
    """A run's samples and labels. Every array has shape [sample_count].

    Attributes:
        user_indices: Consecutive integers that identify the users.
        groups: Integers that identify `samples.group`, or else the user. A fold never divides a group.
        oot_from: The start of the out-of-time period in microseconds, or None unless the split is by date.
        held_out_mask: The samples on the test side of the split.
        reserved_mask: The training samples in groups whose labels a supervised pretraining task may have seen.
        labels: By target name.
        sample_weight: Normalised to a mean of 1, so that penalties mean the same with and without weights.
    """

    def __init__(self, artifacts: ModelArtifacts, dataset: Dataset, samples_config: SamplesConfig) -> None:
        self.artifacts = artifacts
        self.dataset = dataset
        self.config = dataset.config
        self.samples_config = samples_config
        samples = dataset.samples
        _check_column_present("weight", samples_config.weight, samples.weights)
        _check_column_present("group", samples_config.group, samples.groups)
        self.user_indices = samples.factorize_users()
        self.groups = samples.compute_clusters()
        self.oot_from = get_oot_start(self.config, dataset.store.timestamp_kinds, samples)
        self.held_out_mask = samples.get_held_out_mask(self.oot_from)
        self.scheme = ValidationScheme.HOLDOUT if self.config.split else ValidationScheme.CROSS_VALIDATION
        self.reserved_mask = np.zeros(len(self), bool)
        if artifacts.saw_labels:
            seen_mask = get_pretraining_label_mask(samples.user_ids) & ~self.held_out_mask
            self.reserved_mask = np.isin(self.groups, self.groups[seen_mask]) & ~self.held_out_mask
        self.labels = read_targets(
            _apply_stored_target_kinds(artifacts, self.config), dataset.store, samples, self.oot_from
        )
        has_label = np.any([labels.labeled_mask for labels in self.labels.values()], axis=0)
        weights = samples.get_weights(has_label)
        self.sample_weight = weights / weights.mean()

    def __len__(self) -> int:
        return len(self.user_indices)

    @property
    def is_cross_validated(self) -> bool:
        """Whether there is no held-out set, so that evaluation uses nested cross-validation."""
        return self.scheme == ValidationScheme.CROSS_VALIDATION

    @property
    def embeddings(self) -> np.ndarray:
        """The embeddings of the pretrained network, shape [sample_count, width]. Computed on first use."""
        return self._embedded.vectors

    @property
    def event_counts(self) -> np.ndarray:
        """The number of events that each embedding was computed from."""
        return self._embedded.event_counts

    @cached_property
    def _embedded(self) -> Embeddings:
        return load_or_compute_embeddings(self.artifacts, self.dataset)

    def get_target_config(self, labels: Labels) -> TargetConfig:
        """Return the entry of `samples.targets` that `labels` were read with."""
        return next(target for target in self.samples_config.targets if target.name == labels.name)

    def make_folds(self, repeat: int = 0) -> Folds:
        """Assign the training samples to folds. Each value of `repeat` gives a different assignment.

        All targets share the folds, so that a multi-target model never sees a test user through another target.
        """
        strata = np.stack([_compute_strata(labels) for labels in self.labels.values()], axis=1)
        mask = (strata != UNLABELED).any(axis=1) & ~self.reserved_mask
        fold_count = _select_fold_count(mask.sum())
        seed = self.config.train.seed * 1000 + repeat
        assignments = np.full(len(self), NO_FOLD)
        assignments[mask] = assign_folds(self.groups[mask], strata[mask], fold_count, seed)
        return Folds(assignments, fold_count)


@contextmanager
def open_labeled_dataset(artifacts: ModelArtifacts) -> Iterator[LabeledDataset]:
    """Open a run's own samples with their current labels.

    Raises:
        InputError: `artifacts` is a model directory without its run, or the run has no targets.
    """
    run_directory = artifacts.run_directory
    if not run_directory.config_path.exists():
        raise InputError(
            f"{artifacts.path}: is a model directory, which holds no labels; give the run that it came from"
        )
    samples_config = run_directory.read_config().samples
    if not samples_config or not samples_config.targets:
        raise InputError(f"{artifacts.path}: its config has no `samples.targets`; add them and train again")
    with artifacts.open_dataset(DataSelection()) as dataset:
        yield LabeledDataset(artifacts, dataset, samples_config)


def _check_column_present(config_key: str, column_name: str | None, values: object) -> None:
    if column_name and values is None:
        raise InputError(f"samples.{config_key}: the table no longer has column {column_name!r}; restore it")


def _select_fold_count(row_count: int) -> int:
    fold_counts = (fold_count for max_rows, fold_count in _FOLD_COUNT_BY_MAX_ROWS.items() if row_count <= max_rows)
    return next(fold_counts, _MIN_FOLD_COUNT)


def _compute_strata(labels: Labels) -> np.ndarray:
    """Return each training sample's class index or quantile bin, and `UNLABELED` for the other samples."""
    strata = labels.class_indices
    if labels.values is not None and labels.training_mask.any():
        probabilities = np.arange(1, _REGRESSION_STRATUM_COUNT) / _REGRESSION_STRATUM_COUNT
        bin_edges = np.quantile(labels.values[labels.training_mask], probabilities)
        strata = np.searchsorted(bin_edges, labels.values)
    return np.where(labels.training_mask, strata, UNLABELED)


def _apply_stored_target_kinds(artifacts: ModelArtifacts, config: Config) -> Config:
    """Make all targets classification targets if the run's stored config has no `kind`, which then had no other."""
    stored_samples = artifacts.run_directory.read_config().samples
    if not config.samples or not stored_samples:
        return config
    if any("kind" in target.model_fields_set for target in stored_samples.targets):
        return config
    targets = [target.model_copy(update={"kind": "classes"}) for target in config.samples.targets]
    return config.model_copy(update={"samples": config.samples.model_copy(update={"targets": targets})})
