"""A run directory after a kill or a full disk, and one with unrelated content."""

import json
import os
import resource
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

import autorisk
from autorisk import InputError
from autorisk.artifacts.run_directory import RunDirectory
from autorisk.config import load_config
from autorisk.training.checkpoint import Checkpoint
from tests.fixtures.builders import TINY_OVERRIDES
from tests.fixtures.processes import run_cli

REPOSITORY_ROOT = Path(__file__).parents[2]
MAX_FILE_SIZE_BYTES = 20_000


class SimulatedCrashError(Exception):
    pass


@pytest.mark.integration
def test_train_resumes_to_identical_weights_after_kill(config_path, tmp_path):
    overrides = ["train.max_steps=12", "model.dropout=0.1", "train.checkpoint_seconds=0", "train.device=cpu"]
    command = [sys.executable, "-m", "tests.fixtures.fault_injection", config_path, tmp_path / "runs"]
    process = subprocess.run(
        [*command, *TINY_OVERRIDES, *overrides],
        capture_output=True,
        text=True,
        cwd=REPOSITORY_ROOT,
        env=os.environ | {"OMP_NUM_THREADS": "1"},
    )
    assert "Traceback" not in process.stderr
    assert {"preparing", "checkpoint.pt"} <= set(json.loads(process.stdout))  # the stages at which runs were killed
    runs = [autorisk.load(path) for path in tmp_path.glob("runs/*/run")]
    assert len(runs) == 22
    assert len({(run.fingerprint, run.summary["events_seen"]) for run in runs}) == 1


@pytest.mark.integration
def test_full_disk_reports_error_and_preserves_outputs(config_path, tmp_path, monkeypatch):
    # A causal model would fail earlier, on its cache of event features, and never reach the checkpoint.
    overrides = [*TINY_OVERRIDES, "train.checkpoint_seconds=0", "model.pooling=mean"]
    run_path = tmp_path / "run"
    save_checkpoint = Checkpoint.save

    def save_and_crash(*arguments):
        save_checkpoint(*arguments)
        raise SimulatedCrashError

    def assert_write_fails(output_path, *cli_arguments):
        original_content = output_path.read_bytes()
        limit_file_size = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (MAX_FILE_SIZE_BYTES, MAX_FILE_SIZE_BYTES))
        process = run_cli(*cli_arguments, preexec_fn=limit_file_size)
        assert process.returncode == 2
        assert f"{output_path.name}: File too large" in process.stderr
        assert "Traceback" not in process.stderr
        assert output_path.read_bytes() == original_content
        assert not list(tmp_path.rglob("*.partial"))

    with monkeypatch.context() as patch, pytest.raises(SimulatedCrashError):
        patch.setattr(Checkpoint, "save", save_and_crash)
        autorisk.train(config_path, run_path, overrides)
    assert_write_fails(run_path / "checkpoint.pt", "train", config_path, "--out", run_path, *overrides)

    vectors_path = tmp_path / "vectors.parquet"
    autorisk.embed(autorisk.train(config_path, run_path, overrides), vectors_path)
    assert_write_fails(vectors_path, "embed", run_path, "--out", vectors_path)


def test_claim_for_training_recognizes_run_without_lock_file(config_path, tmp_path):
    run_directory = RunDirectory(tmp_path / "run")
    for _ in range(2):
        with run_directory.claim_for_training(load_config(config_path)) as config:
            assert list(config.sources) == ["s"]
        (run_directory.path / ".lock").unlink(missing_ok=True)


def test_claim_for_training_rejects_unrelated_config_file(config_path, tmp_path):
    run_directory = RunDirectory(tmp_path / "run")
    run_directory.path.mkdir()
    run_directory.config_path.write_text(config_path.read_text())
    with pytest.raises(InputError, match="holds no run"), run_directory.claim_for_training(load_config(config_path)):
        pass
