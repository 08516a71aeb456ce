"""A sample that shares a sequence with others must get the same events and embedding as when it is embedded alone."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import autorisk
from autorisk.clock import MAX_TIMESTAMP
from autorisk.data.dataset import DataSelection
from autorisk.data.point_in_time import gather_sample_sequences
from autorisk.model.inference import INFERENCE_TILE_COUNTS, compute_embeddings, map_batches
from autorisk.model.inputs.prefix_sharing import iter_shared_sequences
from tests.fixtures.builders import (
    TINY_OVERRIDES,
    make_random_events,
    parse_timestamp,
    stack_vectors,
    train_labeled_run,
)

pytestmark = pytest.mark.integration

USER_COUNT = 40
MAX_EVENTS = 48
MONTHS = pd.date_range("2024-01-01", periods=9, freq="MS")


def make_source(seed, max_events_per_user, fields=None, **source_keys):
    """Return a source whose times are dates, so that they tie within and across sources and with the cut-offs."""
    rng = np.random.default_rng(seed)
    rows = make_random_events(USER_COUNT, max_events_per_user, seed)
    rows = rows[rng.random(len(rows)) < rng.random(USER_COUNT).repeat(max_events_per_user)]
    dates = rows.time.dt.floor("D")
    delay_days = rng.integers(40, size=len(rows)) * (rng.random(len(rows)) < 0.2)
    rows = rows.assign(
        time=dates,
        known=dates + pd.to_timedelta(delay_days, "D"),
        due=(dates + pd.to_timedelta(rng.integers(-30, 90, len(rows)), "D")).where(rng.random(len(rows)) < 0.8),
        amount=rows.amount.where(rng.random(len(rows)) < 0.8),
        branch=rows.user.str[-1],
    )
    fields = fields or {"kind": "category", "amount": "amount"}
    return {"path": rows, "user": "user", "time": "time", "fields": fields, **source_keys}


ALL_FIELD_TYPES = {"kind": "category", "amount": "amount", "note": "text", "due": "time", "branch": "category"}
SOURCES_BY_CASE = {
    "all field types, truncated": [make_source(0, 90, ALL_FIELD_TYPES)],
    "late events": [make_source(1, 30, known_at="known"), make_source(2, 40, known_at="known")],
    "lookback": [make_source(3, 40, lookback="120d"), make_source(4, 10)],
    "snapshots": [make_source(5, 30), make_source(6, 4, snapshot=True, known_at="known")],
    "off timeline": [make_source(7, 30), make_source(8, 4, time=None, static=True), make_source(9, 3, ordered=False)],
}


@pytest.fixture(scope="module", params=SOURCES_BY_CASE)
def run(request, tmp_path_factory):
    sources = {f"s{index}": source for index, source in enumerate(SOURCES_BY_CASE[request.param])}
    overrides = [*TINY_OVERRIDES, f"model.max_events={MAX_EVENTS}", "train.precision=fp32"]
    return autorisk.train({"sources": sources}, tmp_path_factory.mktemp("shared") / "run", overrides)


def make_random_samples(user_count, seed):
    """Return unsorted samples, with duplicates, unknown users, empty histories and missing cut-offs."""
    rng = np.random.default_rng(seed)
    dates = [*MONTHS, *pd.date_range("2024-03-05", periods=4)]
    return rng.integers(-1, user_count, 300), rng.choice([*map(parse_timestamp, dates), MAX_TIMESTAMP], 300)


@pytest.mark.parametrize("seed", range(2))
def test_iter_shared_sequences_prefixes_match_sample_sequences(run, seed, monkeypatch):
    monkeypatch.setattr("autorisk.data.point_in_time._EVENT_CHUNK_SIZE", 1000)
    with run.open_dataset(DataSelection()) as dataset:
        user_indices, cutoff_times = make_random_samples(len(dataset.store.user_ids), seed)
        unshared = gather_sample_sequences(dataset.store, user_indices, cutoff_times, MAX_EVENTS)
        chunks = list(iter_shared_sequences(dataset.store, user_indices, cutoff_times, MAX_EVENTS))
    sample_count = len(user_indices)
    assert sorted(np.concatenate([chunk.sample_indices for chunk in chunks])) == list(range(sample_count))
    assert len(set(user_indices)) < sum(len(chunk.sequences.user_indices) for chunk in chunks) < 0.7 * sample_count

    for sequences, cutoffs, sample_indices, _ in chunks:
        for sequence_index, end, sample_index in zip(
            cutoffs.sequence_indices, cutoffs.timeline_ends, sample_indices, strict=True
        ):
            is_visible = (np.arange(len(sequences.row_indices)) < end) | (sequences.segments > 0)
            actual = sequences.take_events((sequences.sequence_indices == sequence_index) & is_visible)
            expected = unshared.take_events(unshared.sequence_indices == sample_index)
            assert actual.row_indices.tolist() == expected.row_indices.tolist()
            assert actual.source_indices.tolist() == expected.source_indices.tolist()


@pytest.mark.parametrize("tile_count", [16, 256])
def test_compute_embeddings_shared_matches_unshared(run, tile_count, monkeypatch):
    monkeypatch.setitem(INFERENCE_TILE_COUNTS, "cpu", tile_count)
    with run.open_dataset(DataSelection()) as dataset:
        user_indices, cutoff_times = make_random_samples(len(dataset.store.user_ids), tile_count)
        embeddings, event_counts = compute_embeddings(run.model, dataset.store, user_indices, cutoff_times)
        unshared = gather_sample_sequences(dataset.store, user_indices, cutoff_times, MAX_EVENTS)
        expected_embeddings, expected_counts = map_batches(run.model, run.model, dataset.store, [unshared])
    assert run.model.supports_prefix_sharing
    assert event_counts.tolist() == expected_counts.tolist()
    np.testing.assert_allclose(embeddings, expected_embeddings, atol=1e-4)


def test_embed_and_score_preserve_sample_order_across_chunks(tmp_path, monkeypatch):
    user_ids = [f"u{index}" for index in range(60)]
    labels = pd.DataFrame({"user": user_ids, "as_of": MONTHS[-1], "y": np.arange(60) % 2})
    run = train_labeled_run(tmp_path, labels, as_of="as_of")
    monthly_samples = [pd.DataFrame({"user": [*user_ids, "unknown"], "as_of": month}) for month in MONTHS[2:6]]
    expected_embeddings = pa.concat_tables(run.embed(samples=samples, allow_drift=True) for samples in monthly_samples)
    expected_scores = pa.concat_tables(run.score(samples=samples, allow_drift=True) for samples in monthly_samples)

    monkeypatch.setattr("autorisk.data.dataset._SAMPLE_CHUNK_SIZE", 50)
    embeddings = run.embed(samples=pd.concat(monthly_samples), allow_drift=True)
    scores = run.score(samples=pd.concat(monthly_samples), allow_drift=True)
    assert embeddings.drop_columns("vector") == expected_embeddings.drop_columns("vector")
    np.testing.assert_allclose(stack_vectors(embeddings), stack_vectors(expected_embeddings), atol=1e-4)
    pd.testing.assert_frame_equal(scores.to_pandas(), expected_scores.to_pandas(), atol=1e-4)
