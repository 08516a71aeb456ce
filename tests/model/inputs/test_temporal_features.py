"""The inputs of a causal model: the event features, the cut-offs, and the forecast targets."""

import numpy as np
import pandas as pd
import pytest
import torch

import autorisk
from autorisk.clock import MICROSECONDS_PER_DAY
from autorisk.config import load_config
from autorisk.data.dataset import DataSelection
from autorisk.data.event_store import DiskEventStore
from autorisk.data.point_in_time import CutoffTimes, gather_sample_sequences
from autorisk.model.inputs.event_features import Novelty
from autorisk.model.inputs.feature_cache import open_feature_cache
from autorisk.model.settings import resolve_tasks
from autorisk.training.pretrain_module import PretrainModule
from autorisk.training.samplers.causal import CausalSampler
from autorisk.training.splits import compute_seen_until
from tests.fixtures.builders import TINY_OVERRIDES, make_random_events, make_source_config, parse_timestamp

pytestmark = pytest.mark.integration

FIELDS = {"kind": "category", "amount": "amount", "payee": {"kind": "category", "personal": True}}


@pytest.fixture(scope="module")
def rows():
    rng = np.random.default_rng(0)
    events = make_random_events(60, 80)
    events = events.assign(
        # The only clock time that is exact although all events share it is the last minute of a day.
        time=events.time.dt.floor("2D") + pd.Timedelta("23h59min"),
        amount=events.amount.where(rng.random(len(events)) > 0.1) + 100 * (events.kind == "a"),
        payee=events.user + "-" + rng.integers(30, size=len(events)).astype(str),
    )
    return events.sort_values(["user", "time"], kind="stable", ignore_index=True)


@pytest.fixture(scope="module", params=["block", "fixed"])
def run(rows, request, tmp_path_factory):
    overrides = [*TINY_OVERRIDES, f"model.attention={request.param}", "model.blocks=2", "train.precision=fp32"]
    config = make_source_config(rows, FIELDS, time="time")
    return autorisk.train(config, tmp_path_factory.mktemp("causal") / "run", overrides)


def sample_training_batch(run, *overrides):
    config = load_config(run.read_table_config(), overrides)
    store = DiskEventStore(run.run_directory.store_directory)
    module = PretrainModule(run.model, resolve_tasks(config), [])
    tasks = list(module.tasks.values())
    user_indices = np.arange(len(store.user_ids))
    seen_until, _ = compute_seen_until(config, store)
    featurizer = run.model.temporal_featurizer
    with open_feature_cache(store, featurizer) as feature_cache:
        sampler = CausalSampler(store, user_indices, config, tasks, 0, None, featurizer, seen_until, feature_cache)
        return store, module.add_device_features(sampler[0])


@torch.no_grad()
def test_training_cutoff_vectors_match_inference(run):
    store, batch = sample_training_batch(run, "tasks.mlm=0", "tasks.quick_thought=0")
    user_indices = batch.user[batch.cut_offs.sequence_index].numpy()
    cutoff_times = batch.cut_offs.time.numpy()
    assert len(cutoff_times) > 3 * len(batch.user)

    inference_batch = run.model.collate(store, gather_sample_sequences(store, user_indices, cutoff_times, 256))
    expected = run.model.network(inference_batch).vectors
    torch.testing.assert_close(run.model.network(batch).at_cut_offs, expected, atol=1e-4, rtol=0)

    last_rows = inference_batch.sources[0].row[inference_batch.length.cumsum(0) - 1].numpy()
    recencies = cutoff_times - store.sources[0].time[last_rows]
    assert (recencies == 1).any()
    assert (recencies > 2 * MICROSECONDS_PER_DAY).any()


@torch.no_grad()
def test_cutoff_vector_independent_of_future_events(run, rows):
    cutoff = pd.Timestamp("2024-05-01")
    cutoff_time = parse_timestamp(cutoff)

    def compute_vectors(events):
        """Return each user's vector at `cutoff`, followed by the user's vector after the last event."""
        with run.open_dataset(DataSelection(sources={"s": events})) as dataset:
            sequences = next(dataset.iter_sequences(256))
            starts, ends = sequences.timeline_bounds
            splits = starts + np.bincount(sequences.sequence_indices, sequences.times < cutoff_time).astype(int)
            cutoffs = CutoffTimes(
                np.arange(len(ends)).repeat(2),
                np.stack([np.full(len(ends), cutoff_time), sequences.reference_times], axis=1).ravel(),
                np.stack([splits, ends], axis=1).ravel(),
            )
            batch = run.model.temporal_featurizer.collate(dataset.store, sequences, None, cutoffs=cutoffs)
            return run.model.network(batch).at_cut_offs

    is_future = rows.time >= cutoff
    original = compute_vectors(rows)
    modified = compute_vectors(rows.assign(kind=rows.kind.mask(is_future, "b"), amount=rows.amount.mask(is_future, 9)))
    torch.testing.assert_close(original[0::2], modified[0::2], atol=1e-5, rtol=0)
    assert (original[1::2] - modified[1::2]).abs().amax(1).min() > 0.01


def test_forecast_targets_match_pandas(run, rows):
    store, batch = sample_training_batch(run)
    targets = batch.future
    horizons = run.model.temporal_featurizer.horizons
    amount_scale = run.model.temporal_featurizer.event_featurizers[0].amount_quantiles[0].scales[0]
    events = rows.assign(time=rows.time.map(parse_timestamp))
    end_time = events.time.max() + 1
    assert targets.is_observed.any(0).all()
    assert not targets.is_observed.all()

    for index, cutoff_index in enumerate(targets.cutoff_index[:60].tolist()):
        user_id = store.user_ids[int(batch.user[batch.cut_offs.sequence_index[cutoff_index]])].as_py()
        cutoff_time = int(batch.cut_offs.time[cutoff_index])
        future = events[(events.user == user_id) & (events.time >= cutoff_time)]
        windows = [future[future.time == future.time.min()]]
        windows += [future[future.time < cutoff_time + horizon] for horizon in horizons]
        assert targets.is_observed[index].tolist() == [len(future) > 0, *(cutoff_time + horizons <= end_time)]
        assert targets.counts[index, :, 0].tolist() == [len(window) for window in windows]
        assert targets.band_counts[index, :, 0].sum(-1).tolist() == [window.amount.count() for window in windows]
        expected_totals = [window.amount.sum() / amount_scale for window in windows]
        np.testing.assert_allclose(targets.totals[index, :, 0], expected_totals, atol=1e-3)
        past = events[(events.user == user_id) & (events.time < cutoff_time)]
        past_counts = [(past.time == past.time.max()).sum(), *((past.time >= cutoff_time - h).sum() for h in horizons)]
        assert targets.past_counts[index, :, 0].tolist() == past_counts


@pytest.fixture
def event_features(run):
    featurizer = run.model.temporal_featurizer.event_featurizers[0]
    with run.open_dataset(DataSelection()) as dataset:
        return featurizer.transform(dataset.store.sources[0], next(dataset.iter_sequences(256)))


def test_event_features_rank_amounts_within_category(event_features, rows):
    overall_ranks, group_ranks, _gap_ranks = event_features.ranks.T
    np.testing.assert_allclose(overall_ranks, rows.amount.rank(pct=True), atol=0.04)
    np.testing.assert_allclose(group_ranks, rows.groupby("kind").amount.rank(pct=True), atol=0.04)


def test_event_features_novelty_distinguishes_unknown_values(run, event_features, rows):
    assert run.schema[0].fields[2].plugin.tokens == 2, "no payee may be in the vocabulary"
    novelty_columns = event_features.count_columns[:, -1]
    conditions = [~rows.payee.duplicated(), rows.payee == rows.payee.shift()]
    expected = np.select(conditions, [Novelty.NEW, Novelty.REPEATED], Novelty.SEEN)
    assert (novelty_columns - novelty_columns.min()).tolist() == expected.tolist()
