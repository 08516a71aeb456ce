import numpy as np
import pandas as pd
import pytest

from autorisk.data.point_in_time import iter_bounded_ranges
from tests.data.builders import make_user_table
from tests.fixtures.builders import make_random_events, make_source_config
from tests.fixtures.stores import build_test_store, list_visible_values


def test_event_visible_after_time_and_known_at(tmp_path):
    events = make_user_table(
        ("late", "2024-01-01 09:00", "2024-01-05 09:00"), ("prompt", "2024-01-02 08:00", "2024-01-02 09:00")
    )
    store = build_test_store(make_source_config(events, time="time", known_at="loaded"), tmp_path)
    assert list_visible_values(store, "u", "2024-01-02 09:00") == []
    assert list_visible_values(store, "u", "2024-01-02 09:00:01") == ["prompt"]
    assert list_visible_values(store, "u", "2024-01-06") == ["late", "prompt"]
    assert list_visible_values(store, "absent", "2024-01-06") == []


def test_snapshot_source_shows_only_latest_known_snapshot(tmp_path):
    events = make_user_table(
        (["b", "a"], "2024-01-01 09:00"),
        (["x"], "2024-02-01 09:00"),
        (["c", "a"], "2024-02-01 09:00"),
        ([], "2024-03-01 09:00"),
    )
    store = build_test_store(make_source_config(events, time="time", snapshot=True, ordered=False), tmp_path)
    visible_values = [list_visible_values(store, "u", f"2024-0{month}-01") for month in (1, 2, 3, 4)]
    assert visible_values == [[], ["a", "b"], ["a", "c"], []]


def test_snapshot_source_accepts_one_row_per_item(tmp_path):
    events = make_user_table(("a", "2024-01-01"), ("b", "2024-02-01"), ("c", "2024-02-01"))
    store = build_test_store(make_source_config(events, time="time", snapshot=True), tmp_path)
    assert list_visible_values(store, "u", "2024-02-01 12:00") == ["a"]
    assert list_visible_values(store, "u") == ["b", "c"]


def test_unique_retains_first_known_duplicate(tmp_path):
    events = make_user_table(
        ("a", "2024-01-01 09:00", "2024-03-01 09:00"), ("a", "2024-01-01 09:00", "2024-01-02 09:00")
    )
    store = build_test_store(
        make_source_config(events, time="time", known_at="loaded", unique=["time", "kind"]), tmp_path
    )
    assert list_visible_values(store, "u", "2024-02-01") == ["a"]
    assert list_visible_values(store, "u") == ["a"]


def test_sources_merge_by_time_and_share_max_events(tmp_path):
    dense_events = make_user_table(*((f"t{day}", f"2024-01-{day:02} 09:0{day % 9}") for day in range(1, 11)))
    sparse_events = make_user_table(("q2", "2024-01-09 09:00"), ("q1", "2024-01-09 09:00"))
    configs = {
        "apps": make_source_config(make_user_table((["z", "y"],)), static=True, ordered=False),
        "dense": make_source_config(dense_events, time="time"),
        "sparse": make_source_config(sparse_events, time="time"),
    }
    store = build_test_store({"sources": {name: config["sources"]["s"] for name, config in configs.items()}}, tmp_path)
    assert list_visible_values(store, "u", max_events=7) == ["t8", "t9", "q2", "q1", "t10", "y", "z"]
    assert list_visible_values(store, "u", "2024-01-04", max_events=4) == ["t2", "t3", "y", "z"]


@pytest.mark.parametrize("seed", range(4))
def test_gather_sample_sequences_matches_brute_force(tmp_path, seed):
    rng = np.random.default_rng(seed)
    events = make_random_events(user_count=5, seed=seed)
    events["time"] = events.time.dt.floor("5D") + pd.Timedelta(hours=9)
    events["loaded"] = events.time + pd.to_timedelta(rng.integers(-2, 3 + 20 * seed, len(events)), "D")
    events["kind"] = events.index.astype(str)
    store = build_test_store(make_source_config(events, time="time", known_at="loaded", lookback="60d"), tmp_path)
    for _ in range(40):
        user_id = rng.choice(events.user)
        as_of = events.loaded[rng.integers(len(events))]
        max_events = int(rng.integers(1, 15))
        expected = events[(events.user == user_id) & (events.time < as_of) & (events.loaded < as_of)]
        expected = expected[expected.time >= as_of - pd.Timedelta(days=60)].sort_values("time", kind="stable")
        assert list_visible_values(store, user_id, as_of, max_events) == expected.kind.tolist()[-max_events:]


def test_iter_bounded_ranges_isolates_oversized_element():
    assert list(iter_bounded_ranges(np.array([2, 3, 9, 1, 4, 1]), 5)) == [(0, 2), (2, 3), (3, 5), (5, 6)]
