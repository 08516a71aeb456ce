"""Data-parallel training with two real processes."""

import copy
import json
import os
import signal
import subprocess
import sys

import pytest
import torch

import autorisk
from autorisk.batch import Codes, Encoded
from autorisk.data.event_store import DiskEventStore
from autorisk.tasks.event_prediction import EventTargets
from autorisk.tasks.mlm import Mlm
from autorisk.tasks.quick_thought import QuickThought
from autorisk.training.checkpoint import Checkpoint
from autorisk.training.samplers.window import WindowSampler
from autorisk.training.splits import split_users
from autorisk.training.trainer import Trainer
from tests.fixtures.builders import TINY_OVERRIDES, make_random_events, make_source_config

pytestmark = pytest.mark.integration

FIELDS = {"kind": "category", "amount": "amount"}
TWO_RANK_OVERRIDES = [*TINY_OVERRIDES, "train.devices=2", "train.precision=fp32", "train.device=cpu"]


def compute_concatenated_loss(network, tasks, first_batch, second_batch):
    """Return the loss of a single process on both batches as one."""
    first = network(first_batch)
    second = network(second_batch)
    [first_targets] = first_batch.targets["mlm"]
    [second_targets] = second_batch.targets["mlm"]
    code_pairs = zip(first_targets.codes, second_targets.codes, strict=True)
    targets = EventTargets(
        torch.cat([first_targets.slots, len(first.events) + second_targets.slots]),
        [Codes(torch.cat([codes.values for codes in pair])) for pair in code_pairs],
        torch.cat([first_targets.loss_mask, second_targets.loss_mask]),
    )
    first_indices, first_lengths = first_batch.targets["quick_thought"]
    second_indices, second_lengths = second_batch.targets["quick_thought"]
    pair_indices = torch.cat([first_indices, len(first_batch.user) + second_indices])
    batch = first_batch._replace(
        user=torch.cat([first_batch.user, second_batch.user]),
        length=torch.cat([first_batch.length, second_batch.length]),
        targets={"mlm": [targets], "quick_thought": (pair_indices, torch.cat([first_lengths, second_lengths]))},
    )
    encoded = Encoded(torch.cat([first.events, second.events]), torch.cat([first.vectors, second.vectors]))
    return sum(task(batch, encoded, network.compute_field_losses)["loss"] for task in tasks.values())


def test_two_rank_gradient_matches_concatenated_batch(tmp_path, monkeypatch):
    captured = {}
    run_step = Trainer._run_step

    def capture_module(trainer, batches):
        captured["module"] = trainer.module
        return run_step(trainer, batches)

    def capture_gradients(*_, **__):
        module = captured["module"]
        captured["gradients"] = [parameter.grad.clone() for parameter in module.parameters()]
        captured["snapshot"] = copy.deepcopy(torch.nn.ModuleList([module.model.network, module.tasks]))

    monkeypatch.setattr(Trainer, "_run_step", capture_module)
    monkeypatch.setattr(torch.nn.utils, "clip_grad_norm_", capture_gradients)
    config = make_source_config(make_random_events(60, 90).sample(3000, random_state=0), FIELDS, time="time")
    run = autorisk.train(config, tmp_path / "run", [*TWO_RANK_OVERRIDES, "train.max_steps=1", "model.pooling=mean"])

    store = DiskEventStore(run.run_directory.store_directory)
    training_users, _ = split_users(store, 0)
    sampler = WindowSampler(
        store, training_users, run.run_directory.read_config(), [Mlm(32), QuickThought(32)], stream=0
    )
    assert run.summary["events_seen"] == sampler[0].length.sum() + sampler[1].length.sum()
    snapshot = captured["snapshot"]
    snapshot.zero_grad()
    compute_concatenated_loss(*snapshot, sampler[0], sampler[1]).backward()
    expected = [parameter.grad for parameter in snapshot.parameters()]
    torch.testing.assert_close(captured["gradients"], expected, atol=1e-5, rtol=1e-4)


def get_process_state():
    return dict(os.environ), torch.get_num_threads(), signal.getsignal(signal.SIGINT)


def test_two_rank_resume_matches_uninterrupted_run(tmp_path, monkeypatch, caplog):
    config = make_source_config(make_random_events(), FIELDS, time="time")
    overrides = [*TWO_RANK_OVERRIDES, "train.max_steps=4", "train.accumulate=2", "train.checkpoint_seconds=0"]
    save = Checkpoint.save

    def save_and_fail(*arguments):
        save(*arguments)
        raise InterruptedError

    initial_state = get_process_state()
    with monkeypatch.context() as patch, pytest.raises(InterruptedError):
        patch.setattr(Checkpoint, "save", save_and_fail)
        autorisk.train(config, tmp_path / "run", overrides)
    assert get_process_state() == initial_state
    with caplog.at_level("INFO", "autorisk"):
        resumed = autorisk.train(config, tmp_path / "run", overrides)
    assert get_process_state() == initial_state
    assert "Resuming after step 1" in caplog.text
    assert resumed.fingerprint == autorisk.train(config, tmp_path / "uninterrupted", overrides).fingerprint


def test_torchrun_with_uneven_files_and_time_limit(tmp_path):
    events = make_random_events(101).sample(2500, random_state=0)
    for index, partition in enumerate([events[:10], events[10:2000], events[2000:]]):
        partition.to_csv(tmp_path / f"events{index}.csv", index=False)
    (tmp_path / "config.yaml").write_text(json.dumps(make_source_config("events*.csv", FIELDS, time="time")))
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    command += ["-m", "autorisk", "train", "config.yaml", "--out", "run"]
    command += [*TINY_OVERRIDES, "train.max_steps=null", "train.max_minutes=0.05"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)

    assert result.returncode == 0, result.stderr
    run = autorisk.load(tmp_path / "run")
    assert result.stderr.count("Prepared") == 1
    assert len(list(run.run_directory.log_directory.glob("events*"))) == 1
    assert run.summary["ranks"] == 2
    assert len(run.embed()) == 101
