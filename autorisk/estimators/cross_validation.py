"""Grouped, stratified folds, so that each row gets logits from a model that saw no label of its group.

With a held-out set, one model is fitted without each fold. Under nested cross-validation, one is fitted without each
pair of folds. When fold i is the test fold, the model without i and j gives the logits of fold j that the stack is
fitted on, and also contributes to the prediction of fold i. Neither stage has then seen a label of fold i.
"""

from dataclasses import dataclass
from itertools import combinations

import numpy as np

NO_FOLD = -1

# The folds that a model is fitted without.
type ExcludedFolds = tuple[int, ...]
# Each model's logits, shape [sample_count, output_count]. Only its excluded folds and the held-out rows are defined.
type CrossFitLogits = dict[ExcludedFolds, np.ndarray]


@dataclass
class Folds:
    """The fold of each sample.

    Attributes:
        assignments: Shape [sample_count]. `NO_FOLD` marks a sample that is held out, has no training label, or is
            reserved for supervised pretraining.
        count: The number of folds.
    """

    assignments: np.ndarray
    count: int

    def list_exclusions(self, nested: bool) -> list[ExcludedFolds]:
        """Return the folds that each model is fitted without: single folds, or pairs if `nested`."""
        return list(combinations(range(self.count), 2 if nested else 1))

    def get_mask(self, fold_indices: ExcludedFolds) -> np.ndarray:
        """Return the mask of the samples in any of `fold_indices`."""
        return np.isin(self.assignments, fold_indices)

    def compute_out_of_fold_logits(self, logits: CrossFitLogits, test_fold: int | None = None) -> np.ndarray:
        """Average, for each sample, the logits of the models fitted without its fold and without `test_fold`.

        Returns:
            Shape [sample_count, output_count], NaN for the samples without a fold.
        """
        eligible_logits = filter_by_test_fold(logits, test_fold)
        averaged = np.full_like(next(iter(logits.values())), np.nan)
        for fold in range(self.count):
            in_fold = self.assignments == fold
            fold_logits = [values[in_fold] for excluded, values in eligible_logits.items() if fold in excluded]
            averaged[in_fold] = np.mean(fold_logits, axis=0)
        return averaged


def filter_by_test_fold(logits: CrossFitLogits, test_fold: int | None) -> CrossFitLogits:
    """Return the logits of the models that were fitted without `test_fold`, or of all models if it is None."""
    return {excluded: values for excluded, values in logits.items() if test_fold is None or test_fold in excluded}


def assign_folds(groups: np.ndarray, strata: np.ndarray, fold_count: int, seed: int) -> np.ndarray:
    """Assign rows to stratified folds, keeping the rows of a group together.

    Args:
        groups: The group of each row, shape [row_count].
        strata: Integer keys, shape [row_count, key_count]. A group's stratum is the maximum over its rows.
        fold_count: The number of folds.
        seed: Seed of the shuffle within each stratum.

    Returns:
        Fold indices, shape [row_count].
    """
    unique_groups, group_indices = np.unique(groups, return_inverse=True)
    group_strata = np.full((len(unique_groups), strata.shape[1]), np.iinfo(np.int64).min)
    np.maximum.at(group_strata, group_indices, strata)
    tie_breaker = np.random.default_rng(seed).permutation(len(unique_groups))
    order = np.lexsort([tie_breaker, *group_strata.T[::-1]])
    return (np.argsort(order) % fold_count)[group_indices]
