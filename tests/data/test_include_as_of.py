"""With `include_as_of`, the event at a sample's `as_of` is an input, and no later event is."""

import numpy as np
import pandas as pd
import pytest

import autorisk
from autorisk.api.validate_data import count_same_day_exclusions
from autorisk.config import load_config
from autorisk.data.cutoffs import load_samples
from autorisk.data.dataset import Dataset
from tests.data.builders import make_user_table
from tests.features.builders import fit_aggregates
from tests.fixtures.builders import TINY_OVERRIDES, make_random_events, make_source_config, stack_vectors
from tests.fixtures.stores import build_test_store, list_visible_values

FIELDS = {"kind": "category", "amount": "amount"}


def test_event_at_cutoff_is_visible_and_dates_do_not_leak(tmp_path):
    events = make_user_table(
        ("exact", "2024-01-01 09:00:00"), ("next", "2024-01-01 09:00:01"), ("date", "2024-01-02 00:00:00")
    )
    store = build_test_store(make_source_config(events, time="time", include_as_of=True), tmp_path)
    assert list_visible_values(store, "u", "2024-01-01 08:59:59") == []
    assert list_visible_values(store, "u", "2024-01-01 09:00") == ["exact"]
    assert list_visible_values(store, "u", "2024-01-02") == ["exact", "next", "date"]
    assert list_visible_values(store, "u", "2024-01-02 10:00") == ["exact", "next"]


def test_known_at_still_hides_event_at_cutoff(tmp_path):
    events = make_user_table(
        ("payment", "2024-01-01 09:00", "2024-01-01 09:00"), ("chargeback", "2024-01-01 09:00", "2024-01-20 08:00")
    )
    store = build_test_store(make_source_config(events, time="time", known_at="loaded", include_as_of=True), tmp_path)
    assert list_visible_values(store, "u", "2024-01-01 09:00") == ["payment"]


@pytest.mark.parametrize(("include_as_of", "expected"), [(False, 1 + 10), (True, 10 + 100)])
def test_outcome_window_excludes_visible_event(include_as_of, expected):
    times = ["2023-12-31 08:20", "2024-01-01 09:00", "2024-01-01 10:00", "2024-01-02 09:00", "2024-01-03 11:40"]
    events = pd.DataFrame({"user": "u", "time": times, "kind": "a", "amount": [5, 1, 10, 100, 1000]})
    target = {"name": "spend", "source": "s", "horizon": "1d", "aggregate": "sum", "field": "amount"}
    samples = {"path": events[1:2], "user": "user", "as_of": "time", "targets": [target]}
    config = make_source_config(events, FIELDS, time="time", include_as_of=include_as_of) | {"samples": samples}
    [row] = autorisk.read_samples(config)
    assert row["targets"]["spend"] == expected


def test_current_event_features_match_pandas(tmp_path):
    cutoff = pd.Timestamp("2024-06-01 12:30")
    earlier = make_random_events(40, 20).query("time < @cutoff")
    current = make_random_events(40, 20, seed=1).drop_duplicates("user").assign(time=cutoff).query("user != 'u0'")
    config = make_source_config(pd.concat([earlier, current]), FIELDS, time="time", include_as_of=True)
    frame = fit_aggregates(config, tmp_path, str(cutoff)).frame
    assert frame.filter(like="current").loc["u0"].isna().all()
    for event in current.itertuples():
        history = earlier[earlier.user == event.user]
        expected = {
            "s.amount.current": event.amount,
            "s.amount.current_to_max": abs(event.amount) / history.amount.abs().max(),
            "s.amount.current_rank": (history.amount < event.amount).mean(),
            "s.kind.current_is.a": event.kind == "a",
            "s.kind.current_events": (history.kind == event.kind).sum(),
            "s.kind.current_age_last": (cutoff - history.time[history.kind == event.kind].max()) / pd.Timedelta("1D"),
        }
        actual = frame.loc[event.user, list(expected)]
        np.testing.assert_allclose(actual, np.array(list(expected.values()), float), rtol=1e-5)


@pytest.mark.parametrize(
    ("has_dates", "include_as_of", "expected"), [(False, False, {}), (True, False, {"s": 1}), (True, True, {})]
)
def test_same_day_warning_counts_only_hidden_dates(tmp_path, has_dates, include_as_of, expected):
    as_of = "2024-01-02 00:00" if has_dates else "2024-01-02 09:30"
    events = make_user_table(("a", "2024-01-01 08:10"), ("b", as_of))
    config = make_source_config(events, time="time", include_as_of=include_as_of)
    config |= {"samples": {"path": events[1:], "user": "user", "as_of": "time"}}
    store = build_test_store(config, tmp_path)
    config = load_config(config)
    assert count_same_day_exclusions(Dataset(config, store, load_samples(config, store))) == expected


@pytest.mark.integration
def test_transaction_scored_on_own_fields_and_on_no_later_event(tmp_path):
    events = make_random_events(60, 10).drop_duplicates(["user", "time"]).reset_index(drop=True)
    events["fraud"] = (events.amount > events.amount.median()) ^ (np.random.default_rng(0).random(len(events)) < 0.2)
    config = make_source_config(events, FIELDS, time="time", include_as_of=True)
    config |= {"samples": {"path": events, "user": "user", "as_of": "time", "targets": ["fraud"]}}
    run = autorisk.train(config | {"split": {"oot_from": "2024-05-15"}}, tmp_path / "run", TINY_OVERRIDES)
    probabilities = run.score(method="aggregates")["probability"].to_numpy()
    is_test = events.time >= "2024-05-15"
    assert np.corrcoef(probabilities[is_test], (events.amount > events.amount.median())[is_test])[0, 1] > 0.6

    row = events[events.user == "u1"].time.sort_values().index[3]
    history = events[(events.user == "u1") & (events.time <= events.time[row])]
    selection = {"samples": events.loc[[row]], "sources": {"s": history}, "allow_drift": True}
    assert run.score(method="aggregates", **selection)["probability"][0].as_py() == pytest.approx(probabilities[row])
    embedding = stack_vectors(run.embed(**selection))[0]
    np.testing.assert_allclose(embedding, stack_vectors(run.embed())[row], atol=1e-3)
    selection["sources"] = {"s": history.drop(row)}
    assert not np.allclose(embedding, stack_vectors(run.embed(**selection))[0], atol=1e-3)
