"""Spark with object storage. The command runs in its own process, so its executors inherit the test endpoint."""

import json

import pandas as pd
import pytest

import autorisk
from autorisk.utils.object_storage import fetch_cached, list_objects, upload_path
from tests.fixtures.builders import ALL_FIELDS, make_random_events, make_source_config
from tests.fixtures.processes import run_cli


@pytest.mark.integration
def test_features_from_and_to_object_storage(s3_bucket, tmp_path, monkeypatch):
    monkeypatch.setenv("SPARK_LOCAL_IP", "127.0.0.1")
    make_random_events(30, 10).to_parquet(tmp_path / "events.parquet")
    upload_path(tmp_path / "events.parquet", f"{s3_bucket}/events.parquet")
    output_url = f"{s3_bucket}/features.parquet"
    upload_path(tmp_path / "events.parquet", f"{output_url}/part-00007.parquet")  # left by a previous job
    config = make_source_config(f"{s3_bucket}/events.parquet", ALL_FIELDS, time="time")
    (tmp_path / "config.yaml").write_text(json.dumps(config))

    result = run_cli("features", "config.yaml", "--out", output_url, "--spark", "local[1]", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert list(list_objects(output_url)) == ["_SUCCESS", "part-00000.parquet"]
    autorisk.write_features(config, tmp_path / "expected.parquet")
    expected = pd.read_parquet(tmp_path / "expected.parquet")
    pd.testing.assert_frame_equal(pd.read_parquet(fetch_cached(output_url)), expected, atol=1e-4)
