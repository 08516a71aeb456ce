"""The baselines' estimators. Each fits on some rows of a [sample_count, width] matrix and returns test logits."""

from collections.abc import Iterable

import lightgbm
import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.model_selection import StratifiedGroupKFold
from sklearn.preprocessing import StandardScaler

from benchmarks.datasets import Dataset

type Split = tuple[np.ndarray, np.ndarray]  # The sample indices for fitting, and those for validation.

FOLD_COUNT = 4
MAX_BOOSTING_ROUNDS = 600
EARLY_STOPPING_ROUNDS = 40
_LIGHTGBM_PARAMETERS = {
    "objective": "binary",
    "learning_rate": 0.04,
    "num_leaves": 15,
    "feature_fraction": 0.3,
    "max_bin": 63,
    "bagging_fraction": 0.8,
    "bagging_freq": 1,
    "verbose": -1,
    "num_threads": 1,
}
_L2_PENALTIES = np.logspace(4, 0, 9)


def split_by_user(dataset: Dataset, labeled_indices: np.ndarray) -> list[Split]:
    """Return stratified cross-validation splits of `labeled_indices` that keep each user in one fold."""
    samples = dataset.samples.iloc[labeled_indices]
    splitter = StratifiedGroupKFold(FOLD_COUNT, shuffle=True, random_state=0)
    splits = splitter.split(labeled_indices, samples.bad, samples.user)
    return [(labeled_indices[fit], labeled_indices[validation]) for fit, validation in splits]


def predict_lightgbm(dataset: Dataset, features: np.ndarray, splits: Iterable[Split]) -> np.ndarray:
    """Fit LightGBM with early stopping on each split, and return the mean test logits."""
    logits = []
    for split in splits:
        label_count = sum(map(len, split))
        parameters = _LIGHTGBM_PARAMETERS | {"min_data_in_leaf": min(30, label_count // 30)}
        fit_set, validation_set = (lightgbm.Dataset(features[indices], dataset.labels[indices]) for indices in split)
        callback = lightgbm.early_stopping(EARLY_STOPPING_ROUNDS, verbose=False)
        model = lightgbm.train(parameters, fit_set, MAX_BOOSTING_ROUNDS, [validation_set], callbacks=[callback])
        logits.append(model.predict(features[dataset.test_mask], raw_score=True))
    return np.mean(logits, axis=0)


def predict_logistic(dataset: Dataset, features: np.ndarray, labeled_indices: np.ndarray) -> np.ndarray:
    """Fit a logistic regression with a cross-validated L2 penalty, and return the test logits."""
    labels = dataset.labels
    features = StandardScaler().fit(features[labeled_indices]).transform(features)
    model = LogisticRegression(solver="newton-cholesky", warm_start=True)
    losses = np.zeros(len(_L2_PENALTIES))
    for fit, validation in split_by_user(dataset, labeled_indices):
        for index, penalty in enumerate(_L2_PENALTIES):
            model.set_params(alpha=penalty).fit(features[fit], labels[fit])
            losses[index] += log_loss(labels[validation], model.predict_proba(features[validation]), labels=[0, 1])
    model.set_params(alpha=_L2_PENALTIES[losses.argmin()]).fit(features[labeled_indices], labels[labeled_indices])
    return model.decision_function(features[dataset.test_mask])
