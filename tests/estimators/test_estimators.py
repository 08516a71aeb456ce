"""Properties that the linear and the LightGBM estimators share."""

import numpy as np
import pytest
from scipy import sparse
from scipy.special import expit, softmax
from scipy.stats import spearmanr
from sklearn.metrics import roc_auc_score

from autorisk.estimators import linear
from autorisk.estimators.base import ColumnInfo
from autorisk.estimators.ensembles import deserialize_estimators, serialize_estimators
from autorisk.estimators.lightgbm import GradientBoosting, RandomForest
from autorisk.estimators.linear import (
    BaselineCalibrator,
    LinearEstimator,
    RankRidge,
    RobustLinearEstimator,
    TfidfEstimator,
)
from autorisk.estimators.row_views import RowView

pytestmark = pytest.mark.filterwarnings("error:::autorisk", "error:::sklearn", "error:::scipy")

ROW_COUNT = 600
GROUPS = np.arange(ROW_COUNT)
X = np.random.default_rng(0).normal(size=(ROW_COUNT, 6)).astype(np.float32)
ESTIMATOR_CLASSES = [LinearEstimator, RankRidge, RobustLinearEstimator, TfidfEstimator, GradientBoosting, RandomForest]


def make_features(estimator_class):
    if estimator_class is TfidfEstimator:
        return sparse.csr_array(np.hstack([X > 0, X <= 0]).astype(np.float32))
    return X


@pytest.mark.parametrize("estimator_class", ESTIMATOR_CLASSES)
def test_fit_respects_sample_weight(estimator_class):
    """The rows with a low weight have flipped labels, so an estimator that ignores the weights fails."""
    x = make_features(estimator_class)
    sample_weight = np.where(GROUPS % 2, 1.98, 0.02)
    true_labels = X[:, 0] > 0
    noisy_labels = true_labels == GROUPS % 2

    logits = estimator_class.fit(x, noisy_labels.astype(int), GROUPS, 2, 0, sample_weight).predict_logits(x)
    assert roc_auc_score(true_labels, logits[:, 1] - logits[:, 0]) > 0.95

    predictions = estimator_class.fit(x, 5000.0 + 1000 * noisy_labels, GROUPS, 1, 0, sample_weight).predict_logits(x)
    assert predictions.shape == (ROW_COUNT, 1)
    assert np.abs(predictions[:, 0] - 5000 - 1000 * true_labels).mean() < 300


@pytest.mark.parametrize("estimator_class", ESTIMATOR_CLASSES)
def test_fit_handles_empty_class(estimator_class):
    x = make_features(estimator_class)
    y = 2 * (X[:, 0] > 0)
    probabilities = softmax(estimator_class.fit(x, y, GROUPS, 3, 0).predict_logits(x), axis=1)
    assert (probabilities.argmax(axis=1) == y).mean() > 0.9
    assert probabilities[:, 1].max() < 0.02


@pytest.mark.parametrize("estimator_class", ESTIMATOR_CLASSES)
@pytest.mark.parametrize("output_count", [1, 2])
def test_from_state_restores_logits(estimator_class, output_count):
    x = make_features(estimator_class)
    estimator = estimator_class.fit(x, (X[:, 0] > 0).astype(int), GROUPS, output_count, 0)
    restored = estimator_class.from_state(estimator.to_state())
    np.testing.assert_array_equal(restored.predict_logits(x), estimator.predict_logits(x))


@pytest.mark.parametrize("estimator_class", [RankRidge, RobustLinearEstimator, GradientBoosting])
@pytest.mark.parametrize(
    ("contrast", "bin_edges"), [([1.0], [0.5]), ([-1.0, 1.0], [0.5]), ([-0.5, -0.5, 1.0], [-0.5, 0.5])]
)
def test_compute_contributions_sums_to_logit(estimator_class, contrast, bin_edges):
    informative_index = 200
    noise = np.random.default_rng(1).normal(size=(ROW_COUNT, informative_index)).astype(np.float32)
    x = np.hstack([noise, X])
    y = np.digitize(x[:, informative_index], bin_edges)
    estimator = estimator_class.fit(x, y, GROUPS, len(contrast), 0)
    contributions = estimator.compute_contributions(x, np.array(contrast))
    assert np.std(contributions.sum(axis=1) - estimator.predict_logits(x) @ contrast) < 0.01
    assert contributions.std(axis=0).argmax() == informative_index


@pytest.mark.parametrize("scores", [expit(X[:, :1] - 3), 600 - 50 * X[:, :1], np.exp(3 * X[:, :1])])
def test_baseline_calibrator_preserves_ranking(scores):
    scores = scores.astype(float)
    y = (X[:, 0] + 3 * X[:, 1] > 2).astype(int)
    arrays = serialize_estimators("baseline", [BaselineCalibrator.fit(scores, y, GROUPS, 2, 0)])
    [calibrator] = deserialize_estimators("baseline", arrays)
    logits = calibrator.predict_logits(scores)[:, 1]
    assert abs(spearmanr(logits, scores[:, 0]).statistic) == pytest.approx(1, abs=1e-9)
    assert roc_auc_score(y, logits) > 0.55


def predict_probabilities(estimator, x):
    return softmax(estimator.predict_logits(x), axis=1)[:, 1]


@pytest.mark.parametrize("estimator_class", [RobustLinearEstimator, BaselineCalibrator, GradientBoosting, RandomForest])
@pytest.mark.parametrize("scores", [expit(X[:, :1] - 3), 600 - 50 * X[:, :1]])
def test_value_never_missing_in_training_is_neutral(estimator_class, scores):
    y = (X[:, 0] + X[:, 1] > 0).astype(int)
    estimator = estimator_class.fit(scores, y, GROUPS, 2, 0)
    [missing] = predict_probabilities(estimator, np.full((1, 1), np.nan))
    low, high = np.quantile(predict_probabilities(estimator, scores), [0.25, 0.75])
    assert low < missing < high


def test_trees_read_unexpected_missing_category_as_majority():
    is_risky = X[:, 0] > 0.5
    y = (X[:, 1] + 3 * is_risky > 1.5).astype(int)
    x = np.column_stack([~is_risky, is_risky, np.zeros(ROW_COUNT)]).astype(float)
    columns = ColumnInfo(np.zeros(3, int), np.array([2, 2, -1]))
    estimator = GradientBoosting.fit(x, y, GROUPS, 2, 0, None, columns)
    majority, _, missing = predict_probabilities(estimator, np.eye(3))
    assert missing == majority


def test_trees_learn_from_frequent_missing_values():
    y = (X[:, 0] > 1).astype(int)
    x = np.where(y[:, None], np.nan, X[:, 1:2])
    assert predict_probabilities(GradientBoosting.fit(x, y, GROUPS, 2, 0), np.array([[np.nan]])) > 0.8


@pytest.mark.parametrize("estimator_class", [RankRidge, RobustLinearEstimator, BaselineCalibrator, GradientBoosting])
@pytest.mark.parametrize("output_count", [1, 2])
def test_fit_honours_monotone_constraints(estimator_class, output_count):
    """The first constraint agrees with the data, and the second contradicts it."""
    y = (X[:, 0] + X[:, 1] + X[:, 0] ** 2 > 1).astype(int)
    columns = ColumnInfo(np.array([1, -1, 0, 0, 0, 0]), np.full(6, -1))
    estimator = estimator_class.fit(X, y, GROUPS, output_count, 0, None, columns)
    rises = (estimator.predict_logits(X + np.eye(6)[0]) - estimator.predict_logits(X))[:, -1]
    falls = (estimator.predict_logits(X + np.eye(6)[1]) - estimator.predict_logits(X))[:, -1]
    assert rises.min() > -1e-6
    assert rises.mean() > 0.05
    assert falls.max() < 1e-6


@pytest.mark.parametrize("estimator_class", ESTIMATOR_CLASSES)
def test_fit_on_row_view_equals_fit_on_copy(estimator_class):
    x = make_features(estimator_class)
    rows = np.arange(0, ROW_COUNT, 2)
    arguments = ((X[rows, 0] > 0).astype(int), GROUPS[rows], 2, 0)
    expected = estimator_class.fit(x[rows], *arguments).predict_logits(x)
    np.testing.assert_array_equal(estimator_class.fit(RowView(x, rows), *arguments).predict_logits(x), expected)


def test_rank_ridge_keeps_most_correlated_terms(monkeypatch):
    monkeypatch.setattr(linear, "_MAX_BASIS_CELLS", 0)
    monkeypatch.setattr(linear, "_MIN_BASIS_TERMS", 3)
    y = (X[:, 4] > 0).astype(int)
    estimator = RankRidge.fit(X, y, GROUPS, 2, 0)
    assert np.count_nonzero(estimator.weights) == 3
    assert roc_auc_score(y, predict_probabilities(estimator, X)) > 0.99


def test_boosting_with_early_stopping_streams_all_rows():
    x = np.random.default_rng(0).normal(size=(24_000, 2)).astype(np.float32)
    y = (x[:, 0] + np.random.default_rng(1).normal(size=len(x)) > 0).astype(int)
    estimator = GradientBoosting.fit(x, y, np.arange(len(x)), 2, 0)
    assert roc_auc_score(y, predict_probabilities(estimator, x)) == pytest.approx(roc_auc_score(y, x[:, 0]), abs=0.01)
