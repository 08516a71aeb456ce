import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import autorisk
from autorisk.evaluation.fairness import evaluate_groups
from autorisk.evaluation.protected_groups import ProtectedGroups
from tests.fixtures.builders import make_random_events, stack_vectors, train_labeled_run
from tests.fixtures.evaluations import make_predictions, make_random_vectors

USER_COUNT = 200


@pytest.fixture(scope="module")
def samples():
    """`sex` depends on the events, while `age` and the label are random."""
    mean_amounts = make_random_events(USER_COUNT).groupby("user").amount.mean()
    rng = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "user": mean_amounts.index,
            "sex": np.where(mean_amounts > 0, "Female", "male"),
            "y": rng.integers(2, size=USER_COUNT),
            "test": np.arange(USER_COUNT) % 2,
            "age": rng.integers(18, 80, USER_COUNT),
        }
    )


@pytest.fixture(scope="module")
def run(samples, tmp_path_factory):
    directory = tmp_path_factory.mktemp("fairness")
    return train_labeled_run(directory, samples, USER_COUNT, split={"column": "test"}, protected=["sex", "age"])


@pytest.fixture(scope="module")
def evaluation(run):
    return autorisk.evaluate(run, report=False)


@pytest.mark.integration
def test_group_metrics_match_scores(run, evaluation, samples):
    test_rows = samples.assign(risk=run.score().to_pandas().probability).query("test == 1")
    women = test_rows[test_rows.sex == "Female"]
    expected = {
        "rows": len(women),
        "auc": roc_auc_score(women.y, women.risk),
        "predicted": women.risk.mean(),
        "observed": women.y.mean(),
        "approved": (women.risk <= test_rows.risk.quantile(0.8)).mean(),
    }
    groups = pd.DataFrame(evaluation.metrics[-1]["groups"]).set_index("group")
    assert groups.loc["female", list(expected)].to_dict() == pytest.approx(expected, abs=1e-4)
    assert groups.query("column == 'age'").index.str.fullmatch(r"\d\d to \d\d").tolist() == [True] * 4


@pytest.mark.integration
def test_attribute_auc_detects_only_encoded_attribute(evaluation):
    assert evaluation.attribute_aucs["sex"] > 0.8
    assert evaluation.attribute_aucs["age"] == pytest.approx(0.5, abs=0.12)


@pytest.mark.integration
def test_predictions_ignore_protected_columns(run, samples):
    modified_samples = samples.assign(sex="male", age=30)
    assert np.array_equal(stack_vectors(run.embed(samples=modified_samples)), stack_vectors(run.embed()))
    assert run.score(samples=modified_samples)["probability"] == run.score()["probability"]


@pytest.mark.parametrize("model", ["selected", "reference"])
def test_evaluate_groups_computes_weighted_approval_ratios(model):
    vectors = make_random_vectors(1000)
    weights = np.tile([1.0, 3.0], 500)
    predictions = make_predictions(vectors, weights=weights)
    group_indices = (vectors[:, 0] > 0).astype(int)
    results = evaluate_groups(predictions, {"region": ProtectedGroups(["north", "south"], group_indices)})

    risk = getattr(predictions, model)[:, 1]
    is_approved = risk <= np.quantile(np.repeat(risk, weights.astype(int)), 0.8)
    rates = np.array([np.average(is_approved, weights=weights * (group_indices == index)) for index in (0, 1)])
    ratios = [getattr(result, model).approval_ratio for result in results]
    assert [ratio.value for ratio in ratios] == pytest.approx(rates / rates.max(), abs=0.005)
    min_ratio = ratios[rates.argmin()]
    assert min_ratio.low < min_ratio.value < min_ratio.high < 1


def test_evaluate_groups_omits_metrics_of_tiny_group():
    group_indices = (np.arange(200) < 3).astype(int)
    groups_by_column = {"region": ProtectedGroups(["mainland", "island"], group_indices)}
    _, tiny_group = evaluate_groups(make_predictions(make_random_vectors(200)), groups_by_column)
    defined_values = {key: value for key, value in tiny_group.to_record().items() if value is not None}
    assert defined_values == {"column": "region", "group": "island", "rows": 3}
