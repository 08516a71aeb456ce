"""Detect that a saved scorer is stale: the run's labels, features, events or settings differ from its own."""

import glob
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from autorisk.artifacts.run_directory import RunDirectory
from autorisk.data.dataset import DataSelection, Dataset
from autorisk.downstream.labeled_dataset import LabeledDataset
from autorisk.downstream.training_digests import compute_training_digests
from autorisk.errors import InputError
from autorisk.features.user_features import read_user_features
from autorisk.scoring.metadata import ScorerMetadata
from autorisk.scoring.repository import ScorerRepository

logger = logging.getLogger(__name__)

_SUBJECT_BY_DIGEST = {
    "labels_digest": "labels",
    "inputs_digest": "features",
    "events_digest": "events",
    "settings_digest": "settings",
}


def list_changes(metadata: ScorerMetadata, digests: Mapping[str, Any]) -> list[str]:
    """Name what differs between a scorer and the current `digests`. A digest that the scorer lacks is skipped."""
    return [
        subject for key, subject in _SUBJECT_BY_DIGEST.items() if getattr(metadata, key) not in (None, digests[key])
    ]


def describe_changes(changes: Sequence[str]) -> str:
    """Format a non-empty result of `list_changes` as a clause."""
    subjects = " and ".join(filter(None, [", ".join(changes[:-1]), changes[-1]]))
    return f"the {subjects} have changed since it was fitted"


def warn_if_stale(repository: ScorerRepository, metadata: ScorerMetadata, run_dataset: Dataset | None = None) -> None:
    """Log a warning if the run's development sample is not the one that the saved scorer was fitted on.

    Args:
        repository: The scorer's repository. A model directory on its own has nothing to compare with.
        metadata: The saved scorer.
        run_dataset: The run's own data, if it is open. Otherwise it is read only if one of its local files was written
            after the last comparison, because scoring new applicants should not cost a pass over the training data.
    """
    if not repository.can_fit:
        return
    # The modification time of the training keys records when the scorer was last known to be current.
    keys_path = repository.get_training_keys_path(repository.list_directories()[-1])
    # The run's files may have been deleted, or replaced by those of unlabelled applicants.
    with suppress(InputError, OSError):
        if run_dataset:
            changes = _compare_with_dataset(repository, metadata, run_dataset)
        elif not keys_path.exists() or _is_written_after(repository.artifacts.run_directory, keys_path):
            with repository.artifacts.open_dataset(DataSelection()) as dataset:
                changes = _compare_with_dataset(repository, metadata, dataset)
        else:
            return
        if changes:
            logger.warning(
                "The scorer of %r is stale: %s. It is used as it is; `autorisk score --refit` replaces it.",
                metadata.target,
                describe_changes(changes),
            )
        elif keys_path.exists():
            keys_path.touch()


def _compare_with_dataset(repository: ScorerRepository, metadata: ScorerMetadata, dataset: Dataset) -> list[str]:
    samples_config = dataset.config.samples
    if not samples_config or not samples_config.targets:
        return []
    labeled = LabeledDataset(repository.artifacts, dataset, samples_config)
    labels = labeled.labels.get(repository.target)
    if labels is None or not labels.training_mask.any():
        return []
    matrices, _ = read_user_features(samples_config, metadata.monitored_columns, metadata.decimal_marks)
    user_matrices = [matrices[role] for role in metadata.monitored_columns]
    return list_changes(metadata, compute_training_digests(labeled, user_matrices, labels, finetuned=None))


def _is_written_after(run_directory: RunDirectory, reference_path: Path) -> bool:
    """Return whether the run's config or a local input changed after `reference_path`. A copy may keep its mtime."""
    reference_time = reference_path.stat().st_mtime_ns
    statuses = (path.stat() for path in _iter_local_inputs(run_directory))
    return any(max(status.st_mtime_ns, status.st_ctime_ns) >= reference_time for status in statuses)


def _iter_local_inputs(run_directory: RunDirectory) -> Iterator[Path]:
    yield run_directory.config_path
    for file in run_directory.read_config().iter_files():
        for match in {*glob.glob(file.path, recursive=True), *glob.glob(glob.escape(file.path))}:
            yield Path(match)
            yield from Path(match).rglob("*")
