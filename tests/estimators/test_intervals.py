import numpy as np
import pytest
from scipy.stats import binomtest

from autorisk.estimators.intervals import Lift, compute_percentile_interval, compute_wilson_interval
from autorisk.evaluation.bootstrap import PairedBootstrap


def compute_lift(y, old_scores, new_scores, users):
    old_predictions = np.column_stack([-old_scores, old_scores])
    new_predictions = np.column_stack([-new_scores, new_scores])
    return PairedBootstrap(y, np.ones(len(y)), users, 0).compute_lift(new_predictions, old_predictions)


@pytest.mark.parametrize(
    ("lift", "text", "is_gain", "is_loss"),
    [
        (Lift(0.012, -0.003, 0.02), "+0.012 (-0.003 to +0.020)", False, False),
        (Lift(-0.0013, -0.0024, -0.0003), "-0.0013 (-0.0024 to -0.0003)", False, True),
        (Lift(0.01, 0.0004, 0.02), "+0.0100 (+0.0004 to +0.0200)", True, False),
        (Lift(0.01, -2e-8, 0.02), "+0.010 (-2e-08 to +0.020)", False, False),
        (Lift(0.0, -0.0, 0.0), "+0.000 (+0.000 to +0.000)", False, False),
    ],
)
def test_lift_displays_signs_that_it_tests(lift, text, is_gain, is_loss):
    assert (str(lift), lift.is_gain, lift.is_loss) == (text, is_gain, is_loss)


def test_bootstrap_resamples_paired_clusters():
    rng = np.random.default_rng(0)
    y = rng.integers(2, size=300)
    old_scores = y + rng.normal(size=300)
    new_scores = old_scores + 0.1 * y + 0.05 * rng.normal(size=300)
    users = np.arange(300)
    lift = compute_lift(y, old_scores, new_scores, users)
    # The interval of each AUC on its own is about 0.1 wide.
    assert 0 < lift.low < lift.value < lift.high < lift.low + 0.02
    duplicated_lift = compute_lift(*(np.tile(column, 9) for column in (y, old_scores, new_scores, users)))
    assert duplicated_lift.high - duplicated_lift.low == pytest.approx(lift.high - lift.low, rel=0.01)


def test_percentile_interval_ignores_nan():
    assert compute_percentile_interval(np.append(np.arange(201.0), np.nan)) == pytest.approx((5, 195))


@pytest.mark.parametrize("positive_count", [0, 7, 50])
def test_wilson_interval_matches_scipy(positive_count):
    expected = binomtest(positive_count, 50).proportion_ci(method="wilson")
    assert compute_wilson_interval(positive_count / 50, 50) == pytest.approx((expected.low, expected.high), abs=1e-5)
