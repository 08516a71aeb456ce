import numpy as np
import pytest

from autorisk.config import load_config
from autorisk.model.settings import resolve_model_settings
from autorisk.tasks.mlm import Mlm
from autorisk.tasks.quick_thought import QuickThought
from autorisk.training.initialization import fit_temporal_featurizer
from autorisk.training.samplers.causal import CausalSampler
from autorisk.training.samplers.window import select_first_fit
from autorisk.training.splits import compute_seen_until
from tests.fixtures.builders import make_random_events, make_source_config
from tests.fixtures.stores import build_test_store


def create_sampler(directory, user_count, events_per_user, tasks):
    config = load_config(make_source_config(make_random_events(user_count, events_per_user), time="time"))
    config.train.device = "cpu"
    store = build_test_store(config, directory)
    user_indices = np.arange(user_count)
    featurizer = fit_temporal_featurizer(store, user_indices[:50], resolve_model_settings(config))
    seen_until, _ = compute_seen_until(config, store)
    return CausalSampler(store, user_indices, config, tasks, 0, None, featurizer, seen_until)


def test_causal_epoch_samples_each_event_once(tmp_path):
    sampler = create_sampler(tmp_path, 900, 20, [Mlm(8), QuickThought(8)])
    assert sampler.batches_per_epoch > 5
    epochs = [
        np.concatenate([sampler[first + index].sources[0].row for index in range(sampler.batches_per_epoch)])
        for first in (0, sampler.batches_per_epoch)
    ]
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(900 * 20))
    assert (epochs[0] != epochs[1]).any()


@pytest.mark.parametrize(("events_per_user", "expected_cutoffs_per_user"), [(5, 1), (48, 3), (300, 8)])
def test_causal_cutoffs_proportional_to_events(tmp_path, events_per_user, expected_cutoffs_per_user):
    task = Mlm(8)
    task.cut_offs = 8
    batch = create_sampler(tmp_path, 100, events_per_user, [task])[0]
    assert len(batch.cut_offs.time) / len(batch.user) == pytest.approx(expected_cutoffs_per_user, rel=0.05)


@pytest.mark.parametrize("supports_unpaired_sequences", [True, False])
def test_causal_pairs_split_one_history(tmp_path, supports_unpaired_sequences):
    task = QuickThought(8)
    task.supports_unpaired_sequences = supports_unpaired_sequences
    batch = create_sampler(tmp_path, 400, 6, [task])[0]
    paired_count = 2 * batch.pair_count
    assert (paired_count < len(batch.user)) == supports_unpaired_sequences
    assert batch.user[0:paired_count:2].equal(batch.user[1:paired_count:2])
    assert (batch.length[:paired_count].view(-1, 2).sum(1) == 6).all()
    assert (batch.length[paired_count:] == 6).all()


def test_select_first_fit_skips_oversized_items():
    assert select_first_fit(np.array([4, 7, 5, 2, 1]), 10).tolist() == [True, False, True, False, True]
