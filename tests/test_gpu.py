"""CUDA against the CPU. Without a GPU these tests are skipped; test_static_shapes.py has the checks that need none."""

import os
import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch

import autorisk
from autorisk.training.checkpoint import Checkpoint
from tests.fixtures.builders import TINY_OVERRIDES, make_random_events, make_source_config, stack_vectors
from tests.fixtures.processes import run_cli

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.integration,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
]
STORED_RUNS = Path(__file__).parent / "fixtures/stored_runs"
TRAINING_OVERRIDES = [*TINY_OVERRIDES, "train.max_steps=20", "train.precision=fp32", "train.keep=last"]


def get_training_losses(run):
    return [point["train_loss"] for point in run.summary["curve"][1:]]


@pytest.mark.parametrize(
    "overrides",
    [
        ["model.readout_dropout=0"],
        ["model.readout_dropout=0", "model.attention=fixed"],
        ["model.readout_dropout=0", "train.accumulate=2", "tasks.next_event=1"],
        ["model.pooling=mean"],
        ["model.encoder=bert", "model.dropout=0"],
    ],
    ids=" ".join,
)
def test_train_matches_cpu(tmp_path, overrides):
    # Without dropout and text, no random number is drawn on the device.
    config = make_source_config(make_random_events(200), {"kind": "category", "amount": "amount"}, time="time")
    cpu_run, cuda_run = (
        autorisk.train(config, tmp_path / device, [*TRAINING_OVERRIDES, *overrides, f"train.device={device}"])
        for device in ("cpu", "cuda")
    )
    assert cuda_run.summary["device"] == "cuda"
    assert cuda_run.summary["cuda_graph"] == ("model.encoder=bert" not in overrides)
    np.testing.assert_allclose(get_training_losses(cuda_run), get_training_losses(cpu_run), rtol=2e-3)


def test_resumed_train_matches_uninterrupted(tmp_path, synthetic_config_path, monkeypatch):
    overrides = [*TRAINING_OVERRIDES, "train.checkpoint_seconds=0"]
    expected = autorisk.train(synthetic_config_path, tmp_path / "uninterrupted", overrides)
    save = Checkpoint.save

    def save_and_interrupt(checkpoint, trainer, runtime):
        save(checkpoint, trainer, runtime)
        if trainer.stopping.state.step_count == 7:
            raise KeyboardInterrupt

    monkeypatch.setattr(Checkpoint, "save", save_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        autorisk.train(synthetic_config_path, tmp_path / "resumed", overrides)
    resumed = autorisk.train(synthetic_config_path, tmp_path / "resumed", overrides)
    assert resumed.summary["cuda_graph"]
    np.testing.assert_allclose(get_training_losses(resumed), get_training_losses(expected), rtol=1e-3)


@pytest.mark.parametrize("name", ["format_2_causal", "format_2_published"])
def test_embed_and_score_match_stored_cpu_results(tmp_path, name):
    run = autorisk.load(shutil.copytree(STORED_RUNS / name, tmp_path / name) / "run")
    assert run.model.device.type == "cuda"
    expected_embeddings = stack_vectors(pq.read_table(STORED_RUNS / name / "vectors.parquet"))
    np.testing.assert_allclose(stack_vectors(run.embed()), expected_embeddings, atol=1e-4)
    expected_scores = pq.read_table(STORED_RUNS / name / "scores_everything.parquet")
    np.testing.assert_allclose(run.score(method="everything")["probability"], expected_scores["probability"], atol=1e-4)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_finetuned_cuda_model_scores_identically_on_cpu(tmp_path, synthetic_config_path, precision):
    run = autorisk.train(synthetic_config_path, tmp_path / "run", [*TINY_OVERRIDES, f"train.precision={precision}"])
    assert autorisk.finetune(run, max_steps=5)["steps"] == 5
    cuda_scores = autorisk.load(run.path).score(method="finetuned")
    arguments = ["score", run.path, "--method", "finetuned", "--out", tmp_path / "scores.parquet"]
    result = run_cli(*arguments, env={**os.environ, "CUDA_VISIBLE_DEVICES": ""})
    assert result.returncode == 0, result.stderr
    cpu_scores = pq.read_table(tmp_path / "scores.parquet")
    np.testing.assert_allclose(cuda_scores["probability"], cpu_scores["probability"], atol=1e-4)
