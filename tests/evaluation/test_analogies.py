import numpy as np
import pandas as pd
import pytest

from autorisk.config import load_config
from autorisk.data.dataset import Dataset
from autorisk.data.samples import SampleKeys
from autorisk.evaluation.analogies import score_analogies
from tests.fixtures.builders import ALL_FIELDS, make_random_events, make_source_config
from tests.fixtures.stores import build_test_store

USER_COUNT = 240
EVENTS_PER_USER = 12
MAX_EVENTS = 100
RANDOM_RECALL = 10 / (USER_COUNT - 3)
# Each shop has four customers: online or not, with large or small amounts.
USER_INDICES = np.arange(USER_COUNT)
SHOP_INDICES = USER_INDICES // 4
IS_ONLINE = USER_INDICES % 2
HAS_LARGE_AMOUNTS = USER_INDICES // 2 % 2


def build_dataset(events, fields, directory):
    config = make_source_config(events, fields)
    store = build_test_store(config, directory)
    return Dataset(load_config(config), store, SampleKeys(store.user_ids))


@pytest.fixture(scope="module")
def shop_dataset(tmp_path_factory):
    users = pd.DataFrame(
        {
            "user": [f"{index:03}" for index in USER_INDICES],
            "shop": SHOP_INDICES.astype(str),
            "channel": np.where(IS_ONLINE, "web", "till"),
            "note": np.where(IS_ONLINE, "parcel", "receipt"),
            "amount": np.where(HAS_LARGE_AMOUNTS, 500.0, 5.0),
            "payee": np.where(IS_ONLINE, "4400123456", "4400654321"),
            "constant": "same",
        }
    )
    events = users.loc[users.index.repeat(EVENTS_PER_USER)].reset_index(drop=True)
    fields = dict.fromkeys(["shop", "channel", "payee", "constant"], "category") | {"note": "text", "amount": "amount"}
    return build_dataset(events, fields, tmp_path_factory.mktemp("analogies"))


def test_score_analogies_detects_linear_traits(shop_dataset):
    rng = np.random.default_rng(0)
    shop_vectors = rng.normal(size=(USER_COUNT // 4, 32))
    trait_vectors = 3 * rng.normal(size=(2, 32))
    embeddings = shop_vectors[SHOP_INDICES] + np.stack([IS_ONLINE, HAS_LARGE_AMOUNTS], axis=1) @ trait_vectors

    scores = {score.field: score for score in score_analogies(shop_dataset, embeddings, MAX_EVENTS, seed=0)}
    assert set(scores) == {"channel", "note", "amount"}  # Account numbers are excluded from the vocabulary of `payee`.
    assert scores["channel"].trait in ("share of 'web'", "share of 'till'")
    assert scores["note"].trait in ("share of 'parcel'", "share of 'receipt'")
    for score in scores.values():
        assert score.recall > 0.9
        assert score.neighbor_recall < 0.5
        assert score.example.percentiles == {"A": 75, "B": 25, "C": 75, "D": 25}
        assert score.analogy_count == 60
        assert score.random_recall == pytest.approx(RANDOM_RECALL)


def test_score_analogies_gives_chance_recall_for_random_vectors(shop_dataset):
    rng = np.random.default_rng(0)
    scores = [
        score
        for seed in range(5)
        for score in score_analogies(shop_dataset, rng.normal(size=(USER_COUNT, 32)), MAX_EVENTS, seed)
    ]
    assert np.mean([score.recall for score in scores]) == pytest.approx(RANDOM_RECALL, abs=0.025)
    assert np.mean([score.neighbor_recall for score in scores]) == pytest.approx(RANDOM_RECALL, abs=0.025)


def test_score_analogies_gives_low_recall_for_zero_vectors(shop_dataset):
    scores = score_analogies(shop_dataset, np.zeros((USER_COUNT, 4)), MAX_EVENTS, seed=0)
    assert max(score.recall for score in scores) < 0.15


def test_score_analogies_skips_small_dataset(tmp_path):
    dataset = build_dataset(make_random_events(user_count=8), ALL_FIELDS, tmp_path)
    assert score_analogies(dataset, np.ones((8, 4)), MAX_EVENTS, seed=0) == []


def test_score_analogies_skips_fields_without_pairs(tmp_path):
    events = pd.DataFrame(
        {
            "user": range(100),
            "unique": [f"v{index}" for index in range(100)],
            "amount": [1.0, None] * 50,
            "note": ["42", None] * 50,
            "due": pd.Timestamp("2024-01-01"),
        }
    )
    dataset = build_dataset(events, {"unique": "category", "amount": "amount", "note": "text", "due": "time"}, tmp_path)
    scores = score_analogies(dataset, np.ones((100, 4)), MAX_EVENTS, seed=0)
    assert [(score.field, score.trait) for score in scores] == [("note", "share of a common subword")]
