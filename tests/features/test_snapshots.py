import numpy as np
import pandas as pd
import pytest

from tests.features.builders import fit_aggregates, transform_to_frame
from tests.fixtures.builders import make_source_config

CUTOFF = pd.Timestamp("2024-06-01")
FIELDS = {"app": "category", "genre": "category", "installed": "time"}
GENRES = ["lending", "games", "tools"]


@pytest.fixture(scope="module")
def items():
    """Return up to four snapshots of each user. Some are loaded after the cutoff, and some are taken after it."""
    rng = np.random.default_rng(0)
    rows = []
    for user_index in range(60):
        for age_hours in rng.choice(np.arange(-200, 1500), rng.integers(1, 5), replace=False):
            time = CUTOFF - pd.Timedelta(hours=age_hours, seconds=rng.integers(1, 3000))
            loaded = time + pd.Timedelta(days=rng.choice([0, 0, 0, 20]))
            for app_index in rng.choice(30, rng.integers(5, 20), replace=False):
                installed = time - pd.Timedelta(hours=rng.integers(3000))
                rows.append((f"u{user_index}", time, loaded, f"app {app_index}", GENRES[app_index % 3], installed))
    return pd.DataFrame(rows, columns=["user", "time", "loaded", *FIELDS])


@pytest.fixture(scope="module")
def fitted(items, tmp_path_factory):
    config = make_source_config(
        items, FIELDS, time="time", known_at="loaded", snapshot=True, ordered=False, lookback="50d"
    )
    return fit_aggregates(config, tmp_path_factory.mktemp("snapshots"))


def list_known_snapshots(items, user_id):
    is_visible = (items.user == user_id) & (items.loaded < CUTOFF) & (items.time >= CUTOFF - pd.Timedelta("50D"))
    return [snapshot for _, snapshot in items[is_visible].groupby("time")]


def test_date_counts_match_pandas(items, fitted):
    for user_id, row in fitted.frame.iterrows():
        latest = [items[:0], *list_known_snapshots(items, user_id)][-1]
        recent = latest[latest.installed >= CUTOFF - pd.Timedelta("30D")]
        assert row["s.installed.items_30d"] == len(recent)
        assert row["s.installed.items_by_genre_30d.lending"] == (recent.genre == "lending").sum()
    assert fitted.frame.filter(like="items_by_app").columns.empty


def test_snapshot_changes_match_pandas(items, fitted):
    names = ["s.app.added", "s.app.removed", "s.genre.added.lending", "s.genre.removed.games", "s.time.snapshot_gap"]
    for user_id, row in fitted.frame[names].iterrows():
        snapshots = list_known_snapshots(items, user_id)
        if len(snapshots) < 2:
            assert row.isna().all()
            continue
        previous, latest = snapshots[-2:]
        added = latest[~latest.app.isin(previous.app)]
        removed = previous[~previous.app.isin(latest.app)]
        gap_days = (latest.time.max() - previous.time.max()) / pd.Timedelta("1D")
        expected = [
            len(added),
            len(removed),
            (added.genre == "lending").sum(),
            (removed.genre == "games").sum(),
            gap_days,
        ]
        assert row.tolist() == pytest.approx(expected)
    assert 10 < fitted.frame["s.app.added"].count() < 50


def test_single_sample_matches_batch(fitted):
    for sample_index in range(12):
        frame = transform_to_frame(fitted.transformer, fitted.dataset.select([sample_index]))
        pd.testing.assert_frame_equal(frame, fitted.frame.iloc[[sample_index]], check_exact=True)


def test_empty_snapshot_counts_as_snapshot(tmp_path):
    lists_by_user = {
        "emptied": [["a", "b"], []],
        "filled": [[], ["a"]],
        "swapped": [["a"], ["b", "c", "d"]],
        "new": [["a"]],
    }
    rows = [
        {"user": user_id, "time": f"2024-0{month}-01", "kind": apps}
        for user_id, lists in lists_by_user.items()
        for month, apps in enumerate(lists, start=1)
    ]
    frame = fit_aggregates(make_source_config(pd.DataFrame(rows), time="time", snapshot=True), tmp_path).frame
    assert frame["s.kind.added"].dropna().to_dict() == {"emptied": 0, "filled": 1, "swapped": 3}
    assert frame["s.kind.removed"].dropna().to_dict() == {"emptied": 2, "filled": 0, "swapped": 1}
