from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

from autorisk.downstream.labeled_dataset import open_labeled_dataset
from autorisk.downstream.training_features import TrainingFeatures
from autorisk.evaluation.ablation import run_ablation
from tests.fixtures.builders import make_random_events, train_labeled_run
from tests.fixtures.evaluations import make_predictions, make_random_vectors

pytestmark = pytest.mark.integration

USER_COUNT = 400


@pytest.fixture(scope="module")
def samples():
    """Three targets that depend on the user's mean amount, and a random one."""
    mean_amounts = make_random_events(USER_COUNT).groupby("user").amount.mean()
    rng = np.random.default_rng(0)
    signal = (mean_amounts / mean_amounts.std()).to_numpy()
    noisy_signal = signal + 0.5 * rng.normal(size=USER_COUNT)
    return pd.DataFrame(
        {
            "user": mean_amounts.index,
            "signal": signal,
            "binary": noisy_signal > 0,
            "numeric": noisy_signal,
            "multiclass": pd.qcut(noisy_signal, 3, list("abc")),
            "random": rng.random(USER_COUNT) < 0.5,
        }
    )


@pytest.fixture(scope="module")
def compute_gains(samples, tmp_path_factory):
    """A function that returns a target's gains by field, over a constant reference or over `reference_risk`."""
    targets = ["binary", {"name": "numeric", "kind": "number"}, "multiclass", "random"]
    run = train_labeled_run(tmp_path_factory.mktemp("ablation"), samples, USER_COUNT, targets=targets)
    with open_labeled_dataset(run) as labeled:
        features = TrainingFeatures(labeled)

        def compute(target_name, reference_risk=None):
            labels = labeled.labels[target_name]
            vectors = make_random_vectors(USER_COUNT)
            predictions = make_predictions(vectors, labels.classes, y=labels.y, baseline_scores=None)
            if reference_risk is not None:
                reference = np.column_stack([1 - reference_risk, reference_risk])
                predictions = replace(predictions, reference_for_all_samples=reference)
            return {result.field: result.gain for result in run_ablation(labeled, features, labels, predictions)}

        yield compute


@pytest.mark.parametrize("target_name", ["binary", "numeric", "multiclass"])
def test_run_ablation_finds_only_informative_field(compute_gains, target_name):
    gains = compute_gains(target_name)
    assert list(gains)[:2] == [None, "s.amount"]
    assert gains[None].low > 0.15
    assert gains["s.amount"].low > 0.15
    assert not any(gains[field].is_gain for field in ("s.kind", "s.note", "s.time"))


def test_run_ablation_finds_no_gain_on_random_labels(compute_gains):
    assert not any(gain.is_gain for gain in compute_gains("random").values())


def test_run_ablation_finds_no_gain_over_informed_reference(compute_gains, samples):
    gains = compute_gains("binary", reference_risk=expit(3.4 * samples.signal.to_numpy()))
    assert abs(gains["s.amount"].value) < 0.01
