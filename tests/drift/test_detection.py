import json

import numpy as np
import pandas as pd
import pytest

import autorisk
from autorisk.config import load_config
from autorisk.data.dataset import Dataset
from autorisk.data.samples import read_samples
from autorisk.drift.detection import detect_event_drift
from autorisk.drift.fitting import fit_event_references
from tests.fixtures.builders import (
    ALL_FIELDS,
    TINY_OVERRIDES,
    make_random_events,
    make_source_config,
    parse_timestamp,
)
from tests.fixtures.stores import build_test_store

OOT_START = "2024-06-01"


def detect_held_out_drift(config, directory):
    """Return the drift results of the held-out samples, by field name."""
    config = load_config(config)
    store = build_test_store(config, directory)
    samples = read_samples(config.samples, config.split.column)
    held_out = Dataset(config, store, samples).select(
        np.flatnonzero(samples.get_held_out_mask(parse_timestamp(OOT_START)))
    )
    return {
        row.subject.removeprefix("s."): row for row in detect_event_drift(fit_event_references(config, store), held_out)
    }


def make_out_of_time_config(events, fields=ALL_FIELDS):
    samples = pd.merge(
        events[["user"]].drop_duplicates(), pd.Series(["2024-05-19", "2024-07-19"], name="as_of"), "cross"
    )
    return {
        **make_source_config(events, fields, time="time"),
        "samples": {"path": samples, "user": "user", "as_of": "as_of"},
        "split": {"oot_from": OOT_START},
    }


def make_half_held_out_config(events, fields):
    users = events.user.unique()
    samples = pd.DataFrame({"user": users, "test": np.arange(len(users)) >= len(users) // 2})
    return {
        **make_source_config(events, fields),
        "samples": {"path": samples, "user": "user"},
        "split": {"column": "test"},
    }


def pop_unknown_warnings(caplog):
    lines = [record.getMessage() for record in caplog.records if "unknown to the model" in record.getMessage()]
    caplog.clear()
    return lines


def test_detect_event_drift_flags_only_changed_fields(tmp_path):
    events = make_random_events(200)
    is_held_out = events.time >= OOT_START
    events = events.assign(
        due=events.time + pd.Timedelta(days=30),
        postponed=events.time + pd.to_timedelta(np.where(is_held_out, 60, 30), "D"),
        renamed=events.kind.mask(is_held_out & (events.kind < "e"), "new"),
        raised=events.amount + is_held_out,
        reworded=events.note.mask(is_held_out, "paid rent"),
    )
    changed = {"postponed": "time", "renamed": "category", "raised": "amount", "reworded": "text"}
    drift = detect_held_out_drift(make_out_of_time_config(events, ALL_FIELDS | {"due": "time"} | changed), tmp_path)
    assert {name for name, row in drift.items() if row.status == "alert"} == set(changed)
    assert {name for name, row in drift.items() if row.psi < 0.05} >= {*ALL_FIELDS, "due"}
    assert drift["renamed"].unknown == pytest.approx(0.5, abs=0.05)
    assert drift["amount"].unknown is None


def test_detect_event_drift_with_large_vocabulary(tmp_path, caplog):
    rng = np.random.default_rng(0)
    events = pd.DataFrame({"user": np.repeat(np.arange(1000), 20), "shop": rng.integers(2000, size=20_000)})
    events["replaced"] = events.shop + 2000 * (events.user >= 500)
    fields = {name: {"kind": "category", "personal": False} for name in ("shop", "replaced")}
    drift = detect_held_out_drift(make_half_held_out_config(events, fields), tmp_path)
    assert (drift["shop"].status, drift["replaced"].status) == ("ok", "alert")
    assert drift["shop"].unknown > 0.1  # only because of `min_count`

    build_test_store(make_half_held_out_config(events, fields), tmp_path).warn_unk_rate_increases()
    assert ["s.replaced" in line for line in pop_unknown_warnings(caplog)] == [True]


def test_detect_event_drift_tolerates_value_churn(tmp_path):
    events = make_random_events(200)
    events["campaign"] = "week " + events.time.dt.isocalendar().week.astype(str)
    assert (
        detect_held_out_drift(make_out_of_time_config(events, {"campaign": "category"}), tmp_path)["campaign"].status
        == "watch"
    )


def test_detect_event_drift_weights_samples_equally(tmp_path):
    events = pd.concat([make_random_events(200), pd.DataFrame({"user": ["u199"] * 20_000, "kind": "a"})])
    assert detect_held_out_drift(make_half_held_out_config(events, None), tmp_path)["kind"].psi < 0.03


@pytest.mark.integration
def test_unknown_rate_increase_logs_warning(tmp_path, caplog):
    stable_events = make_random_events()
    events = stable_events.assign(kind=stable_events.kind.mask(stable_events.time >= "2024-06-01", "new"))
    run = autorisk.train(make_out_of_time_config(events), tmp_path / "run", [*TINY_OVERRIDES, "train.max_steps=0"])
    assert ["s.kind: 100%" in line for line in pop_unknown_warnings(caplog)] == [True]
    assert run.summary["unk_rate"] == {"s.kind": 0, "s.note": 0}
    assert run.summary["held_out_unk_rate"] == {"s.kind": 1, "s.note": 0}
    stored = json.loads((run.model_directory / "fields.json").read_text())["sources"][0]["fields"]
    assert [field["unk_rate"] for field in stored[:3]] == [0, None, 0]

    model = autorisk.load(run.model_directory)
    early_drift_events = events[events.time < "2024-06-07"]  # too few to show in the rate of all events
    renamed = stable_events[stable_events.time < "2024-05-01"].assign(kind="new")
    for table, warning_count in [(stable_events, 0), (renamed.head(8), 0), (early_drift_events, 1), (renamed, 1)]:
        model.embed(make_source_config(table, ALL_FIELDS, time="time"), as_of="2024-08-01", allow_drift=True)
        assert len(pop_unknown_warnings(caplog)) == warning_count
