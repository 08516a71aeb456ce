import signal
import subprocess
import sys
import time

import pytest
import torch

import autorisk
from autorisk import InputError
from autorisk.training.checkpoint import CHECKPOINT_FORMAT_VERSION, Checkpoint
from autorisk.training.runtime import Runtime
from autorisk.training.stopping import StoppingCriteria, TrainState
from tests.fixtures.builders import TINY_OVERRIDES


def start_training_until_checkpoint(config_path, run_path, overrides):
    command = [sys.executable, "-m", "autorisk", "train", config_path, "--out", run_path, *overrides]
    process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
    while not (run_path / "checkpoint.pt").exists():
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.01)
    return process


@pytest.mark.integration
@pytest.mark.parametrize("stop_signal", [signal.SIGKILL, signal.SIGINT])
def test_resume_after_signal_matches_uninterrupted_run(config_path, tmp_path, stop_signal, caplog):
    overrides = [*TINY_OVERRIDES, "train.max_steps=40", "train.accumulate=2", "model.dropout=0.1"]
    overrides += ["train.checkpoint_seconds=0"]
    process = start_training_until_checkpoint(config_path, tmp_path / "run", overrides)
    with pytest.raises(InputError, match="another command"):
        autorisk.train(config_path, tmp_path / "run", overrides)
    process.send_signal(stop_signal)
    _, stderr = process.communicate()
    assert "Traceback" not in stderr
    assert process.returncode != 0

    with pytest.raises(InputError, match=r"unfinished run with another `model\.hidden`"):
        autorisk.train(config_path, tmp_path / "run", [*overrides, "model.hidden=64"])
    with caplog.at_level("INFO", "autorisk"):
        resumed = autorisk.train(config_path, tmp_path / "run", overrides)
    uninterrupted = autorisk.train(config_path, tmp_path / "uninterrupted", overrides)
    assert "Resuming" in caplog.text
    assert resumed.fingerprint == uninterrupted.fingerprint
    assert resumed.summary["events_seen"] == uninterrupted.summary["events_seen"]


def test_restore_migrates_format_1(tmp_path):
    weights = {
        "model.centre": torch.ones(2),
        "model.network.bias": torch.ones(1),
        "tasks.forecast.spread": torch.ones(3),
    }
    content = {
        "data": {"sources": "digest"},
        "weights": weights,
        "optimizer": {},
        "scaler": {},
        "progress": {"steps": 4, "events_seen": 90, "longest_sequence": 7, "earlier_seconds": 1.5, "curve": []},
        "runtime": {"device": "cpu", "precision": "fp32", "compiled": False},
        "best": {"step": 2, "validation_loss": 0.5, "weights": weights},
    }
    torch.save(content, tmp_path / "checkpoint.pt")
    model = torch.nn.ModuleDict({"network": torch.nn.ParameterDict({"bias": torch.zeros(1)})})
    model.register_buffer("output_mean", torch.zeros(2))
    tasks = torch.nn.ModuleDict({"forecast": torch.nn.ParameterDict({"target_std": torch.zeros(3)})})
    module = torch.nn.ModuleDict({"model": model, "tasks": tasks})
    checkpoint = Checkpoint(tmp_path / "checkpoint.pt", {"sources": "digest"})
    stopping = StoppingCriteria(10, None)

    assert checkpoint.restore(module, stopping) == Runtime("cpu", "fp32", is_compiled=False)
    assert stopping.state == TrainState(step_count=4, event_count=90, max_sequence_length=7, previous_seconds=1.5)
    assert all((tensor == 1).all() for tensor in module.state_dict().values())
    assert checkpoint.best.weights.keys() == module.state_dict().keys()


@pytest.mark.parametrize(
    ("content", "message"),
    [({"format_version": CHECKPOINT_FORMAT_VERSION + 1}, "upgrade autorisk"), ([1, 2], "is not a checkpoint")],
)
def test_restore_rejects_unsupported_content(tmp_path, content, message):
    torch.save(content, tmp_path / "checkpoint.pt")
    with pytest.raises(InputError, match=message):
        Checkpoint(tmp_path / "checkpoint.pt", {}).restore(torch.nn.Identity(), StoppingCriteria(10, None))
