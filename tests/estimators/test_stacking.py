import numpy as np
import pytest
from scipy.special import expit

from autorisk.estimators.stacking import Stack, select_best_method

pytestmark = pytest.mark.filterwarnings("error:::autorisk", "error:::scipy")


def make_binary_logits(**scores_by_name):
    return {name: np.column_stack([0 * scores, scores]) for name, scores in scores_by_name.items()}


def draw_labels(rng, log_odds):
    return (rng.random(len(log_odds)) < expit(log_odds)).astype(int)


def test_stack_calibrates_to_sample_weight():
    rng = np.random.default_rng(0)
    log_odds = rng.normal(-3, 1, 40_000)
    y = draw_labels(rng, log_odds)
    is_sampled = (y == 1) | (rng.random(len(y)) < 0.1)
    sample_weight = np.where(y[is_sampled], 1.0, 10.0)
    stack = Stack.fit(("tfidf",), make_binary_logits(tfidf=2 * log_odds[is_sampled]), y[is_sampled], sample_weight)
    probabilities = stack.predict(make_binary_logits(tfidf=2 * log_odds))[:, 1]
    assert np.abs(probabilities - expit(log_odds)).mean() < 0.004


def test_stack_calibrates_regression_output():
    rng = np.random.default_rng(0)
    signal = rng.normal(-3, 1, 40_000)
    base_logits = {"tfidf": 50 * signal[:, None] + 7}
    y = 100 * signal + rng.normal(0, 30, len(signal))
    predictions = Stack.fit(("tfidf",), base_logits, y).predict(base_logits)
    assert np.abs(predictions[:, 0] - 100 * signal).mean() < 1


def test_stack_ignores_uninformative_estimator():
    rng = np.random.default_rng(0)
    log_odds = rng.normal(-2, 1, 20_000)
    y = draw_labels(rng, log_odds)
    base_logits = make_binary_logits(tfidf=3 * log_odds + 5, aggregates_ridge=rng.normal(size=len(y)))
    probabilities = Stack.fit(tuple(base_logits), base_logits, y).predict(base_logits)[:, 1]
    assert np.abs(probabilities - expit(log_odds)).mean() < 0.01


@pytest.mark.parametrize(("leak_free_fraction", "max_weight"), [(0.0, 0.51), (0.3, 0.1)])
def test_stack_discounts_memorized_labels(leak_free_fraction, max_weight):
    rng = np.random.default_rng(0)
    y = rng.integers(2, size=3000)
    leak_free_mask = rng.random(3000) < leak_free_fraction
    noise = rng.normal(size=(2, 3000))
    leaked_scores = noise[1] + 4 * (y - 0.5) * ~leak_free_mask
    base_logits = make_binary_logits(aggregates_ridge=noise[0], vectors_logistic=leaked_scores)
    names = tuple(base_logits)
    assert Stack.fit(names, base_logits, y).weights[1] > 1
    assert Stack.fit(names, base_logits, y, leak_free_mask=leak_free_mask).weights[1] < max_weight


def test_stack_shrinks_weights_to_prior():
    rng = np.random.default_rng(0)
    log_odds = 2 * rng.normal(size=300)
    noise = rng.normal(size=(2, 300))
    y = draw_labels(rng, log_odds)

    def compute_first_weight_fraction(first_scores, second_scores):
        base_logits = make_binary_logits(aggregates_ridge=first_scores, aggregates_lightgbm=second_scores)
        weights = Stack.fit(tuple(base_logits), base_logits, y).weights
        return weights[0] / weights.sum()

    assert abs(compute_first_weight_fraction(log_odds + 0.4 * noise[0], log_odds + 0.5 * noise[1]) - 0.5) < 0.1
    assert compute_first_weight_fraction(log_odds, noise[1]) > 0.9


@pytest.mark.parametrize(
    ("aggregates_noise", "network_noise", "is_leak_free", "expected_method"),
    [
        (1.5, 1.5, True, "everything"),
        (1.5, 1.5, False, "without_network"),
        (0, 0.3, True, "without_network"),
        (6, 0, True, "vectors_logistic"),
    ],
)
def test_select_best_method_ships_network_only_if_it_helps(
    aggregates_noise, network_noise, is_leak_free, expected_method
):
    rng = np.random.default_rng(0)
    log_odds = 2 * rng.normal(size=600)
    y = draw_labels(rng, log_odds)
    stacks = {
        "without_network": Stack(("tfidf",), np.ones(1), np.zeros(2)),
        "vectors_logistic": Stack(("vectors_logistic",), np.ones(1), np.zeros(2)),
        "everything": Stack(("tfidf", "vectors_logistic"), np.full(2, 0.5), np.zeros(2)),
    }
    base_logits = make_binary_logits(
        tfidf=log_odds + rng.normal(0, aggregates_noise, 600),
        vectors_logistic=log_odds + rng.normal(0, network_noise, 600),
    )
    leak_free_mask = np.full(600, is_leak_free)
    assert select_best_method(stacks, base_logits, y, np.ones(600), np.arange(600), leak_free_mask) == expected_method
