import json
import re

import lightgbm
import numpy as np
import pandas as pd
import pytest

from autorisk.features.aggregates import AggregateTransformer
from autorisk.features.aggregates import transformer as transformer_module
from tests.features.builders import fit_aggregates, transform_to_frame
from tests.fixtures.builders import ALL_FIELDS, make_random_events, make_source_config

CUTOFF = pd.Timestamp("2024-06-01")
FIELDS = {**ALL_FIELDS, "payee": "category", "balance": "amount"}


@pytest.fixture(scope="module")
def events():
    rows = make_random_events(60, 30)
    rng = np.random.default_rng(1)
    rows.loc[::7, "amount"] = np.nan
    rows.loc[rows.user == "u0", "time"] = pd.Timestamp("2024-07-01")  # No events before the cutoff.
    payees = rows.user + "-friend-" + rng.integers(12, size=len(rows)).astype(str)  # Each belongs to one user.
    return rows.assign(payee=payees, balance=rng.integers(1, 900, len(rows)).astype(float))


@pytest.fixture(scope="module")
def fitted(events, tmp_path_factory):
    return fit_aggregates(make_source_config(events, FIELDS, time="time"), tmp_path_factory.mktemp("aggregates"))


def test_transform_matches_pandas_before_cutoff(events, fitted):
    frame = fitted.frame.drop("u0")
    visible = events[events.time < CUTOFF].sort_values("time", kind="stable")
    visible = visible.assign(age=(CUTOFF - visible.time) / pd.Timedelta(days=1))
    histories = visible.groupby("user")
    recent = visible[visible.age <= 32].groupby("user")
    value_a = visible[visible.kind == "a"].groupby("user")
    amounts = visible.dropna().groupby("user").amount
    expected = {
        "time.events": histories.size(),
        "time.age_last": histories.age.min(),
        "time.gap_max": histories.age.agg(lambda ages: ages.diff().abs().max()),
        "time.events_32d": recent.size().reindex(frame.index, fill_value=0),
        **{f"amount.{name}": amounts.agg(name) for name in ("sum", "mean", "min", "max", "median", "first", "last")},
        "amount.std": amounts.std(ddof=0),
        "amount.lag_2": amounts.agg(lambda values: values.iloc[-3]),
        "amount.trend": amounts.agg(lambda values: np.polyfit(np.arange(len(values)), values, 1)[0]),
        "amount.max_32d": recent.amount.max(),
        "amount.to_balance.mean": amounts.mean() / histories.balance.mean(),
        "amount.mean_by_kind.a": value_a.amount.mean(),
        "balance.mean_by_kind.a": value_a.balance.mean(),
        "kind.age_last.a": value_a.age.min(),
        "kind.share.a": histories.kind.agg(lambda values: (values == "a").mean()),
        # All payees are out of vocabulary, so these must come from the raw values.
        "payee.distinct": histories.payee.nunique(),
        "payee.repeats": histories.payee.agg(lambda payees: (payees == payees.shift()).mean()),
        "payee.last_is_new": histories.payee.agg(lambda payees: not payees.duplicated().iloc[-1]),
        "payee.new_32d": visible.drop_duplicates("payee").groupby("user").age.agg(lambda ages: (ages <= 32).sum()),
    }
    for name, values in expected.items():
        expected_values = values.reindex(frame.index).astype(float)
        np.testing.assert_allclose(frame[f"s.{name}"], expected_values, rtol=1e-5, atol=1e-6, err_msg=name)
    assert fitted.frame.loc["u0", "s.time.events"] == 0
    assert np.isnan(fitted.frame.loc["u0", "s.amount.mean"])


@pytest.mark.parametrize("sample_index", [0, 1, 30])
def test_transform_single_sample_matches_batch(fitted, sample_index):
    frame = transform_to_frame(fitted.transformer, fitted.dataset.select([sample_index]))
    pd.testing.assert_frame_equal(frame, fitted.frame.iloc[[sample_index]], check_exact=True)


def test_fit_ignores_config_key_order(events, fitted, tmp_path):
    reordered = fit_aggregates(make_source_config(events, dict(reversed(FIELDS.items())), time="time"), tmp_path)
    pd.testing.assert_frame_equal(reordered.frame, fitted.frame, check_exact=True)


def test_save_round_trips_without_private_values(fitted, tmp_path):
    transformer, dataset, frame = fitted
    transformer.save(tmp_path)
    loaded = AggregateTransformer.load(tmp_path, format_version=4, model_max_events=10)
    assert loaded.plan == transformer.plan
    assert loaded.columns == transformer.columns
    pd.testing.assert_frame_equal(transform_to_frame(loaded, dataset), frame, check_exact=True)
    scores = loaded.compute_normal_scores(frame.to_numpy())
    np.testing.assert_array_equal(scores, transformer.compute_normal_scores(frame.to_numpy()))
    assert np.isfinite(scores).all()
    assert np.abs(scores.mean(axis=0)).max() < 1e-5
    assert frame.columns.is_unique
    assert all(column.name.startswith(column.field) for column in loaded.columns)
    assert "friend" not in json.dumps(json.loads((tmp_path / "aggregates.json").read_text()))


@pytest.mark.parametrize(
    ("name", "is_technical", "is_total"),
    [
        ("amount.mean", False, False),
        ("amount.lag_1", False, False),
        ("amount.lag_2", True, False),
        ("amount.to_balance.lag_2", True, False),
        ("amount.std", True, False),
        ("time.age_last_to_mean_gap", True, False),
        ("amount.sum", False, True),
        ("amount.sum_32d", False, True),
        ("amount.sum_per_day", False, False),
    ],
)
def test_column_flags_follow_statistic_key(fitted, name, is_technical, is_total):
    [column] = [column for column in fitted.transformer.columns if column.name == f"s.{name}"]
    assert column.is_technical == is_technical
    assert column.is_total == is_total


def test_fit_adapts_windows_to_time_scale_and_limits_columns(events, fitted, tmp_path, monkeypatch):
    monkeypatch.setattr(transformer_module, "MAX_COLUMNS", 30)
    compressed = events.assign(time=CUTOFF - (CUTOFF - events.time) / 200)
    transformer = fit_aggregates(make_source_config(compressed, FIELDS, time="time"), tmp_path).transformer
    assert max(transformer.plan.sources[0].window_days) < 1 < min(fitted.transformer.plan.sources[0].window_days)
    assert pd.Series([column.field for column in transformer.columns]).value_counts().tolist() == [5] * 6


def test_fit_finds_cross_source_transition_beside_static_source(tmp_path):
    rng = np.random.default_rng(0)
    messages = make_random_events(60, 12, seed=1).assign(sender=lambda rows: rng.choice(["lender", "shop"], len(rows)))
    reminders = messages[messages.sender == "lender"]
    answered = reminders[reminders.user.str[1:].astype(int) % 2 == 0]
    repayments = answered.assign(kind="repayment", time=answered.time + pd.Timedelta("1min"))
    transactions = pd.concat([make_random_events(60, 30), repayments])
    apps = make_random_events(60, 4, seed=2).assign(
        kind=lambda rows: "late_" + rng.choice(["0", "30", "60"], len(rows))
    )
    sources = {
        "money": {"path": transactions, "time": "time", "fields": {"kind": "category"}},
        "sms": {"path": messages, "time": "time", "fields": {"sender": "category"}},
        "apps": {"path": apps, "static": True, "ordered": False, "fields": {"kind": "category"}},
    }
    config = {"sources": {name: {"user": "user", **source} for name, source in sources.items()}}
    frame = fit_aggregates(config, tmp_path, as_of=None).frame

    rates = frame.filter(regex=r"^sms\.sender\.followed_\w+\.lender\.money\.repayment$").squeeze().dropna()
    np.testing.assert_allclose(rates, [int(user_id[1:]) % 2 == 0 for user_id in rates.index], atol=0.2)
    mean_levels = apps.kind.str[5:].astype(int).groupby(apps.user).mean()
    np.testing.assert_allclose(frame["apps.kind.mean"], mean_levels[frame.index])
    assert frame.filter(regex=r"^apps.*(last|lag|age_|repeats)").columns.empty


@pytest.mark.parametrize(("as_of", "has_events"), [("2024-06-01", True), ("2023-01-01", False)])
def test_fit_handles_single_timestamp_empty_amount_and_date_field(tmp_path, as_of, has_events):
    rows = make_random_events(10, 3).assign(due=lambda rows: rows.time, time=pd.Timestamp("2024-02-01"), empty=np.nan)
    config = make_source_config(rows, {**ALL_FIELDS, "due": "time", "empty": "amount"}, time="time")
    frame = fit_aggregates(config, tmp_path, as_of).frame
    assert len(frame) == 10
    assert not np.isinf(frame).any(axis=None)
    if has_events:
        days_overdue = ((rows.time - rows.due) / pd.Timedelta(days=1)).groupby(rows.user).mean()
        np.testing.assert_allclose(frame["s.due.mean"], days_overdue[frame.index], rtol=1e-5)


def test_aggregates_cover_history_beyond_model_max_events(events, tmp_path):
    config = make_source_config(events, FIELDS, time="time") | {"model": {"max_events": 16}}
    frame = fit_aggregates(config, tmp_path).frame.drop("u0")
    expected = events[events.time < CUTOFF].groupby("user").size()
    assert expected.max() > 16
    assert frame["s.time.events"].to_dict() == expected.to_dict()


def test_fit_uses_configured_windows_and_exclusions(events, tmp_path):
    scorer = {"windows": ["45d", "1w"], "exclude": ["s.kind.*", "s.amount.max*", "income"]}
    transformer, _, frame = fit_aggregates(
        make_source_config(events, FIELDS, time="time") | {"scorer": scorer}, tmp_path
    )
    columns = {column.name: column for column in transformer.columns}
    assert {column.window for column in columns.values() if not column.is_transition} == {None, "7d", "45d"}
    assert not [name for name in columns if "kind" in name or name.startswith("s.amount.max")]
    assert transformer.matched_exclusions == {"s.kind.*", "s.amount.max*"}
    column = columns["s.balance.sum_45d"]
    assert (column.source, column.field, column.statistic, column.unit) == ("s", "s.balance", "sum", "number")
    recent = events[events.time.between(CUTOFF - pd.Timedelta("45D"), CUTOFF, "left")]
    expected = recent.groupby("user").balance.sum().reindex(frame.index, fill_value=0)
    np.testing.assert_allclose(frame[column.name], expected)


def test_column_names_are_unique_and_accepted_by_lightgbm(events, tmp_path):
    values = {"a": 'x[1]: "y", {z}<', "b": "late fee", "c": "late_fee"}
    frame = fit_aggregates(make_source_config(events.replace({"kind": values}), FIELDS, time="time"), tmp_path).frame
    assert {"s.kind.share.late_fee", "s.kind.share.late_fee_2"} <= set(frame.columns)
    assert not [name for name in frame.columns if re.search(r"[\[\]<]", name)]  # XGBoost's rule
    assert lightgbm.Dataset(frame, params={"verbose": -1}).construct().get_feature_name() == list(frame.columns)


def test_shares_are_proportions_and_descriptions_quote_whole_words(events, tmp_path):
    rng = np.random.default_rng(0)
    notes = rng.choice(["M-PESA loan loan loan, overdue", "M-PESA paid paid"], len(events))
    config = make_source_config(events.assign(note=notes), FIELDS, time="time")
    transformer, _, frame = fit_aggregates(config, tmp_path)
    shares = frame[[column.name for column in transformer.columns if column.unit == "share"]]
    assert shares.min(axis=None) >= 0
    assert shares.max(axis=None) <= 1
    words = {
        column.value for column in transformer.columns if column.field == "s.note" and not column.has_private_value
    }
    assert {"paid"} < words - {None} <= {"loan", "overdue", "paid"}
    visible = events.assign(is_paid=np.char.find(notes, "paid") >= 0)[events.time < CUTOFF]
    expected = visible.groupby("user").is_paid.mean()
    np.testing.assert_allclose(frame.loc[expected.index, "s.note.share.paid"], expected, rtol=1e-6)
