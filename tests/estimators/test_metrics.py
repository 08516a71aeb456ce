import numpy as np
import pytest
from scipy.special import softmax
from scipy.stats import ks_2samp, spearmanr
from sklearn import metrics as sklearn_metrics

from autorisk.estimators.metrics import aggregate_class_metrics, compute_class_metrics, compute_regression_metrics


def compute_scalar_metrics(y, probabilities, predicted_classes, sample_weight):
    class_metrics = compute_class_metrics(y, probabilities, predicted_classes, sample_weight[:, None].astype(float))
    return {name: values[0] for name, values in aggregate_class_metrics(class_metrics).items()}


@pytest.mark.parametrize("seed", range(20))
def test_binary_metrics_match_sklearn(seed):
    """Rounding creates ties, and an integer weight equals that many copies of the row."""
    rng = np.random.default_rng(seed)
    y = rng.integers(2, size=200)
    sample_weight = rng.integers(0, 3, 200)
    scores = (rng.random(200) * 0.7 + 0.3 * (y if seed % 3 else 1 - y)).round(1 + seed % 2)
    actual = compute_scalar_metrics(y, np.column_stack([1 - scores, scores]), (scores > 0.4).astype(int), sample_weight)
    y = np.repeat(y, sample_weight)
    scores = np.repeat(scores, sample_weight)
    assert actual == pytest.approx(
        {
            "auc": sklearn_metrics.roc_auc_score(y, scores),
            "gini": 2 * sklearn_metrics.roc_auc_score(y, scores) - 1,
            "ks": ks_2samp(scores[y == 1], scores[y == 0]).statistic,
            "pr_auc": sklearn_metrics.average_precision_score(y, scores),
            "precision": sklearn_metrics.precision_score(y, scores > 0.4),
            "recall": sklearn_metrics.recall_score(y, scores > 0.4),
            "brier": sklearn_metrics.brier_score_loss(y, scores),
        }
    )


def test_multiclass_metrics_match_sklearn():
    rng = np.random.default_rng(0)
    y = rng.integers(4, size=300)
    probabilities = softmax(rng.normal(size=(300, 4)) + np.eye(4)[y], axis=1)
    predicted_classes = probabilities.argmax(axis=1)
    actual = compute_scalar_metrics(y, probabilities, predicted_classes, np.ones(300))
    assert actual["auc"] == pytest.approx(sklearn_metrics.roc_auc_score(y, probabilities, multi_class="ovr"))
    assert actual["pr_auc"] == pytest.approx(sklearn_metrics.average_precision_score(np.eye(4)[y], probabilities))
    assert actual["precision"] == pytest.approx(sklearn_metrics.precision_score(y, predicted_classes, average="macro"))
    assert actual["recall"] == pytest.approx(sklearn_metrics.recall_score(y, predicted_classes, average="macro"))
    assert actual["brier"] == pytest.approx(sklearn_metrics.brier_score_loss(y, probabilities))


@pytest.mark.parametrize("seed", range(3))
def test_regression_metrics_match_sklearn(seed):
    rng = np.random.default_rng(seed)
    y = 1e6 + rng.exponential(3, 200).round()
    sample_weight = rng.integers(0, 3, 200)
    predictions = (y + rng.normal(1, 3, 200)).round()
    metrics = compute_regression_metrics(y, predictions, sample_weight[:, None].astype(float))
    y = np.repeat(y, sample_weight)
    predictions = np.repeat(predictions, sample_weight)
    assert {name: values[0] for name, values in metrics.items()} == pytest.approx(
        {
            "r2": sklearn_metrics.r2_score(y, predictions),
            "rmse": sklearn_metrics.root_mean_squared_error(y, predictions),
            "mae": sklearn_metrics.mean_absolute_error(y, predictions),
            "spearman": spearmanr(y, predictions).statistic,
        }
    )
