"""`score` from end to end: fitting, saving, loading and applying a scorer."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import autorisk
from autorisk import InputError
from autorisk.downstream.scorer_lifecycle import load_or_fit_scorer
from autorisk.scoring.repository import ScorerRepository
from tests.fixtures.builders import TINY_OVERRIDES
from tests.fixtures.processes import run_cli

pytestmark = pytest.mark.integration


@pytest.fixture(scope="module")
def scored_run(synthetic_config_path, tmp_path_factory):
    """A run with its own copy of the data. The fixture `scores` saves its scorer."""
    directory = tmp_path_factory.mktemp("scored")
    shutil.copytree(synthetic_config_path.parent, directory / "data")
    return autorisk.train(directory / "data/config.yaml", directory / "run", TINY_OVERRIDES)


@pytest.fixture(scope="module", autouse=True)
def scores(scored_run):
    """The result of the first `score`, which fits the scorer."""
    return scored_run.score().to_pandas()


@pytest.fixture(scope="module")
def loans(synthetic_config_path):
    return pd.read_csv(synthetic_config_path.parent / "loans.csv")


def test_score_fits_missing_scorer(scored_run, loans, scores):
    assert list(scores.id) == list(loans.loan_id)
    assert list(scores.trained_on) == list(loans.applied_at < "2024-09-01")
    assert set(scores.fingerprint) == {scored_run.fingerprint}
    default_rate = loans.default[scores.trained_on].mean()
    assert scores.probability[scores.trained_on].mean() == pytest.approx(default_rate, abs=0.04)
    suffixes = {path.suffix for path in scored_run.model_directory.rglob("*") if path.is_file()}
    assert suffixes == {".json", ".safetensors", ".md"}


def test_refit_ignores_held_out_rows(scored_run, loans, scores):
    loans_path = scored_run.path.parent / "data/loans.csv"
    modified_loans = loans.assign(
        default=loans.default.where(scores.trained_on, 1 - loans.default),
        income=loans.income.where(scores.trained_on, 0),
    )
    try:
        modified_loans.to_csv(loans_path, index=False)
        refitted_scores = scored_run.score(refit=True, allow_drift=True).to_pandas()
    finally:
        loans.to_csv(loans_path, index=False)
    assert set(refitted_scores.scorer) == set(scores.scorer)


def test_score_warns_on_changed_labels(scored_run, loans, scores, caplog):
    loans_path = scored_run.path.parent / "data/loans.csv"
    try:
        loans.assign(default=1 - loans.default).to_csv(loans_path, index=False)
        np.testing.assert_allclose(scored_run.score()["probability"], scores.probability)
    finally:
        loans.to_csv(loans_path, index=False)
    assert "labels have changed" in caplog.text


def test_model_directory_scores_unlabeled_samples(scored_run, loans, scores, synthetic_config_path, tmp_path):
    model_directory = shutil.copytree(scored_run.model_directory, tmp_path / "model")
    new_loans = loans[~scores.trained_on].drop(columns=["default", "gender"])[:3]
    samples_path = tmp_path / "new.csv"
    new_loans.assign(loan_id=["=cmd()", "-5", "@a"]).to_csv(samples_path, index=False)
    output_path = tmp_path / "scores.csv"
    options = [
        "--target",
        "default",
        "--config",
        synthetic_config_path,
        "--samples",
        samples_path,
        "--out",
        output_path,
    ]
    process = run_cli("score", model_directory, *options)
    assert process.returncode == 0, process.stderr
    output = pd.read_csv(output_path)
    assert list(output.id) == ["'=cmd()", "-5", "'@a"]
    assert not output.trained_on.any()
    np.testing.assert_allclose(output.probability, scores.probability[new_loans.index], atol=1e-4)


def test_score_requires_only_method_inputs(scored_run, loans):
    keys = loans[["loan_id", "account_id", "applied_at"]].assign(account_id=[-1, *loans.account_id[1:]])
    forest_scores = scored_run.score(samples=keys, method="vectors_forest").to_pandas()
    assert set(forest_scores.method) == {"vectors_forest"}
    assert forest_scores.events[0] == 0
    assert forest_scores.probability.notna().all()
    with pytest.raises(InputError, match="has no column 'current_score'"):
        scored_run.score(samples=keys, method="baseline")


@pytest.mark.parametrize(
    ("method", "message"),
    [("tf-idf", "no 'tf-idf'; did you mean 'tfidf'"), ("finetuned", "run `autorisk finetune` first")],
)
def test_score_rejects_unavailable_method(scored_run, method, message):
    with pytest.raises(InputError, match=message):
        scored_run.score(method=method)


def test_score_rejects_incompatible_scorer(scored_run, synthetic_config_path, tmp_path):
    other_run = autorisk.train(synthetic_config_path, tmp_path / "other", [*TINY_OVERRIDES, "train.seed=1"])
    shutil.copytree(scored_run.model_directory / "scorers", other_run.model_directory / "scorers")
    message = f"vectors of model {scored_run.fingerprint}, and this is model {other_run.fingerprint}"
    with pytest.raises(InputError, match=message):
        other_run.score()
    for path in other_run.model_directory.glob("scorers/*/scorer.json"):
        path.write_text(json.dumps({"format": 99}))
    with pytest.raises(InputError, match="format 99"):
        other_run.score()


def test_score_rejects_modified_metadata(scored_run, synthetic_config_path, tmp_path):
    model_directory = shutil.copytree(scored_run.model_directory, tmp_path / "model")
    for path in model_directory.glob("scorers/*/scorer.json"):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"classes": ["1", "0"]}))
    with pytest.raises(InputError, match="do not match their fingerprint"):
        autorisk.load(model_directory).score(config=synthetic_config_path)


def test_refit_replaces_scorer_atomically(scored_run, scores, monkeypatch):
    """A complete scorer, with its training keys, must be readable after each rename."""
    repository = ScorerRepository(scored_run, None, "baseline")
    fingerprint = load_or_fit_scorer(repository).metadata.fingerprint
    observed_states = []

    def instrument_rename(rename):
        def rename_and_observe(path, target):
            result = rename(path, target)
            observed_states.append((repository.load().metadata.fingerprint, len(repository.read_training_keys())))
            return result

        return rename_and_observe

    for name in ("rename", "replace"):
        monkeypatch.setattr(Path, name, instrument_rename(getattr(Path, name)))
    scored_run.score(method="baseline", refit=True)
    assert len(observed_states) >= 3
    assert set(observed_states) == {(fingerprint, scores.trained_on.sum())}


def test_scorer_retains_finetuned_model_copy(scored_run, synthetic_config_path, tmp_path):
    run = autorisk.load(shutil.copytree(scored_run.path, tmp_path / "run"))
    autorisk.finetune(run, max_steps=1)
    expected = run.score(method="finetuned")
    shutil.rmtree(run.model_directory / "finetuned")
    actual = autorisk.load(run.model_directory).score(config=synthetic_config_path, method="finetuned")
    assert actual.select(["probability", "scorer"]).equals(expected.select(["probability", "scorer"]))


def test_score_as_of_excludes_future_samples(scored_run, loans):
    dated_scores = scored_run.score(as_of="2024-08-01").to_pandas()
    granted_loans = loans[loans.applied_at <= "2024-08-01"]
    assert 0 < len(granted_loans) < len(loans)
    assert list(dated_scores.id) == list(granted_loans.loan_id)
    undated_scores = scored_run.score(samples=granted_loans.drop(columns="applied_at"), as_of="2024-08-01")
    np.testing.assert_allclose(dated_scores.probability, undated_scores["probability"], atol=1e-6)
    with pytest.raises(InputError, match="none existed yet"):
        scored_run.score(as_of="2020-01-01")


def test_score_rejects_input_path_as_output(scored_run):
    with pytest.raises(InputError, match="is one of the input files"):
        autorisk.score(scored_run, "default", scored_run.path.parent / "data/loans.csv")
