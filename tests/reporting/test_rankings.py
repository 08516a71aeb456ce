import numpy as np
import pytest
from scipy.stats import ks_2samp
from sklearn.metrics import roc_auc_score

from autorisk.reporting.rankings import compute_deciles, compute_roc_curve

ROW_COUNT = 20_000
RNG = np.random.default_rng(0)
IS_POSITIVE = RNG.random(ROW_COUNT) < 0.1
WEIGHTS = RNG.integers(1, 4, ROW_COUNT)
REPEATED_ROWS = np.repeat(np.arange(ROW_COUNT), WEIGHTS)[::-1]
CONTINUOUS_SCORES = IS_POSITIVE + RNG.normal(size=ROW_COUNT)


@pytest.fixture(params=[0, 8], ids=["tied", "continuous"])
def scores(request):
    return CONTINUOUS_SCORES.round(request.param)


def test_compute_roc_curve_preserves_weighted_metrics(scores):
    curve = compute_roc_curve(IS_POSITIVE, scores, WEIGHTS)
    false_positive_rates = curve["false_positive_rate"]
    true_positive_rates = curve["true_positive_rate"]
    y = IS_POSITIVE[REPEATED_ROWS]
    repeated_scores = scores[REPEATED_ROWS]
    expected_auc = roc_auc_score(y, repeated_scores)
    expected_ks = ks_2samp(repeated_scores[y], repeated_scores[~y]).statistic
    assert len(false_positive_rates) <= 201
    assert np.trapezoid(true_positive_rates, false_positive_rates) == pytest.approx(expected_auc, abs=5e-4)
    assert np.abs(true_positive_rates - false_positive_rates).max() == pytest.approx(expected_ks, abs=1e-4)


def test_compute_deciles_weights_equal_repeated_rows(scores):
    weighted = compute_deciles(IS_POSITIVE, scores, WEIGHTS, clusters=np.arange(ROW_COUNT))
    y = IS_POSITIVE[REPEATED_ROWS]
    repeated = compute_deciles(y, scores[REPEATED_ROWS], np.ones(len(y)), clusters=REPEATED_ROWS)
    assert sum(decile["row_count"] for decile in repeated) == len(y)
    assert repeated[0]["observed"].low > y.mean() > repeated[-1]["observed"].high
    for actual, expected in zip(weighted, repeated, strict=True):
        assert actual["observed"] == pytest.approx(expected["observed"], abs=1e-3)
        assert actual["capture_rate"] == pytest.approx(expected["capture_rate"], abs=1e-3)
