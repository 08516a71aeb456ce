"""Fine-tune the network once without each fold, and save the average of those models with their logits.

A model's logits on its own training samples are overfitted, and the stack would give them too much weight. So the stack
gets each training sample's logits from a model that was fine-tuned without that sample's fold.
"""

import logging
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from autorisk.artifacts.embedder import TorchEmbedder
from autorisk.artifacts.finetuned import save_finetuned_model
from autorisk.data.labels import Labels
from autorisk.downstream.cross_logits import load_cross_logits, save_cross_logits
from autorisk.downstream.labeled_dataset import LabeledDataset
from autorisk.downstream.linear_probe import fit_initial_head
from autorisk.errors import InputError
from autorisk.estimators.cross_validation import NO_FOLD, CrossFitLogits, ExcludedFolds
from autorisk.model.linear_head import LinearHead
lazy from autorisk.model.embedding_model import EmbeddingModel
lazy from autorisk.training.finetune import PRETRAINED_CONFIG, WeightAverage, finetune_model
lazy from autorisk.training.finetune_dataset import FinetuneDataset

_TRAINING_TIME_FRACTION = 0.75  # Of each model's time. The rest is for its initial heads and its logits.
_HELD_OUT_TIME_RESERVE = 0.2  # For the logits of the held-out samples, in units of one model's time.

logger = logging.getLogger(__name__)

# A `NamedTuple` evaluates its annotations, whereas an alias is lazy. This keeps torch out of the module's imports.
type _Network = EmbeddingModel


class CrossFinetuneResult(NamedTuple):
    """The result of fine-tuning on several targets jointly."""

    model: _Network  # The average of the fold models' weights.
    heads: dict[str, LinearHead]  # By target, averaged likewise.
    logits: dict[str, CrossFitLogits]  # By target.
    fold_summaries: list[dict[str, Any]]  # For each fold model, its `without_folds` and its `steps`.


def cross_finetune(
    labeled: LabeledDataset, targets: Sequence[Labels], max_steps: int | None, max_seconds: float | None
) -> CrossFinetuneResult:
    """Fine-tune one model for each set of excluded folds.

    Args:
        labeled: The samples.
        targets: The targets, which share the network and have one head each.
        max_steps: The limit on the optimiser steps of each model.
        max_seconds: The limit on the time of all the models together.
    """
    deadline = None if max_seconds is None else time.monotonic() + max_seconds
    pretrained = labeled.artifacts.model
    dataset = labeled.dataset
    settings = labeled.config.train
    folds = labeled.make_folds()
    exclusions = folds.list_exclusions(nested=labeled.is_cross_validated)
    y = np.stack([np.where(labels.training_mask, labels.y, np.nan) for labels in targets], axis=1)
    fold_indices = np.where(np.isnan(y).all(axis=1), NO_FOLD, folds.assignments)
    examples = FinetuneDataset(
        pretrained,
        dataset.store,
        dataset.user_indices,
        dataset.samples.cutoff_times,
        y,
        labeled.sample_weight,
        fold_indices,
        settings,
    )
    embeddings = labeled.embeddings
    logits = {
        labels.name: {
            excluded: np.full((len(labeled), labels.output_count), np.nan, np.float32) for excluded in exclusions
        }
        for labels in targets
    }

    def record_logits(
        model: EmbeddingModel, heads: list[LinearHead], mask: np.ndarray, entries: list[ExcludedFolds]
    ) -> None:
        """Write the logits of the samples in `mask` into each target's `entries` of `logits`."""
        if not mask.any():
            return
        finetuned_embeddings = TorchEmbedder(model).embed(dataset.select(np.flatnonzero(mask))).vectors
        for labels, head in zip(targets, heads, strict=True):
            head_logits = head.compute_logits(finetuned_embeddings)
            for excluded in entries:
                logits[labels.name][excluded][mask] = head_logits

    average = WeightAverage(pretrained)
    fold_summaries = []
    timed_out_count = 0
    for model_index, excluded in enumerate(exclusions):
        training_seconds = _allocate_training_seconds(deadline, len(exclusions) - model_index)
        excluded_mask = folds.get_mask(excluded)
        training_mask = (fold_indices != NO_FOLD) & ~excluded_mask
        heads = [
            fit_initial_head(labeled, labels, np.flatnonzero(training_mask & labels.training_mask))
            for labels in targets
        ]
        result = finetune_model(
            pretrained, heads, embeddings, examples, excluded, settings, PRETRAINED_CONFIG, max_steps, training_seconds
        )
        record_logits(result.model, result.heads, excluded_mask, [excluded])
        average.add(result)
        timed_out_count += result.timed_out
        fold_summaries.append({"without_folds": list(excluded), "steps": result.step_count})
        logger.info("Tuned model %d of %d in %d steps", model_index + 1, len(exclusions), result.step_count)
    record_logits(average.model, average.heads, labeled.held_out_mask, exclusions)
    if timed_out_count:
        logger.warning(
            "Time ran out early for %d of the models, so they depend on the load of the machine", timed_out_count
        )
    heads_by_target = {labels.name: head for labels, head in zip(targets, average.heads, strict=True)}
    return CrossFinetuneResult(average.model, heads_by_target, logits, fold_summaries)


def load_or_finetune_logits(
    labeled: LabeledDataset, targets: Sequence[Labels], replace_stale: bool = False
) -> dict[str, CrossFitLogits]:
    """Return the fine-tuned logits by target, fine-tuning where they are missing or stale.

    The caller holds the run's lock. If fine-tuning is disabled, a target without a fine-tuned model is omitted, and
    stale logits raise `InputError`.

    Args:
        labeled: The samples.
        targets: The targets.
        replace_stale: Overwrite a stale saved model. By default it is retained, because a scorer may depend on it.
    """
    minutes = labeled.config.train.tune_minutes
    is_enabled = minutes != 0 and labeled.artifacts.is_trainable
    logits = {}
    targets_to_finetune = []
    targets_to_save = []
    for labels in targets:
        try:
            saved_logits = load_cross_logits(labeled, labels.name)
        except InputError:
            if not is_enabled:
                raise
            should_save = replace_stale
        else:
            if saved_logits:
                logits[labels.name] = saved_logits
                continue
            should_save = True
        targets_to_finetune.append(labels)
        if should_save:
            targets_to_save.append(labels)
    if targets_to_finetune and is_enabled:
        result = cross_finetune(labeled, targets_to_finetune, max_steps=None, max_seconds=minutes and 60 * minutes)
        for labels in targets_to_save:
            save_finetune_result(labeled, labels, result, automatic=True)
        logits |= result.logits
    return logits


def save_finetune_result(labeled: LabeledDataset, labels: Labels, result: CrossFinetuneResult, automatic: bool) -> str:
    """Save one target's model in the model directory and its logits in the run, and return the model's fingerprint.

    `automatic` records that `evaluate` or `score` fine-tuned the model, and not an explicit `finetune`.
    """
    artifacts = labeled.artifacts
    fingerprint = save_finetuned_model(
        artifacts.get_finetuned_directory(labels.name),
        result.model,
        result.heads[labels.name],
        target=labels.name,
        classes=labels.classes,
        pretrained_fingerprint=artifacts.fingerprint,
        is_automatic=automatic,
    )
    save_cross_logits(labeled, labels.name, result.logits[labels.name], fingerprint)
    return fingerprint


def _allocate_training_seconds(deadline: float | None, remaining_model_count: int) -> float | None:
    """Return the next model's training time, from an equal division of the time until `deadline`."""
    if deadline is None:
        return None
    remaining_seconds = deadline - time.monotonic()
    return _TRAINING_TIME_FRACTION * remaining_seconds / (remaining_model_count + _HELD_OUT_TIME_RESERVE)
