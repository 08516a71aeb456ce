import numpy as np
import pytest

from autorisk.drift.histogram import compute_psi


def test_compute_psi_matches_formula():
    expected = np.arange(1000.0)
    proportions = np.array([2] + [1] * 9) / 11
    assert compute_psi(expected, np.append(expected, np.arange(100))) == pytest.approx(
        sum((proportions - 0.1) * np.log(proportions / 0.1))
    )
    assert compute_psi(expected, expected) == 0


@pytest.mark.parametrize("expected", [np.full(50, 5.0), np.linspace(4.5, 5.5, 50)])
@pytest.mark.parametrize("shifted_value", [3, 7, np.nan, np.inf])
def test_compute_psi_finite_with_empty_bins(expected, shifted_value):
    assert 1 < compute_psi(expected, np.full(20, shifted_value)) < 30
    assert compute_psi(np.full(50, shifted_value), np.full(20, shifted_value)) == 0
