import numpy as np
import pandas as pd
import pytest
import torch

import autorisk
from autorisk.batch import TILE_SIZE
from autorisk.tasks.quick_thought import QuickThought
from tests.fixtures.builders import TINY_OVERRIDES, make_random_events, make_source_config
from tests.tasks.builders import build_sampler, train_and_validate

USER_COUNT = 2000
EVENTS_PER_USER = 64
EVENT_COUNT = USER_COUNT * EVENTS_PER_USER


def test_paired_batches_split_between_timestamps_with_fixed_shape(tmp_path):
    rows = make_random_events(events_per_user=300).assign(time=lambda events: events.time.dt.floor("10D"))
    store, sampler = build_sampler(tmp_path, make_source_config(rows, time="time"), [QuickThought(8)])
    for batch_index in range(5):
        batch = sampler[batch_index]
        assert batch.layout.valid.shape == (sampler.tile_count, TILE_SIZE)
        assert batch.layout.valid.float().mean() > 0.85
        times = np.split(store.sources[0].time[batch.sources[0].row], batch.length.cumsum(0)[:-1].numpy())
        assert all(first.max() < second.min() for first, second in zip(times[0::2], times[1::2], strict=True))
        assert torch.equal(batch.user[0::2], batch.user[1::2])


def test_paired_batches_cover_history_beyond_max_events(tmp_path):
    config = make_source_config(make_random_events(2, 3000), time="time")
    store, sampler = build_sampler(tmp_path, config, [QuickThought(8)], "model.max_events=64")
    sampled_rows = torch.cat([sampler[batch_index].sources[0].row for batch_index in range(20)])
    assert len(sampled_rows.unique()) > 0.95 * len(store.sources[0].time)


@pytest.mark.integration
def test_loss_excludes_same_user_negatives(tmp_path):
    run = autorisk.train(make_source_config(make_random_events(1, 500), time="time"), tmp_path / "run", TINY_OVERRIDES)
    assert run.summary["curve"][-1]["train_quick_thought_loss"] == 0


@pytest.mark.integration
def test_quick_thought_and_mlm_losses_decrease_with_signal(tmp_path):
    rng = np.random.default_rng(0)
    preferred_shops = np.repeat(rng.integers(20, size=USER_COUNT), EVENTS_PER_USER)
    rows = pd.DataFrame(
        {
            "user": np.repeat(np.arange(USER_COUNT), EVENTS_PER_USER),
            "shop": np.where(rng.random(EVENT_COUNT) < 0.15, preferred_shops, rng.integers(20, size=EVENT_COUNT)),
            "cycle": np.arange(EVENT_COUNT) % 7,
        }
    )
    fields = {"shop": "category", "cycle": "category"}
    initial = train_and_validate(tmp_path, rows, fields, 0)
    trained = train_and_validate(tmp_path, rows, fields, 120)
    assert trained["mlm_loss"] < initial["mlm_loss"] - 0.4
    assert trained["quick_thought_loss"] < initial["quick_thought_loss"] - 0.3
    assert trained["quick_thought_accuracy"] > 3 * trained["quick_thought_chance"]


@pytest.mark.integration
def test_accuracy_at_chance_with_only_device_id(tmp_path):
    rng = np.random.default_rng(0)
    rows = pd.DataFrame(
        {
            "user": np.repeat(np.arange(USER_COUNT), EVENTS_PER_USER),
            "shop": rng.integers(20, size=EVENT_COUNT),
            "device": np.repeat(rng.integers(50, size=USER_COUNT), EVENTS_PER_USER),
        }
    )
    trained = train_and_validate(tmp_path, rows, {"shop": "category", "device": "category"}, 120)
    assert trained["quick_thought_accuracy"] < trained["quick_thought_chance"] + 0.05
    assert trained["quick_thought_loss"] > -np.log(trained["quick_thought_chance"]) - 0.05
