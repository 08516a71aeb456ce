"""Drift of a dataset's events relative to a trained model."""

import numpy as np

from autorisk.artifacts.model_artifacts import ModelArtifacts
from autorisk.data.dataset import Dataset
from autorisk.data.event_store import DiskEventStore
from autorisk.drift.detection import detect_event_drift
from autorisk.drift.fitting import fit_event_references
from autorisk.drift.reference import References, load_references
from autorisk.drift.results import DriftResult


def load_or_fit_references(artifacts: ModelArtifacts) -> References:
    """Return the model's reference distributions.

    A model of format 1 has none, so they are fitted on the run's event store. Without a store, the result is empty.
    """
    references = load_references(artifacts.model_directory, artifacts.format_version)
    run_directory = artifacts.run_directory
    if references or not run_directory.store_directory.exists():
        return references
    return fit_event_references(run_directory.read_config(), DiskEventStore(run_directory.store_directory))


def detect_held_out_drift(artifacts: ModelArtifacts, dataset: Dataset, held_out_mask: np.ndarray) -> list[DriftResult]:
    """Compare each month of the samples in `held_out_mask` with training. Returns [] if the mask selects none."""
    if not held_out_mask.any():
        return []
    return detect_event_drift(load_or_fit_references(artifacts), dataset.select(np.flatnonzero(held_out_mask)))
