import numpy as np
import pandas as pd
import pytest

import autorisk
from autorisk.config import load_config
from autorisk.data.splits import get_pretraining_label_mask
from autorisk.downstream.labeled_dataset import open_labeled_dataset
from autorisk.errors import InputError
from autorisk.tasks.quick_thought import QuickThought
from autorisk.tasks.supervised import Supervised
from autorisk.training.samplers.window import WindowSampler
from autorisk.training.splits import read_labeled_samples
from tests.fixtures.builders import TINY_OVERRIDES, make_random_events, make_source_config, parse_timestamp
from tests.fixtures.stores import build_test_store
from tests.training.builders import UNTRAINED_OVERRIDES, flip_labels, make_order_config


@pytest.fixture(scope="module")
def samples():
    rng = np.random.default_rng(0)
    user_ids = np.tile([f"u{index}" for index in range(60)], 3)
    as_of = pd.Timestamp("2024-02-01") + pd.to_timedelta(rng.integers(150, size=len(user_ids)), "D")
    return pd.DataFrame({"user": user_ids, "as_of": as_of, "bad": rng.integers(2, size=len(user_ids))})


@pytest.fixture(scope="module")
def config_and_store(samples, tmp_path_factory):
    raw_config = {
        **make_source_config(make_random_events(), time="time"),
        "samples": {"path": samples, "user": "user", "as_of": "as_of", "targets": [{"name": "bad", "horizon": "30d"}]},
        "split": {"oot_from": "2024-06-01"},
        "tasks": {"quick_thought": 1, "supervised": 1},
    }
    return load_config(raw_config), build_test_store(raw_config, tmp_path_factory.mktemp("splits"))


def test_read_labeled_samples_returns_mature_labels_of_reserved_users(samples, config_and_store):
    config, store = config_and_store
    labels = read_labeled_samples(config, store)
    reserved_ids = store.user_ids.filter(get_pretraining_label_mask(store.user_ids)).to_pylist()
    expected = samples[samples.user.isin(reserved_ids) & (samples.as_of <= "2024-05-02")]
    assert 0 < len(reserved_ids) < 60
    assert store.user_ids.take(labels.user_indices).to_pylist() == list(expected.user)
    assert list(labels.cutoff_times) == list(map(parse_timestamp, expected.as_of))
    assert list(labels.class_indices[:, 0]) == list(expected.bad)


def test_labeled_windows_end_before_sample_cutoff(config_and_store):
    config, store = config_and_store
    labels = read_labeled_samples(config, store)
    labels.class_indices = np.arange(len(labels.user_indices))[:, None]  # Each window's label identifies its sample.
    sampler = WindowSampler(store, np.arange(50), config, [QuickThought(8), Supervised(8)], 0, labels)
    labeled_event_count = 0
    for batch_index in range(5):
        batch = sampler[batch_index]
        event_labels = np.repeat(batch.targets["labels"][:, 0].numpy(), batch.length)
        is_labeled = event_labels >= 0
        sample_indices = event_labels[is_labeled]
        known_times = store.sources[0].known[batch.sources[0].row]
        assert (known_times[is_labeled] < labels.cutoff_times[sample_indices]).all()
        assert batch.user.max() < 50
        assert (np.repeat(batch.user.numpy(), batch.length)[is_labeled] == labels.user_indices[sample_indices]).all()
        labeled_event_count += is_labeled.sum()
    assert labeled_event_count > 500


@pytest.mark.integration
def test_supervised_task_uses_only_reserved_labels(tmp_path):
    config = {**make_order_config(tmp_path), "tasks": {"supervised": 1}}
    overrides = [*UNTRAINED_OVERRIDES, "train.max_steps=60", "train.batch_events=1024", "train.lr=0.01"]
    run = autorisk.train(config, tmp_path / "run", overrides)
    losses = [point["train_supervised_loss"] for point in run.summary["curve"][1:]]
    assert losses[-1] < losses[0] - 0.15
    with open_labeled_dataset(run) as labeled:
        flip_labels(run, ~labeled.reserved_mask)
    assert autorisk.train(config, tmp_path / "flipped", overrides).fingerprint == run.fingerprint


@pytest.mark.integration
def test_supervised_task_requires_targets(tmp_path):
    config = make_source_config(make_random_events())
    with pytest.raises(InputError, match=r"tasks\.supervised.*no `samples\.targets`"):
        autorisk.train(config, tmp_path / "run", [*TINY_OVERRIDES, "tasks.supervised=1"])
