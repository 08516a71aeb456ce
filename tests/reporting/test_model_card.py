import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import autorisk
from tests.fixtures.builders import train_labeled_run

pytestmark = pytest.mark.integration

USER_COUNT = 200


@pytest.fixture
def samples():
    return pd.DataFrame(
        {
            "user": [f"u{index}" for index in range(USER_COUNT)],
            "y": np.random.default_rng(0).integers(2, size=USER_COUNT),
            "test": np.arange(USER_COUNT) % 2,
        }
    )


def read_card(run):
    return (run.model_directory / "card.md").read_text("utf-8")


def read_metrics_section(run):
    return read_card(run).split("## Metrics")[1].split("## Limits")[0]


def test_model_card_contains_all_sections_without_paths(samples, tmp_path):
    run = train_labeled_run(tmp_path, samples, USER_COUNT, split={"column": "test"})
    assert "Not evaluated yet" in read_card(run)
    [target] = autorisk.evaluate(run, report=False).targets
    card = " ".join(read_card(run).split())
    data_summary = run.summary["data"]
    first_event_time = data_summary["sources"]["s"]["from"]
    assert first_event_time.startswith("2024-01-01")
    for expected in (
        run.fingerprint,
        data_summary["fingerprints"]["sources"],
        first_event_time,
        "hidden: 32",
        "torch:",
        target.verdict,
        "## Limits",
    ):
        assert expected in card
    assert str(tmp_path) not in card


def test_model_card_omits_metrics_of_stale_scorer(samples, tmp_path):
    partly_labeled = samples.assign(y=samples.y.where(samples.index > 40))
    run = train_labeled_run(tmp_path, partly_labeled, USER_COUNT, split={"column": "test"})
    run.score()
    samples.to_csv(tmp_path / "samples.csv", index=False)
    autorisk.evaluate(run, report=False)
    assert "auc" not in read_metrics_section(run).lower()
    assert "not fitted on what" in read_metrics_section(run)

    is_test = samples.test == 1
    scores = run.score(refit=True).to_pandas()[is_test]
    section = read_metrics_section(run)
    assert f"auc: {round(roc_auc_score(samples.y[is_test], scores.probability), 3)}\n" in section
    assert scores.scorer.iloc[0] in section
    assert "95% interval" not in section  # That verdict was on the replaced scorer.
    autorisk.evaluate(run, report=False)
    assert "95% interval" in " ".join(read_metrics_section(run).split())
