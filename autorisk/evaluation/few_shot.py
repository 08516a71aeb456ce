"""Label efficiency: test AUC of training from scratch, a linear probe and fine-tuning, on the same few labels."""

import logging
import math
import time
from collections.abc import Sequence
from itertools import product

import numpy as np
import torch
from scipy.special import softmax

from autorisk.artifacts.embedder import TorchEmbedder
from autorisk.data.labels import Labels
from autorisk.downstream.labeled_dataset import LabeledDataset
from autorisk.downstream.linear_probe import blend_with_forecasts, fit_linear_probe
from autorisk.downstream.sample_selection import get_test_mask
from autorisk.estimators.cross_validation import assign_folds
from autorisk.estimators.metrics import compute_auc
from autorisk.evaluation.results import FewShotMethod, FewShotPoint
from autorisk.model.linear_head import LinearHead
from autorisk.training.finetune import FROM_SCRATCH_CONFIG, PRETRAINED_CONFIG, finetune_model
from autorisk.training.finetune_dataset import FinetuneDataset

_MIN_ROWS_PER_CLASS = 2
_NETWORKS_PER_TRIAL = 2  # One fine-tuned, and one trained from scratch.
_TEST_FOLD_COUNT = 3  # Without a split, one of these folds is the test set.

logger = logging.getLogger(__name__)


def compute_few_shot_curves(
    labeled: LabeledDataset,
    labels: Labels,
    *,
    sizes: Sequence[int] = (30, 100, 300, 1000),
    seed_count: int = 3,
    max_minutes: float | None = None,
    max_steps: int | None = None,
    max_test_rows: int = 1000,
) -> list[FewShotPoint]:
    """Return the test AUCs of each `FewShotMethod` at each training set size.

    Args:
        labeled: The samples and their split.
        labels: The target. A numeric target has no curves.
        sizes: Numbers of training labels. Each is limited to the number available.
        seed_count: The number of random training sets of each size.
        max_minutes: Time limit for all networks together.
        max_steps: Step limit for each network.
        max_test_rows: The size of the stratified subsample of the test rows.
    """
    if labels.is_regression:
        logger.warning("Few-shot curves report AUC, so they are skipped for the numeric target %r", labels.name)
        return []
    deadline = time.monotonic() + 60 * (max_minutes or math.inf)
    pretrained_model = labeled.artifacts.model
    first_seed = labeled.config.train.seed
    pool_indices, test_indices = _split_pool_and_test(labeled, labels)
    test_indices = _shuffle_stratified(test_indices, labels.class_indices, first_seed)[:max_test_rows]
    test_dataset = labeled.dataset.select(test_indices)
    sizes = sorted({min(size, len(pool_indices)) for size in sizes})
    aucs: dict[tuple[FewShotMethod, int], list[float]] = {key: [] for key in product(FewShotMethod, sizes)}

    def compute_test_auc(head: LinearHead, embeddings: np.ndarray) -> float:
        probabilities = softmax(head.compute_logits(embeddings).astype(np.float64), axis=1)
        return compute_auc(labels.class_indices[test_indices], probabilities)

    # Each network gets the remaining time in proportion to its size. Small sizes run first, so that the time that
    # they do not use goes to the larger ones.
    remaining_size = _NETWORKS_PER_TRIAL * seed_count * sum(sizes)
    for size, seed in product(sizes, range(first_seed, first_seed + seed_count)):
        settings = labeled.config.train.model_copy(update={"seed": seed})
        training_indices = _shuffle_stratified(pool_indices, labels.class_indices, seed)[:size]
        training_dataset = labeled.dataset.select(training_indices)
        probe = fit_linear_probe(labeled, labels, training_indices)
        aucs[FewShotMethod.LINEAR_PROBE, size].append(compute_test_auc(probe, labeled.embeddings[test_indices]))

        torch.manual_seed(seed)
        untrained_model = pretrained_model.create_untrained_copy().eval()
        zero_head = LinearHead(
            np.zeros((pretrained_model.settings.hidden, labels.output_count)), np.zeros(labels.output_count)
        )
        pretrained_head = blend_with_forecasts(probe, labeled, labels, training_indices)
        for method, initial_model, initial_head, finetune_config in (
            (FewShotMethod.FINETUNED, pretrained_model, pretrained_head, PRETRAINED_CONFIG),
            (FewShotMethod.FROM_SCRATCH, untrained_model, zero_head, FROM_SCRATCH_CONFIG),
        ):
            finetune_dataset = FinetuneDataset(
                initial_model,
                training_dataset.store,
                training_dataset.user_indices,
                training_dataset.samples.cutoff_times,
                labels.class_indices[training_indices, None].astype(float),
                labeled.sample_weight[training_indices],
                np.zeros(size, int),  # All rows are in fold 0, which is not excluded.
                settings,
            )
            max_seconds = (deadline - time.monotonic()) * size / remaining_size
            result = finetune_model(
                initial_model,
                [initial_head],
                TorchEmbedder(initial_model).embed(training_dataset).vectors,
                finetune_dataset,
                excluded_folds=(),
                settings=settings,
                finetune_config=finetune_config,
                max_steps=max_steps,
                max_seconds=max_seconds,
            )
            test_embeddings = TorchEmbedder(result.model).embed(test_dataset).vectors
            aucs[method, size].append(compute_test_auc(result.heads[0], test_embeddings))
            remaining_size -= size
        logger.info("Few-shot %r: %d labels, seed %d", labels.name, size, seed)
    return [FewShotPoint(method, size, values) for (method, size), values in aucs.items()]


def _split_pool_and_test(labeled: LabeledDataset, labels: Labels) -> tuple[np.ndarray, np.ndarray]:
    """Return the sample indices from which training sets are drawn, and those of the test rows."""
    pool_indices = np.flatnonzero(labels.training_mask & ~labeled.reserved_mask)
    test_indices = np.flatnonzero(get_test_mask(labeled, labels))
    if not labeled.is_cross_validated:
        return pool_indices, test_indices
    strata = labels.class_indices[pool_indices, None]
    is_test = assign_folds(labeled.groups[pool_indices], strata, _TEST_FOLD_COUNT, labeled.config.train.seed) == 0
    return pool_indices[~is_test], pool_indices[is_test]


def _shuffle_stratified(sample_indices: np.ndarray, class_indices: np.ndarray, seed: int) -> np.ndarray:
    """Shuffle so that `_MIN_ROWS_PER_CLASS` rows of each class come first, and every longer prefix is stratified."""
    sample_indices = np.random.default_rng(seed).permutation(sample_indices)
    y = class_indices[sample_indices]
    sort_keys = np.empty(len(y))
    for class_index in np.unique(y):
        class_mask = y == class_index
        ranks = np.arange(class_mask.sum())
        quantiles = (ranks + 0.5) / len(ranks)
        sort_keys[class_mask] = np.where(ranks < _MIN_ROWS_PER_CLASS, ranks - _MIN_ROWS_PER_CLASS, quantiles)
    return sample_indices[np.argsort(sort_keys, kind="stable")]
