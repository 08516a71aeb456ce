"""End-to-end tests of `evaluate`."""

import json

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import autorisk
from autorisk import InputError
from tests.fixtures.builders import make_random_events, train_labeled_run
from tests.fixtures.processes import run_cli

pytestmark = pytest.mark.integration


def get_aucs(target):
    return {result.method: result.metrics["auc"] for result in target.methods}


def make_alternating_labels(user_count=60):
    return pd.DataFrame({"user": [f"u{index}" for index in range(user_count)], "y": np.arange(user_count) % 2})


@pytest.fixture(scope="module")
def run_with_signal(tmp_path_factory):
    """A fine-tuned run with two targets: `default`, which the events predict, and a shuffled copy of it."""
    directory = tmp_path_factory.mktemp("signal")
    config_path = autorisk.synth(directory / "data", users=2500)
    loans = pd.read_csv(directory / "data/loans.csv")
    loans["shuffled"] = np.random.default_rng(0).permutation(loans.default)
    loans.to_csv(directory / "data/loans.csv", index=False)
    overrides = ["model.hidden=32", "model.blocks=1", "train.max_steps=150", "samples.targets=[default, shuffled]"]
    run = autorisk.train(config_path, directory / "run", overrides)
    autorisk.finetune(run, max_steps=4)
    return run


@pytest.fixture(scope="module")
def evaluation(run_with_signal):
    return autorisk.evaluate(run_with_signal, report=False)


def test_evaluate_detects_injected_signal(run_with_signal, evaluation):
    assert evaluation.verdict.startswith("Target 'default': significant uplift.")
    assert evaluation.targets[0].reference == "baseline"
    assert evaluation.targets[0].gains["The sequences add"].is_gain
    assert evaluation.is_synthetic

    records = json.loads((run_with_signal.path / "metrics.json").read_text())
    test_loans = pd.read_csv(run_with_signal.path.parent / "data/loans.csv").query("applied_at >= '2024-09-01'")
    baseline = records[0]
    assert baseline.items() >= {"target": "default", "method": "baseline", "split": "oot"}.items()
    assert baseline["rows"] == len(test_loans)
    assert baseline["auc"] == pytest.approx(roc_auc_score(test_loans.default, test_loans.current_score))
    [best] = [record for record in records if (record["target"], record["method"]) == ("default", "best")]
    assert f"uses, has AUC {best['auc']:.3f}, against {baseline['auc']:.3f}" in evaluation.verdict


def test_evaluate_gives_chance_auc_on_shuffled_labels(evaluation):
    shuffled_target = evaluation.targets[1]
    aucs = get_aucs(shuffled_target)
    assert {"finetuned", "today+vectors+finetuned", "everything"} <= aucs.keys()
    assert aucs == pytest.approx(dict.fromkeys(aucs, 0.5), abs=0.09)
    assert shuffled_target.outcome != "lift"


def test_score_matches_evaluated_predictions(run_with_signal, evaluation):
    target = evaluation.targets[0]
    scores = run_with_signal.score("default").to_pandas()
    assert set(scores.method) == {target.shipped}
    test_probabilities = scores.probability[target.predictions.sample_indices]
    np.testing.assert_allclose(test_probabilities, target.method(target.shipped).probabilities[:, 1], atol=1e-4)


def test_cross_validation_prevents_leakage_between_user_samples(tmp_path):
    """Each user has a random label and four nearly equal samples, so a leak between folds would raise the AUC."""
    users = make_alternating_labels(300).assign(y=np.random.default_rng(1).integers(2, size=300))
    samples = pd.concat([users.assign(at=f"2024-08-0{day}") for day in range(1, 5)])
    run = train_labeled_run(tmp_path, samples, user_count=300, as_of="at")
    autorisk.finetune(run, max_steps=3)
    evaluation = autorisk.evaluate(run, report=False)
    [target] = evaluation.targets
    assert evaluation.split == "cv"
    assert target.predictions.is_returning.sum() == 900
    for result in target.methods:
        assert result.metrics["auc"] == pytest.approx(0.5, abs=0.1)
        # The AUC is of the pooled predictions, like the curves in the report, and not a mean over folds.
        assert result.metrics["auc"] == pytest.approx(roc_auc_score(samples.y, result.probabilities[:, 1]))


def test_evaluate_cli_handles_multiclass_target(tmp_path):
    mean_amounts = make_random_events(90).groupby("user").amount.mean()
    labels = pd.qcut(mean_amounts, 3, labels=["low", "mid", "high"]).astype(str)
    samples = labels.rename("y").reset_index().assign(test=np.arange(90) % 3 == 0)
    run = train_labeled_run(tmp_path, samples, user_count=90, split={"column": "test"})
    process = run_cli("evaluate", run.path, "--no-report")
    assert process.returncode == 0, process.stderr
    assert process.stdout.startswith("Target 'y': ")
    records = json.loads((run.path / "metrics.json").read_text())
    [record] = [record for record in records if record["method"] == "aggregates"]
    assert record["auc"] > 0.85
    assert set(record["by_class"]) == {"low", "mid", "high"}
    scores = run.score(method="aggregates").to_pandas()
    np.testing.assert_allclose(scores[["probability_low", "probability_mid", "probability_high"]].sum(axis=1), 1)


def make_dated_samples():
    return make_alternating_labels().assign(at=np.where(np.arange(60) < 40, "2024-05-01", "2024-07-01"))


@pytest.fixture(scope="module")
def out_of_time_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("out_of_time")
    return train_labeled_run(directory, make_dated_samples(), as_of="at", split={"oot_from": "2024-06-01"})


@pytest.mark.parametrize(
    ("modify_samples", "message"),
    [
        (lambda samples: samples.assign(y=0), "'y': has only one class, '0', before the split"),
        (
            lambda samples: samples.assign(y=samples.index.isin([0, 1, 50])),
            r"too few labels before the split \(38 users of '0', 2 ",
        ),
        (lambda samples: samples.assign(y=samples.y.where(samples.index < 40)), "no labels in the held-out period"),
        (
            lambda samples: samples.assign(y=samples.y.where(samples.index < 40, 0)),
            "only one class, '0', in the held-out period",
        ),
        (lambda samples: samples[:40], "out-of-time period from 2024-06-01 is empty.* last `as_of` is 2024-05-01"),
    ],
)
def test_evaluate_rejects_insufficient_labels(out_of_time_run, modify_samples, message):
    modify_samples(make_dated_samples()).to_csv(out_of_time_run.path.parent / "samples.csv", index=False)
    with pytest.raises(InputError, match=message):
        autorisk.evaluate(out_of_time_run)
    assert not (out_of_time_run.path / "metrics.json").exists()


def test_evaluate_rejects_cutoffs_before_pretraining_events(tmp_path):
    samples = make_alternating_labels().assign(at="2024-06-01")
    run = train_labeled_run(tmp_path, samples, as_of="at")
    samples.assign(at="2024-03-01").to_csv(tmp_path / "samples.csv", index=False)
    with pytest.raises(InputError, match="changed since training, which saw events of user 'u0'"):
        autorisk.evaluate(run)


def test_evaluate_without_report_renames_stale_report(tmp_path):
    run = train_labeled_run(tmp_path, make_dated_samples(), as_of="at", split={"oot_from": "2024-06-01"})
    autorisk.evaluate(run, report=False)
    report_path = run.path / "report.html"
    report_path.write_text("previous report")
    autorisk.evaluate(run, report=False)
    assert report_path.read_text() == "previous report"

    (run.path / "metrics.json").write_text("[]")
    autorisk.evaluate(run, report=False)
    assert not report_path.exists()
    assert report_path.with_stem("earlier_report").read_text() == "previous report"
