"""Save and load the out-of-fold logits of a fine-tuned model, with digests that detect when they are stale.

The file has one array for each set of excluded folds, and one for the held-out samples.
"""

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import load_file

from autorisk.artifacts.finetuned import FINETUNE_HINT
from autorisk.data.dataset import Dataset
from autorisk.data.event_store import INDEX_COLUMNS
from autorisk.downstream.labeled_dataset import LabeledDataset
from autorisk.errors import InputError
from autorisk.estimators.cross_validation import CrossFitLogits
from autorisk.utils.array_io import save_arrays
from autorisk.utils.atomic_io import atomic_write
from autorisk.utils.hashing import hash_arrays, hash_json

_HELD_OUT_KEY = "held out"


def save_cross_logits(labeled: LabeledDataset, target: str, logits: CrossFitLogits, model_fingerprint: str) -> None:
    """Save the `logits` of the fine-tuned model `model_fingerprint` in the run."""
    folds = labeled.make_folds()
    arrays = {str(excluded): values[folds.get_mask(excluded)] for excluded, values in logits.items()}
    arrays[_HELD_OUT_KEY] = next(iter(logits.values()))[labeled.held_out_mask]  # They are the same in every entry.
    with atomic_write(labeled.artifacts.get_cross_logits_path(target)) as temporary_path:
        save_arrays(temporary_path, arrays, _compute_dependency_digests(labeled, model_fingerprint))


def load_cross_logits(labeled: LabeledDataset, target: str) -> CrossFitLogits | None:
    """Return the saved logits, which are NaN for each model's training samples, or None without a fine-tuned model.

    Raises:
        InputError: The file is missing or corrupt, or something that the logits depend on has changed.
    """
    finetuned = labeled.artifacts.load_finetuned(target)
    if finetuned is None:
        return None
    path = labeled.artifacts.get_cross_logits_path(target)
    try:
        with safe_open(path, "numpy") as file:
            stored_digests = file.metadata() or {}
        arrays = load_file(path)
    except OSError, SafetensorError:
        raise InputError(f"{path}: the logits of target {target!r} are missing or damaged; {FINETUNE_HINT}") from None
    for dependency, digest in _compute_dependency_digests(labeled, finetuned.fingerprint).items():
        if stored_digests.get(dependency) != digest:
            raise InputError(f"target {target!r}: the {dependency} changed since fine-tuning; {FINETUNE_HINT}")

    folds = labeled.make_folds()
    logits = {}
    for excluded in folds.list_exclusions(nested=labeled.is_cross_validated):
        values = np.full((len(labeled), len(finetuned.head.bias)), np.nan, np.float32)
        values[folds.get_mask(excluded)] = arrays[str(excluded)]
        values[labeled.held_out_mask] = arrays[_HELD_OUT_KEY]
        logits[excluded] = values
    return logits


def _compute_dependency_digests(labeled: LabeledDataset, model_fingerprint: str) -> dict[str, str]:
    """Hash everything that the logits depend on. It hashes content, since a file may also hold held-out labels."""
    samples = labeled.dataset.samples
    split_digest = hash_arrays(samples.cutoff_times, labeled.held_out_mask)
    label_digests = [
        (labels.name, labels.classes, hash_arrays(labels.training_mask, labels.y[labels.training_mask]))
        for labels in labeled.labels.values()
    ]
    digests = {
        "model": model_fingerprint,
        "samples": hash_json([samples.user_ids.to_pylist(), split_digest, labeled.scheme.value]),
        "training labels": hash_json(label_digests),
        "folds": hash_arrays(labeled.make_folds().assignments),
        "events": _hash_events(labeled.dataset),
    }
    if (labeled.sample_weight != 1).any():
        digests["weights"] = hash_arrays(labeled.sample_weight[~labeled.held_out_mask])
    return digests


def _hash_events(dataset: Dataset) -> str:
    arrays: list[np.ndarray | None] = [dataset.user_indices]
    for source in dataset.store.sources:
        arrays.append(source.offsets)
        arrays += [getattr(source, name, None) for name in INDEX_COLUMNS]
        arrays += [array for codes in source.codes for array in codes]
    return hash_arrays(*(array for array in arrays if array is not None))
