"""When an event becomes visible, for each precision and time zone of its timestamp."""

import json
from datetime import datetime

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import autorisk
from autorisk import InputError
from tests.data.builders import make_user_table
from tests.fixtures.builders import (
    TINY_OVERRIDES,
    make_random_events,
    make_source_config,
    parse_timestamp,
    read_source_events,
)
from tests.fixtures.processes import run_cli
from tests.fixtures.stores import build_test_store, list_visible_values


@pytest.mark.parametrize(
    "times",
    [
        ["2024-01-02", "2024-01-03"],
        ["2024-01-02 00:00", "2024-01-03 00:00"],
        ["2024-01-02", "2024-01-03 08:00"],
        ["2024-01-02 00:00", "2024-01-03 08:00"],
    ],
)
def test_date_known_at_end_of_day(tmp_path, times):
    events = make_user_table(*zip("ab", times, strict=True))
    store = build_test_store(make_source_config(events, time="time"), tmp_path)
    assert list_visible_values(store, "u", "2024-01-02 12:00") == []
    assert list_visible_values(store, "u", "2024-01-03") == ["a"]


@pytest.mark.parametrize(
    ("value", "time_format", "period_end"),
    [
        ("2024020309", "%Y%m%d%H", "2024-02-03 10:00"),
        ("202402", "%Y%m", "2024-03-01"),
        ("2024", "%Y", "2025-01-01"),
        (pd.Period("2024-02-03"), None, "2024-02-04"),
        (pd.Period("2024-02"), None, "2024-03-01"),
        (pd.Period("2024Q1"), None, "2024-04-01"),
    ],
)
def test_period_known_at_end_of_period(tmp_path, value, time_format, period_end):
    config = make_source_config(make_user_table(("a", value)), time="time", time_format=time_format)
    store = build_test_store(config, tmp_path)
    assert list_visible_values(store, "u", pd.Timestamp(period_end) - pd.Timedelta(seconds=1)) == []
    assert list_visible_values(store, "u", period_end) == ["a"]


@pytest.mark.parametrize(
    ("time_format", "message"),
    [
        ("%d.%m", "has no year"),
        ("%Y-%M-%d", "has no month"),
        ("%Y-%m %H:%M", "has no day"),
        ("%Y-%m-%d %H:%m", "has %m twice"),
        ("%Y-%m-%d %I:%M", "lose the afternoon"),
        ("%Y-%m-%d %H:%M %p", "lose the afternoon"),
        ("%Y-%W", "week without its day"),
    ],
)
def test_read_events_rejects_lossy_time_format(time_format, message):
    with pytest.raises(InputError, match=message):
        read_source_events(make_user_table(("a", "01.02")), time="time", time_format=time_format)


def test_int96_timestamps_default_to_utc(tmp_path):
    def read_times(timezone, pandas_type=None, **writer_options):
        path = tmp_path / "events.parquet"
        times = pa.array([datetime(2024, 3, 4, 7), datetime(9999, 12, 30)], pa.timestamp("us", timezone))
        table = pa.table({"user": [1, 1], "kind": ["a", "b"], "time": times})
        with pq.ParquetWriter(path, table.schema, use_deprecated_int96_timestamps=True, **writer_options) as writer:
            writer.write_table(table)
            if pandas_type:
                pandas_metadata = {"columns": [{"name": "time", "pandas_type": pandas_type}]}
                writer.add_key_value_metadata({"pandas": json.dumps(pandas_metadata)})
        return [event["time"] for event in read_source_events(path, time="time", timezone="Asia/Shanghai")]

    expected_utc_times = ["2024-03-04T07:00:00Z", "9999-12-30T00:00:00Z"]
    assert read_times("UTC") == expected_utc_times
    assert read_times("UTC", store_schema=False) == expected_utc_times
    # The writer's metadata marks these as naive, so the source's time zone applies.
    assert read_times(None)[0] == "2024-03-03T23:00:00Z"
    assert read_times(None, "datetime", store_schema=False)[0] == "2024-03-03T23:00:00Z"


def test_utc_midnight_known_at_end_of_local_day(tmp_path):
    config = make_source_config(make_user_table(("a", "2024-03-04T00:00Z")), time="time", timezone="America/New_York")
    store = build_test_store(config, tmp_path)
    assert list_visible_values(store, "u", "2024-03-04 23:00-05:00") == []
    assert list_visible_values(store, "u", "2024-03-05 00:00-05:00") == ["a"]


def test_read_events_rejects_local_dates_exported_as_utc():
    config = make_source_config(make_user_table(("a", "2024-03-03T16:00Z")), time="time")
    loans = make_user_table(("2024-03-04 10:00",), columns=["at"])
    config["samples"] = {"path": loans, "user": "user", "as_of": "at", "timezone": "Asia/Shanghai"}
    with pytest.raises(InputError, match="add `timezone: Asia/Shanghai` to the source"):
        list(autorisk.read_events(config))


def test_dst_date_known_at_local_midnight(tmp_path):
    config = make_source_config(make_user_table(("a", "2024-10-27")), time="time", timezone="Europe/Prague")
    store = build_test_store(config, tmp_path)
    assert list_visible_values(store, "u", "2024-10-27 23:30+01:00") == []
    assert list_visible_values(store, "u", "2024-10-28 00:00+01:00") == ["a"]


@pytest.mark.integration
def test_ambiguous_local_cutoff_resolves_to_earliest(tmp_path):
    events = make_user_table(("a", "2024-10-27T00:15:00Z"), ("b", "2024-10-27T00:45:00Z"))
    config = make_source_config(events, time="time")
    config["samples"] = {"path": make_user_table(("2024-10-27 02:30",), columns=["at"]), "user": "user", "as_of": "at"}
    with pytest.raises(InputError, match="set `timezone` under samples"):
        autorisk.check(config)

    config["samples"]["timezone"] = "Europe/Prague"  # where 02:30 occurred twice that night
    run = autorisk.train(config, tmp_path / "run", TINY_OVERRIDES)
    run_cli("embed", run.path, "--out", tmp_path / "vectors.parquet", env={"TZ": "Asia/Tokyo"}, check=True)
    assert run.embed()["events"].to_pylist() == [1]
    assert pd.read_parquet(tmp_path / "vectors.parquet").events.tolist() == [1]


@pytest.mark.integration
def test_embed_reads_midnight_as_date_after_training_on_exact_times(tmp_path):
    run = autorisk.train(make_source_config(make_random_events(), time="time"), tmp_path / "run", TINY_OVERRIDES)
    events = pd.DataFrame({"user": ["u1"], "time": [pd.Timestamp("2024-02-01")], "kind": ["a"]})
    embeddings = run.embed(sources={"s": events}, as_of="2024-02-01 12:00")
    assert embeddings["events"].to_pylist() == [0]
    assert embeddings["as_of"].cast("int64").to_pylist() == [parse_timestamp("2024-02-01 12:00")]
