"""Runs written by released versions, which every later release must open. Never regenerate these fixtures."""

import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import autorisk
from tests.fixtures.builders import stack_vectors

STORED_RUNS = Path(__file__).parents[1] / "fixtures/stored_runs"
TARGETS = {"format_1": "y", "format_2_causal": "default", "format_2_published": "default"}
for_run_and_standalone_model = pytest.mark.parametrize("is_standalone", [False, True], ids=["run", "model_directory"])


def open_stored_run(name, directory, is_standalone):
    """Copy a fixture, and return its run with the config that must be passed to it."""
    shutil.copytree(STORED_RUNS / name, directory)
    if not is_standalone:
        return autorisk.load(directory / "run"), None
    return autorisk.load(shutil.move(directory / "run/model", directory / "moved")), directory / "config.yaml"


@for_run_and_standalone_model
@pytest.mark.parametrize("name", TARGETS)
def test_embed_matches_stored_embeddings(tmp_path, name, is_standalone):
    run, config = open_stored_run(name, tmp_path / "copy", is_standalone)
    pretrained = stack_vectors(pq.read_table(STORED_RUNS / name / "vectors.parquet"))
    finetuned = stack_vectors(pq.read_table(STORED_RUNS / name / "finetuned.parquet"))
    assert np.abs(pretrained - finetuned).max() > 1e-3, "otherwise the fine-tuned weights go unchecked"
    np.testing.assert_allclose(stack_vectors(run.embed(config)), pretrained, atol=1e-5)
    np.testing.assert_allclose(stack_vectors(run.embed(config, target=TARGETS[name])), finetuned, atol=1e-5)


@for_run_and_standalone_model
def test_score_matches_format_1_scores(tmp_path, is_standalone):
    run, config = open_stored_run("format_1", tmp_path / "copy", is_standalone)
    scores = run.score("y", config, method="everything")
    expected = pq.read_table(STORED_RUNS / "format_1/scores.parquet")
    np.testing.assert_allclose(scores["probability"], expected["probability"], atol=1e-5)
    assert scores["scorer"][0] == expected["scorer"][0]


@for_run_and_standalone_model
@pytest.mark.parametrize(
    ("name", "method"),
    [
        ("format_2_causal", "best"),
        ("format_2_causal", "everything"),
        ("format_2_causal", "without_network"),
        ("format_2_published", "everything"),
    ],
)
def test_score_matches_format_2_scores_and_reasons(tmp_path, name, method, is_standalone):
    run, config = open_stored_run(name, tmp_path / "copy", is_standalone)
    scores = run.score("default", config, method=method, reasons=3)
    expected = pq.read_table(STORED_RUNS / name / f"scores_{method}.parquet")
    assert scores.column_names == expected.column_names
    np.testing.assert_allclose(scores["probability"], expected["probability"], atol=1e-5)
    for column in expected.column_names:
        if column.endswith(("_code", "_effect")) or column in ("scorer", "flags"):
            assert scores[column].to_pylist() == pytest.approx(expected[column].to_pylist(), abs=1e-4), column
    sentences = scores.to_pandas().filter(regex=r"reason_\d$").stack().dropna()
    assert len(sentences)
    assert not sentences.str.contains(r"has the word|usual gaps|(?<!100)(?<=\d{3})%").any()


@pytest.mark.integration
def test_evaluate_reuses_format_1_finetuned_model(tmp_path):
    run, _ = open_stored_run("format_1", tmp_path / "copy", is_standalone=False)
    [metadata_path] = tmp_path.glob("copy/run/model/finetuned/*/finetuned.json")
    stored_metadata = json.loads(metadata_path.read_text())
    metrics = autorisk.evaluate(run, report=False).metrics
    assert "finetuned" in [row["method"] for row in metrics]
    assert json.loads(metadata_path.read_text()) == stored_metadata


def test_reasons_state_event_limit_of_stored_scorer(tmp_path):
    run, _ = open_stored_run("format_2_causal", tmp_path / "copy", is_standalone=False)
    transactions = pq.read_table(tmp_path / "copy/transactions.parquet")
    data = {"sources": {"transactions": pa.concat_tables([transactions] * 4)}, "samples": tmp_path / "copy/loans.csv"}
    scores = run.score("default", method="without_network", reasons=1, allow_drift=True, **data).to_pandas()
    scores = scores[scores.reason_1_code.str.contains(".", regex=False, na=False)]
    is_truncated = scores.events >= run.max_events
    assert 0 < is_truncated.mean() < 1
    assert (scores.reason_1.str.endswith(f"only the latest {run.max_events:,} events.") == is_truncated).all()
