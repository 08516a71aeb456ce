import os

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import autorisk
from autorisk import InputError
from autorisk.registry import ENCODERS
from tests.fixtures.builders import ALL_FIELDS, TINY_OVERRIDES, make_random_events, make_source_config, stack_vectors

pytestmark = pytest.mark.integration


def get_effective_setting(run, key):
    """Return the value that training actually used for a config key. For a task, return whether it was trained."""
    section, name = key.split(".")
    if section == "tasks":
        return str(int(f"train_{name}_loss" in run.summary["curve"][-1]))
    return run.summary[name] if section == "train" else getattr(run.model.settings, name)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        *(("model.encoder", name) for name in ENCODERS.list_names() if name != "none"),
        ("model.attention", "fixed"),
        ("model.fusion", "concat"),
        ("model.pooling", "mean"),
        ("tasks.forecast", "0"),
        ("tasks.supervised", "1"),
        ("tasks.mlm", "0"),
        ("tasks.quick_thought", "0"),
        ("train.precision", "bf16"),
    ],
)
def test_pretrain_applies_setting_on_three_sources(synthetic_config_path, synthetic_run, key, value):
    override = f"{key}={value}"
    run = autorisk.train(synthetic_config_path, synthetic_run.path.with_name(override), [*TINY_OVERRIDES, override])
    embeddings = stack_vectors(run.embed())
    assert run.summary["steps"] == 3
    assert np.isfinite(run.summary["validation_loss"])
    assert np.isfinite(embeddings).all()
    assert get_effective_setting(run, key) == value
    is_default = get_effective_setting(synthetic_run, key) == value
    assert np.allclose(embeddings, stack_vectors(synthetic_run.embed()), rtol=0, atol=1e-5) == is_default


@pytest.mark.parametrize("attention", ["block", "fixed"])
def test_pretrain_supports_4000_event_windows(tmp_path, attention):
    overrides = [f"model.attention={attention}", "model.pooling=mean", "tasks.quick_thought=0"]
    overrides += ["train.max_steps=2", "train.window=4000"]
    run = autorisk.train(make_source_config(make_random_events(4, 4000), time="time"), tmp_path / "run", overrides)
    assert run.model.settings.blocks == 3
    assert run.summary["longest_sequence"] == 4000
    assert run.summary["events_seen"] == 2 * 2 * 4000
    assert np.isfinite(run.summary["validation_loss"])


def test_default_batches_include_long_windows(tmp_path):
    overrides = ["model.hidden=16", "train.max_steps=25", "model.pooling=mean"]
    run = autorisk.train(make_source_config(make_random_events(8, 4200), time="time"), tmp_path / "run", overrides)
    assert run.summary["longest_sequence"] == 4000


@pytest.mark.parametrize(
    ("user_count", "events_per_user", "validation_user_count"), [(1, 1, 0), (2, 1, 0), (30, 1, 2), (5, 2, 2)]
)
def test_pretrain_supports_minimal_data(tmp_path, user_count, events_per_user, validation_user_count):
    config = make_source_config(make_random_events(user_count, events_per_user), ALL_FIELDS, time="time")
    run = autorisk.train(config, tmp_path / "run", TINY_OVERRIDES)
    embeddings = stack_vectors(run.embed())
    assert np.isfinite(embeddings).all()
    assert len(np.unique(embeddings, axis=0)) == user_count
    assert run.summary["validation_users"] == validation_user_count
    assert (run.summary["validation_loss"] is None) == (validation_user_count == 0)


def test_gradient_checkpointing_preserves_embeddings(config_path, tmp_path):
    embeddings = []
    for is_enabled in ("false", "true"):
        overrides = [*TINY_OVERRIDES, "model.dropout=0.1", f"train.gradient_checkpointing={is_enabled}"]
        embeddings.append(stack_vectors(autorisk.train(config_path, tmp_path / is_enabled, overrides).embed()))
    np.testing.assert_allclose(*embeddings, atol=1e-5)


def test_gradient_accumulation_uses_several_batches_per_step(config_path, tmp_path):
    baseline = autorisk.train(config_path, tmp_path / "baseline", [*TINY_OVERRIDES, "train.max_steps=6"]).summary
    accumulated = autorisk.train(config_path, tmp_path / "accumulated", [*TINY_OVERRIDES, "train.accumulate=2"]).summary
    assert accumulated["steps"] == 3
    assert accumulated["events_seen"] == baseline["events_seen"]


def test_pretrain_stops_at_time_limit_and_logs_to_tensorboard(config_path, tmp_path):
    overrides = [*TINY_OVERRIDES, "train.max_steps=null", "train.max_minutes=0.03", "train.keep=last"]
    run = autorisk.train(config_path, tmp_path / "run", overrides)
    assert run.summary["train_seconds"] >= 1.8
    logged = EventAccumulator(str(run.run_directory.log_directory)).Reload().Scalars("validation_loss")[-1]
    assert logged.step == run.summary["steps"]
    assert logged.value == pytest.approx(run.summary["validation_loss"])


def test_train_rejects_occupied_directory(config_path, tmp_path):
    run = autorisk.train(config_path, tmp_path / "run", TINY_OVERRIDES)
    with pytest.raises(InputError, match="finished run"):
        autorisk.train(config_path, tmp_path / "run", TINY_OVERRIDES)
    with pytest.raises(InputError, match="not empty"):
        autorisk.train(config_path, tmp_path, TINY_OVERRIDES)
    assert autorisk.load(tmp_path / "run").fingerprint == run.fingerprint


def test_train_reuses_store_until_file_content_changes(config_path, tmp_path):
    def train_and_get_store_inode(name, *overrides):
        run = autorisk.train(config_path, tmp_path / name, [*TINY_OVERRIDES, *overrides])
        return (run.run_directory.store_directory / "0" / "events.arrow").stat().st_ino

    inode = train_and_get_store_inode("first")
    assert train_and_get_store_inode("second", "model.hidden=16", "train.seed=1") == inode
    original_embeddings = stack_vectors(autorisk.load(tmp_path / "first").embed())

    events_path = tmp_path / "events.csv"
    original_stat = events_path.stat()
    events_path.write_text(events_path.read_text().replace(",a,", ",b,"))
    os.utime(events_path, ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))
    assert train_and_get_store_inode("third") != inode
    assert not np.allclose(stack_vectors(autorisk.load(tmp_path / "first").embed()), original_embeddings, atol=1e-3)


def test_diverged_loss_raises_without_saving_model(config_path, tmp_path):
    with pytest.raises(InputError, match="NaN"):
        autorisk.train(config_path, tmp_path / "run", [*TINY_OVERRIDES, "train.lr=1e30", "train.max_steps=20"])
    assert not (tmp_path / "run" / "model").exists()
