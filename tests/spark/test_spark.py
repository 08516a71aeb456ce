"""Tests on a local Spark cluster with two executor processes."""

import sys
from contextlib import chdir

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyspark.sql import SparkSession

import autorisk
import autorisk.spark
from autorisk import InputError
from autorisk.io.parsing.timestamps import TimestampKind
from autorisk.spark.executor import iter_input_tables
from autorisk.spark.job import parse_partition_count
from tests.fixtures.builders import (
    ALL_FIELDS,
    TINY_OVERRIDES,
    make_random_events,
    make_source_config,
    stack_vectors,
)
from tests.fixtures.mixed_batches import SCORE_OPTIONS, assert_same_score, make_mixed_batch

pytestmark = pytest.mark.integration

MASTER_URL = "local-cluster[2,1,1024]"


@pytest.fixture(scope="module")
def session():
    with pytest.MonkeyPatch.context() as patch:
        settings = {"SPARK_LOCAL_IP": "127.0.0.1", "SPARK_SCALA_VERSION": "2.13", "PYSPARK_PYTHON": sys.executable}
        for name, value in settings.items():
            patch.setenv(name, value)
        builder = SparkSession.builder.master(MASTER_URL).config("spark.ui.enabled", "false")
        builder = builder.config("spark.sql.session.timeZone", "Asia/Tokyo").config("spark.sql.shuffle.partitions", 2)
        with builder.getOrCreate() as session:
            yield session


@pytest.fixture(scope="module")
def tied_time_run(tmp_path_factory):
    """A run, its events (tied times, in three files) and its samples (two for each user; one user has no events)."""
    directory = tmp_path_factory.mktemp("tied")
    rows = make_random_events(30).sample(frac=1, random_state=0).assign(time=lambda frame: frame.time.dt.floor("14D"))
    for number in range(3):
        rows[400 * number : 400 * (number + 1)].to_csv(directory / f"part{number}.csv", index=False, sep=";")
    samples = pd.DataFrame({"user": [f"u{n}" for n in range(31)] * 2, "at": ["2024-06-01"] * 31 + ["2024-03-01"] * 31})
    config = make_source_config(str(directory / "part*.csv"), ALL_FIELDS, time="time")
    config["samples"] = {"path": samples, "user": "user", "as_of": "at"}
    return autorisk.train(config, directory / "run", TINY_OVERRIDES), rows, samples


def test_embed_files_matches_local(session, tied_time_run, tmp_path):
    run, _, samples = tied_time_run
    assert autorisk.embed(run, tmp_path / "v.parquet", spark=MASTER_URL) == len(samples)
    actual = pd.read_parquet(tmp_path / "v.parquet")
    expected = run.embed().to_pandas()
    pd.testing.assert_frame_equal(actual.drop(columns="vector"), expected.drop(columns="vector"))
    np.testing.assert_allclose(np.stack(actual.vector), np.stack(expected.vector), atol=1e-4)
    assert actual.events.min() == 0


def test_embed_dataframes_matches_local(session, tied_time_run):
    run, rows, _ = tied_time_run
    events = session.createDataFrame(rows)
    with pytest.raises(InputError, match="cast it to timestamp_ntz"):
        autorisk.spark.embed(run, {"s": events}, as_of="2024-05-01")
    events = events.withColumn("time", events.time.cast("timestamp_ntz"))
    frame = autorisk.spark.embed(run.model_directory, {"s": events}, as_of="2024-05-01", buckets=3)
    expected = run.embed(sources={"s": rows}, as_of="2024-05-01")
    np.testing.assert_allclose(stack_vectors(frame.toArrow().sort_by("user")), stack_vectors(expected), atol=1e-4)


def test_score_with_reasons_matches_local(session, synthetic_config_path, synthetic_run, synthetic_tables):
    stems = {"transactions": "transactions", "sms": "sms", "applist": "apps"}
    loans = synthetic_tables[1][:9]
    sources = {
        name: session.read.parquet(str(synthetic_config_path.with_name(f"{stem}.parquet")))
        for name, stem in stems.items()
    }
    options = {"method": "everything", "reasons": 1}
    actual = autorisk.spark.score(
        synthetic_run, sources, session.createDataFrame(loans), buckets=2, **options
    ).toPandas()
    expected = synthetic_run.score(samples=loans, **options).to_pandas()
    pd.testing.assert_frame_equal(actual.sort_values("id", ignore_index=True), expected, atol=1e-3, check_dtype=False)


def test_score_is_independent_of_batch(session, synthetic_run, synthetic_tables, tmp_path):
    alone, mixed = make_mixed_batch(synthetic_tables, seed=1)
    sources = {}
    for name, rows in mixed.sources.items():
        rows.to_parquet(tmp_path / f"{name}.parquet")
        sources[name] = session.read.parquet(str(tmp_path / f"{name}.parquet"))
    loans = session.createDataFrame(mixed.loans)
    scores = autorisk.spark.score(synthetic_run, sources, loans, buckets=1, **SCORE_OPTIONS).toPandas()
    expected = synthetic_run.score(sources=alone.sources, samples=alone.loans, **SCORE_OPTIONS).to_pandas()
    assert_same_score(scores, expected)


def test_score_csv_escapes_formulas(session, synthetic_run, synthetic_tables, tmp_path):
    synthetic_tables[1][:5].assign(loan_id='=cmd("x")').to_csv(tmp_path / "new.csv", index=False)
    for name, spark in {"spark.csv": MASTER_URL, "local.csv": None}.items():
        autorisk.score(synthetic_run, "default", tmp_path / name, samples=tmp_path / "new.csv", spark=spark)
    actual = pd.concat(map(pd.read_csv, sorted(tmp_path.glob("spark.csv/part*"))), ignore_index=True)
    pd.testing.assert_frame_equal(actual, pd.read_csv(tmp_path / "local.csv"), atol=1e-3)


def test_embed_validates_inputs_across_buckets(session, tied_time_run):
    run, rows, _ = tied_time_run
    events = session.createDataFrame(rows.assign(amount=rows.amount * 100, time=rows.time.astype(str)))
    with pytest.raises(InputError, match=r"s\.amount: the typical size is about \d+.* against 0\.\d+ in training"):
        autorisk.spark.embed(run, {"s": events}, as_of="2024-06-01", buckets=8)


def test_score_numeric_target_excludes_future_samples(session, loan_portfolio, tmp_path):
    options = {"as_of": "2024-08-01", "method": "aggregates", "allow_drift": True}
    autorisk.score(loan_portfolio.run, "loss", tmp_path / "s.parquet", spark=MASTER_URL, **options)
    expected = loan_portfolio.run.score("loss", **options).to_pandas()
    assert len(expected) < len(loan_portfolio.loans)
    pd.testing.assert_frame_equal(pd.read_parquet(tmp_path / "s.parquet"), expected, atol=1e-3)


def test_embed_unwraps_executor_input_error(session, tied_time_run, tmp_path):
    (tmp_path / "bad.csv").write_text("user,at\nu1,soon\n")
    with pytest.raises(InputError, match=r"bad\.csv: row 1.*'soon'"):
        autorisk.embed(tied_time_run[0], tmp_path / "v.parquet", samples=tmp_path / "bad.csv", spark=MASTER_URL)
    assert [path.name for path in tmp_path.iterdir()] == ["bad.csv"]


def test_features_match_local(session, tied_time_run, tmp_path):
    run, rows, samples = tied_time_run
    expected = run.features()
    assert autorisk.write_features(run.run_directory.read_config(), tmp_path / "f.parquet", spark=MASTER_URL) == 62
    pd.testing.assert_frame_equal(pq.read_table(tmp_path / "f.parquet").to_pandas(), expected.to_pandas(), atol=1e-4)

    events = session.createDataFrame(rows.assign(time=rows.time.astype(str)))
    frame = autorisk.spark.features(run.model_directory, {"s": events}, session.createDataFrame(samples))
    order = [("user", "ascending"), ("as_of", "ascending")]
    actual = frame.toArrow().sort_by(order).to_pandas()
    pd.testing.assert_frame_equal(actual, expected.sort_by(order).to_pandas(), atol=1e-4)


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_output_that_driver_cannot_read_is_error(session, tied_time_run, tmp_path):
    # The path names another directory in each process, as it does on machines without a shared file system.
    with chdir(tmp_path), pytest.raises(InputError, match=r"the driver cannot read (\d) of the \1 files"):
        autorisk.write_features(tied_time_run[0], "/proc/self/cwd/f.parquet", spark=MASTER_URL)
    assert not list(tmp_path.iterdir())


def test_nested_timestamps_lose_session_timezone(session, tied_time_run):
    frame = session.sql("select array(named_struct('time', timestamp '2024-01-01 00:00:00Z')) as items")
    zoned_type = pa.struct({"time": pa.timestamp("us", "Asia/Tokyo")})
    batch = pa.record_batch({"items": pa.array([[{"time": 0}]], pa.list_(zoned_type))})
    for kind, timezone in {TimestampKind.NAIVE: None, TimestampKind.ZONED: "UTC"}.items():
        [table] = iter_input_tables(iter([batch]), kind)
        assert table["items"].type.value_type == pa.struct({"time": pa.timestamp("us", timezone)})
    with pytest.raises(InputError, match="column 'time' depends on the session's time zone"):
        autorisk.spark.embed(tied_time_run[0], {"s": frame.toDF("time")}, as_of="2024-05-01")


def test_auto_partition_count_uses_default():
    assert [parse_partition_count(setting) for setting in ("auto", None, "16")] == [200, 200, 16]


def test_session_error_omits_token(session, tied_time_run, tmp_path):
    with pytest.raises(InputError, match="cannot create a session") as error:
        autorisk.embed(tied_time_run[0], tmp_path / "v.parquet", spark="sc://127.0.0.1:no-port/;token=hunter2")
    assert "hunter2" not in str(error.value)
