import shutil

import numpy as np
import pandas as pd
import pyarrow.ipc
import pytest
from lightgbm import LGBMClassifier

import autorisk
from autorisk import InputError
from tests.fixtures.builders import ALL_FIELDS, make_random_events, make_source_config


@pytest.fixture
def events():
    return make_random_events()


@pytest.fixture
def config(events):
    samples = pd.DataFrame({"user": [f"u{index}" for index in range(60, -1, -1)], "at": "2024-05-01"})
    config = make_source_config(events, ALL_FIELDS, time="time")
    return config | {"samples": {"path": samples, "user": "user", "as_of": "at"}, "scorer": {"windows": ["30d"]}}


def test_config_features_are_point_in_time_and_in_order(config, events, tmp_path):
    assert autorisk.write_features(config, tmp_path / "f.parquet", dictionary=tmp_path / "d.csv") == 61
    features = pd.read_parquet(tmp_path / "f.parquet")
    dictionary = pd.read_csv(tmp_path / "d.csv")
    assert list(features) == ["user", "as_of", *dictionary.name]
    assert list(features.user) == list(config["samples"]["path"].user)
    assert all(name.startswith(f"{field}.") for name, field in zip(dictionary.name, dictionary.field, strict=True))

    [name] = dictionary.query("field == 's.amount' and statistic == 'sum' and window == '30d' and value.isna()").name
    sums = events.query("'2024-04-01' <= time < '2024-05-01'").groupby("user").amount.sum()
    np.testing.assert_allclose(features.set_index("user")[name][sums.index], sums, atol=1e-4)
    LGBMClassifier(n_estimators=1, verbose=-1).fit(features[dictionary.name], np.arange(61) % 2)


def test_formats_hold_same_values(config, tmp_path):
    for suffix in ("parquet", "csv", "arrow"):
        autorisk.write_features(config, tmp_path / f"f.{suffix}")
    expected = pd.read_parquet(tmp_path / "f.parquet")
    pd.testing.assert_frame_equal(pyarrow.ipc.open_file(tmp_path / "f.arrow").read_pandas(), expected)
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "f.csv", parse_dates=["as_of"]), expected, check_dtype=False)


@pytest.mark.parametrize(
    ("output", "dictionary", "message"),
    [("f.txt", None, "is not the name of"), ("f.csv", "f.csv", "is also --out"), ("oss://a/f.csv", None, "s3://")],
)
def test_invalid_output_rejected(config, tmp_path, monkeypatch, output, dictionary, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=message):
        autorisk.write_features(config, output, dictionary=dictionary)
    assert not list(tmp_path.iterdir())


def test_run_config_and_model_directory_agree(synthetic_run, synthetic_config_path, synthetic_tables, tmp_path):
    sources, loans = synthetic_tables
    expected = synthetic_run.features()
    assert expected.column_names[3:] == synthetic_run.describe_features()["name"].to_pylist()
    autorisk.write_features(synthetic_config_path, tmp_path / "f.parquet")
    pd.testing.assert_frame_equal(pd.read_parquet(tmp_path / "f.parquet"), expected.to_pandas())

    model = autorisk.load(shutil.copytree(synthetic_run.model_directory, tmp_path / "model"))
    actual = model.features(sources=sources, samples=loans[7:8].drop(columns="default"))
    pd.testing.assert_frame_equal(actual.to_pandas(), expected[7:8].to_pandas(), atol=1e-4)
    shutil.rmtree(tmp_path / "model/features")
    with pytest.raises(InputError, match="run `autorisk features` once on the run"):
        model.describe_features()


def test_run_without_saved_aggregates_selects_them(synthetic_run, tmp_path):
    path = shutil.copytree(synthetic_run.path, tmp_path / "run", ignore=shutil.ignore_patterns("features"))
    assert autorisk.load(path).describe_features() == synthetic_run.describe_features()
