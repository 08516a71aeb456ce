import numpy as np
import pytest

from autorisk import InputError, Scorecard


def test_points_scale_with_log_odds():
    points = Scorecard(700, 20, 40).points(np.array([1 / 21, 1 / 41, 1 / 11]))
    np.testing.assert_allclose(points, [700, 740, 660])


def test_scorecard_rejects_zero_pdo():
    with pytest.raises(InputError, match="above 0"):
        Scorecard(pdo=0)
