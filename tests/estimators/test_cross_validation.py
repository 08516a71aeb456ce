import numpy as np

from autorisk.estimators.cross_validation import Folds, assign_folds


def test_assign_folds_stratifies_groups():
    users = np.repeat(np.arange(100), 3)
    y = (np.arange(300) % 30 == 0).astype(int)
    fold_indices = assign_folds(users, y[:, None], 5, seed=1)
    assert (fold_indices.reshape(100, 3) == fold_indices[::3, None]).all()
    assert np.bincount(fold_indices[y == 1]).tolist() == [2] * 5
    assert (fold_indices != assign_folds(users, y[:, None], 5, seed=2)).any()


def test_out_of_fold_logits_exclude_test_fold():
    """Each sample is a fold of its own, and a model's logits indicate the folds that it was fitted on."""
    folds = Folds(np.arange(4), 4)
    logits = {
        excluded: np.tile(~np.isin(np.arange(4), excluded), (4, 1)).astype(float)
        for excluded in folds.list_exclusions(nested=True)
    }
    training_folds = folds.compute_out_of_fold_logits(logits, test_fold=2)
    assert not training_folds.diagonal().any()
    assert not training_folds[:, 2].any()
    assert training_folds.any()
