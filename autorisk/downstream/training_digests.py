"""Digests of what a scorer is fitted on. Held-out samples, and events after a sample's cut-off, affect none of them."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, TypedDict

import numpy as np

from autorisk.artifacts.finetuned import FinetunedModel
from autorisk.data.dataset import Dataset
from autorisk.data.event_store import StoredSource
from autorisk.data.labels import Labels
from autorisk.downstream.labeled_dataset import LabeledDataset
from autorisk.scoring.scorer_format import get_finetuned_fingerprint
from autorisk.utils.array_io import take_rows
from autorisk.utils.hashing import hash_array, hash_arrays, hash_json

_LABELS_DIGEST_LENGTH = 16
_INPUT_DIGEST_DECIMALS = 6


class TrainingDigests(TypedDict):
    """The entries of scorer.json that identify what a scorer was fitted on. See `ScorerMetadata`."""

    labels_digest: str
    inputs_digest: str
    events_digest: str
    settings_digest: str
    finetuned_fingerprint: str | None


def compute_training_digests(
    labeled: LabeledDataset, user_matrices: Iterable[np.ndarray], labels: Labels, finetuned: FinetunedModel | None
) -> TrainingDigests:
    """Return the digests that a scorer fitted on these inputs has.

    Args:
        labeled: The samples.
        user_matrices: The baseline and the features of all samples, in the order of their roles.
        labels: The target.
        finetuned: The target's fine-tuned model, if it has one.
    """
    mask = labels.training_mask
    sample_weight = labeled.sample_weight / labeled.sample_weight[mask].mean()
    inputs = (array[mask].round(_INPUT_DIGEST_DECIMALS) for array in [sample_weight, *user_matrices])
    config = labeled.config
    column_names = labeled.samples_config.model_dump(mode="json", include={"features", "baseline", "group"})
    return TrainingDigests(
        labels_digest=hash_array(labels.y[mask])[:_LABELS_DIGEST_LENGTH],
        inputs_digest=hash_arrays(*inputs),
        events_digest=_hash_visible_events(labeled.dataset.select(np.flatnonzero(mask))),
        settings_digest=hash_json(
            [config.scorer.model_dump(mode="json"), config.train.seed, column_names, labels.classes]
        ),
        finetuned_fingerprint=get_finetuned_fingerprint(finetuned),
    )


def _hash_visible_events(dataset: Dataset) -> str:
    """Hash the cut-offs and the histories. Each column has its own hasher, so that chunk boundaries do not matter."""
    sources = dataset.store.sources
    hashers: dict[tuple[int, int], Any] = defaultdict(hashlib.sha256)
    for sequences in dataset.iter_sequences():
        for source_index, source in enumerate(sources):
            events = sequences.find_source_events(source_index, len(sources))
            event_counts = np.bincount(sequences.sequence_indices[events], minlength=len(sequences.user_indices))
            for index, column in enumerate([event_counts, *_iter_columns(source, sequences.row_indices[events])]):
                hashers[source_index, index].update(np.ascontiguousarray(column))
    return hash_json([hash_array(dataset.samples.cutoff_times), *(hasher.hexdigest() for hasher in hashers.values())])


def _iter_columns(source: StoredSource, rows: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the times, the codes and the exact numbers of the events in `rows`."""
    if source.read_options.has_time:
        yield source.time[rows]
    for codes in source.codes:
        yield codes.take(rows).values
    for field in source.fitted.declared_fields:
        if field.plugin.reads == "number":
            yield take_rows(source.values[field.name], rows).to_numpy(zero_copy_only=False)
