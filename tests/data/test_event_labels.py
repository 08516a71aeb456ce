import re

import numpy as np
import pandas as pd
import pytest

import autorisk
from autorisk import InputError
from autorisk.config import load_config
from tests.fixtures.builders import TINY_OVERRIDES, make_random_events, make_source_config

FIELDS = {"kind": "category", "amount": "amount"}
TARGETS = [
    {"aggregate": "count", "at_most": 0},
    {"aggregate": "count", "where": {"kind": ["a", "b"]}, "at_least": 1, "at_most": 2},
    {"aggregate": "sum", "field": "amount"},
    {"aggregate": "mean", "field": "amount", "where": {"kind": "a"}},
    {"aggregate": "min", "field": "amount", "at_most": -2},
    {"aggregate": "min", "field": "amount", "at_least": 0},
    {"aggregate": "max", "field": "fee", "where": {"shop": 7}},  # columns that are not fields
]
CALENDAR_UNITS = {"d": "days", "w": "weeks", "mo": "months", "y": "years"}


def parse_offset(duration):
    count, unit = re.fullmatch(r"(\d+)(\w+)", duration).groups()
    return pd.DateOffset(**{CALENDAR_UNITS[unit]: int(count)}) if unit in CALENDAR_UNITS else pd.Timedelta(duration)


def make_boundary_events(rng, timezone, count=150):
    """Return events that are mostly within a second of local midnight, at month boundaries or DST transitions."""
    days = pd.date_range("2023-12-20", "2024-11-20", tz=timezone)
    is_near_dst = days.strftime("%m%d").isin(["0310", "0311", "1027", "1103"])
    boundary_days = days[(days.day <= 1) | (days.day >= 29) | is_near_dst]
    event_days = np.where(rng.random(count) < 0.7, rng.choice(boundary_days, count), rng.choice(days, count))
    times = pd.DatetimeIndex(event_days) + pd.to_timedelta(rng.choice([-1, 0, 0, 1, 3600, 40_000], count), "s")
    events = pd.DataFrame(
        {"user": rng.choice(list("uvwxyz"), count), "time": times, "kind": rng.choice(list("abc"), count)}
    )
    events["amount"] = np.where(rng.random(count) < 0.1, np.nan, rng.integers(-5, 6, count))
    events = events.assign(fee=rng.random(count).round(2), shop=rng.integers(6, 9, count))
    return events.assign(loaded=events.time + pd.to_timedelta(rng.choice([0, 0, 0, 50], count), "h"))


def compute_expected_label(events, user_id, as_of, target):
    """Compute one label by brute force."""
    window_end = as_of + parse_offset(target["horizon"])
    last_time = events.time.max()
    coverage_end = last_time + parse_offset("1d") if last_time == last_time.normalize() else last_time
    if as_of < events.time.min().normalize() or window_end > coverage_end:
        return None
    window = events[(events.user == user_id) & (events.time >= as_of) & (events.time < window_end)]
    for column, allowed_values in target.get("where", {}).items():
        window = window[window[column].isin(np.atleast_1d(allowed_values))]
    aggregate = window[target["field"]].agg(target["aggregate"]) if "field" in target else len(window)
    if np.isnan(aggregate):
        return 0 if "at_most" in target else None
    if "at_least" in target or "at_most" in target:
        return int(target.get("at_least", -np.inf) <= aggregate <= target.get("at_most", np.inf))
    return pytest.approx(aggregate)


def assert_labels_match_brute_force(events, samples, horizon, timezone):
    """Check every target of `TARGETS`, and return the (user id, cutoff) of each sample."""
    targets = [
        {"name": f"t{index}", "source": "s", "horizon": horizon, **target} for index, target in enumerate(TARGETS)
    ]
    config = make_source_config(events, FIELDS, time="time", known_at="loaded", timezone=timezone)
    rows = list(autorisk.read_samples(config | {"samples": samples | {"targets": targets}}))
    keys = [(row["user"], pd.Timestamp(row["as_of"]).tz_convert(timezone)) for row in rows]
    for row, key in zip(rows, keys, strict=True):
        expected = {target["name"]: compute_expected_label(events, *key, target) for target in targets}
        assert row["targets"] == expected, key
    assert {row["targets"]["t0"] for row in rows} > {0}
    return keys


def make_churn_target(**overrides):
    return {"name": "churn", "source": "s", "horizon": "1mo", "aggregate": "count", "at_most": 0, **overrides}


@pytest.mark.parametrize(
    ("every", "pandas_frequency", "active_within", "horizon", "timezone"),
    [
        ("1mo", "MS", "1mo", "1mo", "Europe/Prague"),
        ("1mo", "MS", "30d", "2w", "America/New_York"),
        ("1w", "W-MON", "7d", "6d", "Europe/Prague"),
        ("3mo", "QS", None, "2mo", None),
    ],
)
def test_periodic_samples_match_brute_force(every, pandas_frequency, active_within, horizon, timezone):
    events = make_boundary_events(np.random.default_rng(len(horizon)), timezone)
    keys = assert_labels_match_brute_force(events, {"every": every, "active_within": active_within}, horizon, timezone)
    expected_keys = [
        (user_id, as_of)
        for as_of in pd.date_range(events.time.min().normalize(), events.time.max(), freq=pandas_frequency)
        for user_id, visible_events in events[events.loaded < as_of].groupby("user")
        if not active_within or visible_events.time.max() >= as_of - parse_offset(active_within)
    ]
    assert keys == expected_keys


@pytest.mark.parametrize("horizon", ["1mo", "3mo", "1d", "24h"])
def test_event_target_matches_brute_force_at_month_ends(horizon):
    timezone = "Europe/Prague"
    events = make_boundary_events(np.random.default_rng(5), timezone)
    days = ["2023-11-30", "2024-01-31", "2024-02-29", "2024-03-31", "2024-08-31", "2024-10-27", "2024-11-30"]
    rows = [(user_id, day) for user_id in ["u", "v", "w", "absent"] for day in days]
    samples = {"path": pd.DataFrame(rows, columns=["user", "at"]), "user": "user", "as_of": "at", "timezone": timezone}
    assert_labels_match_brute_force(events, samples, horizon, timezone)


@pytest.mark.parametrize("outlier_dates", [["2042-03-01"], ["2024-09-01"], ["2024-08-20", "2024-09-20", "2024-10-20"]])
def test_event_target_ignores_outlier_dates(outlier_dates):
    def read_samples(events):
        samples = {"every": "1mo", "targets": [make_churn_target()]}
        return list(autorisk.read_samples(make_source_config(events, time="time") | {"samples": samples}))

    events = make_random_events(40, 20)
    outlier = pd.DataFrame({"user": "u0", "time": pd.to_datetime(outlier_dates), "kind": "a"})
    assert read_samples(pd.concat([events, outlier])) == read_samples(events)


@pytest.mark.parametrize("aggregate", ["sum", "mean"])
@pytest.mark.parametrize("max_cents", [10**4, 10**13])
def test_event_target_compares_money_exactly(aggregate, max_cents):
    rng = np.random.default_rng(0)
    cents = rng.integers(-max_cents, max_cents, (60, 4))
    total_cents = np.tile([-1, 0, 1], 20)
    cents[:, -1] = 4 * 110 + total_cents - cents[:, :-1].sum(axis=1)
    events = pd.DataFrame({"user": np.arange(60).repeat(4), "time": "2024-01-01", "amount": cents.ravel() / 100})
    threshold = 4.4 if aggregate == "sum" else 1.1
    target = {"source": "s", "horizon": "1d", "aggregate": aggregate, "field": "amount"}
    targets = [target | {"name": key, key: threshold} for key in ("at_least", "at_most")]
    samples = {"path": events[::4], "user": "user", "as_of": "time", "targets": targets}
    events = pd.concat([events, events[:1].assign(time="2023-12-31")])
    rows = autorisk.read_samples(make_source_config(events, {"amount": "amount"}, time="time") | {"samples": samples})
    expected = [{"at_least": int(total >= 0), "at_most": int(total <= 0)} for total in total_cents]
    assert [row["targets"] for row in rows] == expected


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        ({"every": "1mo", "path": "loans.csv", "user": "user"}, "either `path`"),
        ({"every": "1mo", "features": ["income"]}, "`features` needs a table"),
        ({"every": "1mo", "targets": ["default"]}, "'default' is a column"),
        ({"every": "1mo", "targets": [make_churn_target(source="z")]}, "no source 'z'"),
        ({"every": "1mo", "targets": [make_churn_target(aggregate="sum")]}, "needs `field`"),
        ({"path": "loans.csv", "user": "user", "targets": [make_churn_target()]}, "`horizon` counts from `as_of`"),
    ],
)
def test_load_config_rejects_incompatible_sample_keys(samples, message):
    with pytest.raises(InputError, match=message):
        load_config(make_source_config("events.csv", time="time") | {"samples": samples})


@pytest.mark.integration
def test_train_evaluate_score_without_sample_table(tmp_path):
    events = make_random_events(120, 7)
    spend_target = {"name": "spend", "source": "s", "horizon": "1mo", "aggregate": "sum", "field": "amount"}
    samples = {"every": "1mo", "active_within": "30d", "targets": [make_churn_target(horizon="6w"), spend_target]}
    config = make_source_config(events, FIELDS, time="time") | {"samples": samples, "split": {"oot_from": "2024-05-01"}}
    run = autorisk.train(config, tmp_path / "run", TINY_OVERRIDES)
    as_of = run.embed()["as_of"].to_pandas()
    churn, spend = autorisk.evaluate(run, report=False).targets
    assert churn.training_row_count == (as_of <= "2024-03-01").sum()  # April's window extends past the split
    assert spend.training_row_count == (as_of <= "2024-04-01").sum()
    assert set(as_of[churn.predictions.sample_indices].dt.month) == {5, 6}  # the data ends in July
    assert "lift" not in (churn.outcome, spend.outcome)
    assert spend.metric == "r2"
    recent_events = events[(events.time >= "2024-06-10") & (events.time < "2024-07-10")]
    assert sorted(run.score("churn", as_of="2024-07-10")["user"].to_pylist()) == sorted(set(recent_events.user))
