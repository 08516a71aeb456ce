import numpy as np
import pytest
from scipy.stats import binomtest

from autorisk.evaluation.estimates import Estimate, estimate_mean


@pytest.mark.parametrize("rows_per_user", [1, 6])
@pytest.mark.parametrize("positive_count", [0, 3, 100])
def test_estimate_mean_uses_wilson_interval_over_users(positive_count, rows_per_user):
    user_indices = np.repeat(np.arange(200), rows_per_user)
    estimate = estimate_mean(user_indices < positive_count, np.ones(len(user_indices)), user_indices)
    expected = binomtest(positive_count, 200).proportion_ci(method="wilson")
    assert (estimate.low, estimate.high) == pytest.approx(expected, abs=1e-3)


def test_from_bootstrap_omits_interval_for_constant_resamples():
    estimate = Estimate.from_bootstrap(np.array([0.5, 1.0, np.nan, 1.0]))
    assert estimate.value == 0.5
    assert np.isnan([estimate.low, estimate.high]).all()
