import numpy as np
import pytest

from autorisk.evaluation.approval import compute_swap_sets

ROW_COUNT = 500
RNG = np.random.default_rng(0)
IS_BAD = RNG.random(ROW_COUNT) < 0.3
WEIGHTS = RNG.integers(1, 5, ROW_COUNT)
TIED_RISK = (IS_BAD + RNG.normal(size=ROW_COUNT)).round()
CONTINUOUS_RISK = IS_BAD + RNG.normal(size=ROW_COUNT)


def test_compute_swap_sets_weights_equal_shuffled_repeated_rows():
    weighted = compute_swap_sets(IS_BAD, TIED_RISK, CONTINUOUS_RISK, WEIGHTS, 0.8)
    rows = np.random.default_rng(0).permutation(np.repeat(np.arange(ROW_COUNT), WEIGHTS))
    repeated = compute_swap_sets(IS_BAD[rows], TIED_RISK[rows], CONTINUOUS_RISK[rows], np.ones(len(rows)), 0.8)
    for name in ("old_bad_rate", "new_bad_rate", "swapped_share", "swapped_in_bad_rate", "swapped_out_bad_rate"):
        assert getattr(weighted, name) == pytest.approx(getattr(repeated, name))


def test_compute_swap_sets_constant_score_gives_base_rate():
    swaps = compute_swap_sets(IS_BAD, np.zeros(ROW_COUNT), CONTINUOUS_RISK, WEIGHTS, 0.8)
    assert swaps.old_bad_rate == pytest.approx(np.average(IS_BAD, weights=WEIGHTS))


def test_compute_swap_sets_equal_scores_swap_no_rows():
    assert compute_swap_sets(IS_BAD, TIED_RISK, TIED_RISK, WEIGHTS, 0.8).swapped_share == 0
