import numpy as np
import pytest

from autorisk.training.stopping import StoppingCriteria


def test_learning_rate_warms_up_and_decays_with_steps():
    stopping = StoppingCriteria(max_steps=400, max_seconds=None)
    factors = []
    for step_count in range(400):
        stopping.state.step_count = step_count
        factors.append(stopping.compute_learning_rate_factor())
    assert 10 < np.argmax(factors) < 30
    assert 0 < factors[0] < 0.2
    assert 0 < factors[-1] < 0.01


def test_learning_rate_decays_with_time():
    stopping = StoppingCriteria(max_steps=None, max_seconds=600)
    stopping.state.step_count = 100
    stopping.state.previous_seconds = 540
    assert stopping.compute_learning_rate_factor() == pytest.approx(0.105, abs=0.01)
