"""One tiny run, whose samples and config are rewritten for each cause of a false verdict."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from sklearn.metrics import roc_auc_score

import autorisk
from autorisk.downstream.labeled_dataset import open_labeled_dataset
from autorisk.downstream.training_features import TrainingFeatures
from autorisk.evaluation.runner import evaluate_target
from autorisk.evaluation.verdict import Outcome
from tests.fixtures.builders import TINY_OVERRIDES, make_source_config

pytestmark = pytest.mark.integration

USER_COUNT = 1200
USER_IDS = np.arange(USER_COUNT)
RNG = np.random.default_rng(0)
# The baseline score encodes SCORE_SIGNAL. The events encode EVENT_SIGNAL and IS_WRITTEN_OFF.
SCORE_SIGNAL, EVENT_SIGNAL, NOISE = RNG.normal(size=(3, USER_COUNT))
IS_BAD = RNG.random(USER_COUNT) < expit(1.5 * SCORE_SIGNAL - 1.5)
IS_WRITTEN_OFF = RNG.random(USER_COUNT) < 0.2
IS_HELD_OUT = USER_IDS % 3 == 0
SCORES = (600 - 70 * SCORE_SIGNAL).round()
LOANS = pd.DataFrame(
    {"user": USER_IDS, "at": np.where(IS_HELD_OUT, "2024-07-01", "2024-05-01"), "y": IS_BAD.astype(int)}
)


@pytest.fixture(scope="module")
def rewrite_run(tmp_path_factory):
    """A function that replaces the run's samples and their settings without retraining, and returns the run."""
    directory = tmp_path_factory.mktemp("verdict")
    loans_path = directory / "loans.csv"
    LOANS.to_csv(loans_path, index=False)
    event_users = np.repeat(USER_IDS, 3)
    events = pd.DataFrame(
        {
            "user": event_users,
            "time": "2024-01-01 10:00",
            "amount": EVENT_SIGNAL[event_users].round(2),
            "status": np.where(IS_WRITTEN_OFF[event_users], "written_off", "active"),
        }
    )
    config = make_source_config(events, {"amount": "amount", "status": "category"}, time="time")
    config["samples"] = {"path": loans_path, "user": "user", "as_of": "at", "targets": ["y"]}
    config["split"] = {"oot_from": "2024-06-01"}
    run = autorisk.train(config, directory / "run", [*TINY_OVERRIDES, "model.hidden=8"])
    stored_config = json.loads(run.run_directory.config_path.read_text())

    def rewrite(loans, split=None, target=None, **sample_keys):
        loans.to_csv(loans_path, index=False)
        sample_keys["targets"] = [stored_config["samples"]["targets"][0] | (target or {})]
        changes = {"samples": stored_config["samples"] | sample_keys, "split": split or stored_config["split"]}
        run.run_directory.config_path.write_text(json.dumps(stored_config | changes))
        return run

    return rewrite


@pytest.fixture
def evaluate_loans(rewrite_run):
    def evaluate(loans, trust=(), **settings):
        with open_labeled_dataset(rewrite_run(loans, **settings)) as labeled:
            return evaluate_target(labeled, TrainingFeatures(labeled), labeled.labels["y"], trusted_patterns=trust)

    return evaluate


def test_baseline_keeps_raw_auc_without_training_values(evaluate_loans):
    result = evaluate_loans(LOANS.assign(score=np.where(IS_HELD_OUT, SCORES, np.nan)), baseline="score")
    expected_auc = roc_auc_score(IS_BAD[IS_HELD_OUT], -SCORES[IS_HELD_OUT])
    assert result.method("baseline").metrics["auc"] == pytest.approx(expected_auc)
    assert result.outcome is not Outcome.LIFT


def test_baseline_ranks_special_codes_by_outcome(evaluate_loans):
    result = evaluate_loans(LOANS.assign(score=np.where(NOISE > 1.2, 9999, SCORES)), baseline="score")
    imputed_scores = np.where(NOISE > 1.2, 600, SCORES)
    imputed_auc = roc_auc_score(IS_BAD[IS_HELD_OUT], -imputed_scores[IS_HELD_OUT])
    assert result.method("baseline").metrics["auc"] > imputed_auc - 0.005
    assert result.outcome is not Outcome.LIFT


def make_loans_with_both_signals():
    return LOANS.assign(y=(2 * SCORE_SIGNAL + EVENT_SIGNAL + NOISE > 1.5).astype(int))


def test_verdict_rejects_lift_below_single_feature(evaluate_loans):
    loans = make_loans_with_both_signals().assign(score=np.where(IS_HELD_OUT, SCORES, np.nan), age=40)
    result = evaluate_loans(loans, features=["age", "score"])
    assert result.method(result.shipped).lifts["auc"].is_gain
    assert result.outcome is Outcome.NO_LIFT
    assert "feature 'score' alone" in result.verdict


@pytest.mark.parametrize("sample_keys", [{"baseline": "score"}, {"features": ["score"]}])
def test_verdict_invalid_after_coverage_drop(evaluate_loans, sample_keys):
    loans = make_loans_with_both_signals().assign(score=np.where(IS_HELD_OUT, np.nan, SCORES))
    result = evaluate_loans(loans, **sample_keys)
    assert result.outcome is Outcome.INVALID
    assert "'score' has a usable value in 0% of the test" in result.verdict


def make_loans_with_redundant_events():
    """The score and the events encode the same signal, so no true lift exists."""
    return LOANS.assign(y=(EVENT_SIGNAL + NOISE > 1).astype(int), score=(600 - 70 * EVENT_SIGNAL).round())


def test_verdict_rejects_lift_from_unscored_rows(evaluate_loans):
    loans = make_loans_with_redundant_events()
    result = evaluate_loans(loans.assign(score=loans.score.where(SCORE_SIGNAL < 0.3)), baseline="score")
    assert result.method(result.shipped).lifts["auc"].is_gain
    assert "no significant uplift where your score has" in result.verdict


def test_verdict_invalid_after_scale_change(evaluate_loans):
    loans = make_loans_with_redundant_events()
    is_rescaled = IS_HELD_OUT & (SCORE_SIGNAL > 0.3)
    loans.loc[is_rescaled, "at"] = "2024-08-01"
    loans.loc[is_rescaled, "score"] = expit(EVENT_SIGNAL[is_rescaled])
    assert "changes its scale" in evaluate_loans(loans, baseline="score").verdict


def test_verdict_names_leaking_field(evaluate_loans):
    loans = LOANS.assign(y=(IS_WRITTEN_OFF ^ (NOISE > 2.5)).astype(int), score=SCORES)
    result = evaluate_loans(loans, baseline="score")
    assert result.outcome is Outcome.INVALID
    assert "'s.status' alone nearly determines" in result.verdict


@pytest.mark.parametrize(("trust", "expected_outcome"), [(["s.status"], Outcome.LIFT), (["s.amount"], Outcome.INVALID)])
def test_trust_waives_leakage_check_for_named_input(evaluate_loans, trust, expected_outcome):
    result = evaluate_loans(LOANS.assign(y=IS_WRITTEN_OFF.astype(int), score=SCORES), trust, baseline="score")
    assert result.outcome is expected_outcome
    assert ("waived for 's.status'" if expected_outcome is Outcome.LIFT else "--trust s.status") in result.verdict


def test_verdict_names_leaking_feature_with_partial_recall(evaluate_loans):
    losses = IS_BAD * (NOISE > -0.5) * np.arange(USER_COUNT)  # A third of the bad loans have no loss.
    result = evaluate_loans(LOANS.assign(score=SCORES, loss=losses), baseline="score", features=["loss"])
    assert result.outcome is Outcome.INVALID
    assert "'loss' alone nearly determines" in result.verdict


def test_verdict_invalid_with_overlapping_users(evaluate_loans):
    panel = pd.concat([LOANS[:200].assign(at=f"2024-0{month}-01") for month in (3, 4, 5, 7)])
    result = evaluate_loans(panel.assign(score=SCORES[:800]), baseline="score")
    assert result.outcome is Outcome.INVALID
    assert "`horizon`" in result.verdict


def test_column_split_excludes_overlapping_groups(evaluate_loans):
    loans = LOANS.assign(test=IS_HELD_OUT, person=np.where(USER_IDS < 600, USER_IDS // 3, USER_IDS))
    result = evaluate_loans(loans, split={"column": "test"}, group="person")
    assert result.predictions.sample_indices.tolist() == list(range(600, USER_COUNT, 3))
    assert "200 held-out rows are not evaluated" in result.notes[0]


def test_make_folds_keeps_group_in_one_fold(rewrite_run):
    groups = USER_IDS // 6
    with open_labeled_dataset(rewrite_run(LOANS.assign(person=groups), group="person")) as labeled:
        training_folds = pd.Series(labeled.make_folds().assignments[~IS_HELD_OUT])
    assert (training_folds.groupby(groups[~IS_HELD_OUT]).nunique() == 1).all()


def test_weights_restore_bad_rate_after_downsampling(evaluate_loans):
    y = (SCORE_SIGNAL + NOISE > 0.6).astype(int)
    loans = LOANS.assign(y=y, weight=4 - 3 * y, score=SCORES)
    result = evaluate_loans(loans, baseline="score", weight="weight")
    selected = result.method(result.shipped)
    test_loans = loans[IS_HELD_OUT]
    true_rate = np.average(test_loans.y, weights=test_loans.weight)
    probabilities = selected.probabilities[:, 1]
    assert test_loans.y.mean() > true_rate + 0.15
    assert np.average(probabilities, weights=test_loans.weight) == pytest.approx(true_rate, abs=0.02)
    expected_brier = np.average((probabilities - test_loans.y) ** 2, weights=test_loans.weight)
    assert selected.metrics["brier"] == pytest.approx(expected_brier)


def test_verdict_attributes_regression_lift_to_sequences(evaluate_loans):
    # The score ranks correctly, but is not linear in the target.
    loans = LOANS.assign(y=1000 + 100 * (SCORE_SIGNAL + EVENT_SIGNAL + NOISE), score=np.exp(SCORES / 70))
    result = evaluate_loans(loans, target={"kind": "number"}, baseline="score")
    assert result.verdict.startswith("Target 'y': significant uplift. The challenger, which `score` uses, has R² ")
    expected_r2 = np.corrcoef(SCORES[IS_HELD_OUT], loans.y[IS_HELD_OUT])[0, 1] ** 2
    assert result.method("baseline").metrics["r2"] == pytest.approx(expected_r2, abs=0.01)
    assert result.gains["The sequences add"].is_gain
    assert not result.gains["The network adds"].is_gain
