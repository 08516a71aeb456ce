import json
import shutil

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import autorisk
from autorisk import InputError
from tests.fixtures.builders import ALL_FIELDS, TINY_OVERRIDES, make_random_events, make_source_config, stack_vectors
from tests.fixtures.processes import run_cli

pytestmark = pytest.mark.integration


def test_embed_writes_one_row_per_sample_in_order(synthetic_config_path, synthetic_run, tmp_path):
    loans = pd.read_csv(synthetic_config_path.with_name("loans.csv")).iloc[::-1][
        ["account_id", "loan_id", "applied_at"]
    ]
    loans.loc[len(loans)] = [999_999, "unknown", "2024-03-01 10:00:00"]
    loans.to_csv(tmp_path / "new.csv", index=False)
    assert autorisk.embed(synthetic_run.path, tmp_path / "vectors.parquet", samples=tmp_path / "new.csv") == len(loans)

    table = pq.read_table(tmp_path / "vectors.parquet")
    assert table.column_names == ["user", "id", "as_of", "events", "vector"]
    assert (table["user"].type, table["vector"].type) == (pa.string(), pa.list_(pa.float32()))
    assert table["id"].to_pylist() == loans.loan_id.tolist()
    assert table["events"][-1].as_py() == 0
    assert np.isfinite(stack_vectors(table)).all()
    np.testing.assert_allclose(stack_vectors(table)[-2::-1], stack_vectors(synthetic_run.embed()), atol=1e-4)


@pytest.mark.parametrize("attention", ["block", "fixed"])
def test_embed_independent_of_batch_composition(tmp_path, attention):
    short_history = make_random_events(1, 3).assign(user="short")
    long_history = make_random_events(1, 4000).assign(user="long")
    overrides = [*TINY_OVERRIDES, "model.max_events=4000", f"model.attention={attention}"]
    run = autorisk.train(make_source_config(make_random_events(), ALL_FIELDS, time="time"), tmp_path / "run", overrides)
    batched = run.embed(sources={"s": pd.concat([short_history, long_history])})
    assert batched["events"].to_pylist() == [4000, 3]
    expected = [stack_vectors(run.embed(sources={"s": rows}))[0] for rows in (long_history, short_history)]
    np.testing.assert_allclose(stack_vectors(batched), expected, atol=1e-4)


def test_embed_ignores_row_order_of_unordered_source(tmp_path):
    rows = make_random_events()
    overrides = [*TINY_OVERRIDES, "model.max_events=30"]
    run = autorisk.train(make_source_config(rows, ordered=False), tmp_path / "run", overrides)
    shuffled = run.embed(sources={"s": rows.sample(frac=1, random_state=0)})
    assert np.array_equal(stack_vectors(shuffled), stack_vectors(run.embed()))


def test_embed_accepts_empty_source(synthetic_config_path, synthetic_run, synthetic_tables):
    sources, loans = synthetic_tables
    empty_sms = pq.read_table(synthetic_config_path.with_name("sms.parquet"))[:0]
    samples_path = synthetic_config_path.with_name("loans.csv")
    with_sms = synthetic_run.embed()
    without_sms = synthetic_run.embed(sources={"sms": empty_sms}, samples=samples_path, allow_drift=True)

    config = synthetic_run.read_table_config().sources["sms"]
    pairs = loans.merge(sources["sms"], left_on="account_id", right_on=config.user)
    visible_pairs = pairs[pd.to_datetime(pairs[config.time]) < pd.to_datetime(pairs.applied_at)]
    sms_counts = visible_pairs.groupby("loan_id").size().reindex(loans.loan_id, fill_value=0).to_numpy()
    event_counts = with_sms["events"].to_numpy()
    is_complete = event_counts < synthetic_run.max_events  # Otherwise other sources take over the freed capacity.
    assert sms_counts[is_complete].any()
    np.testing.assert_array_equal(
        without_sms["events"].to_numpy()[is_complete], (event_counts - sms_counts)[is_complete]
    )
    differences = np.abs(stack_vectors(without_sms) - stack_vectors(with_sms)).max(axis=1)
    np.testing.assert_array_equal(differences > 1e-3, sms_counts > 0)


@pytest.fixture
def model_directory(synthetic_run, tmp_path):
    """A copy of the model directory, outside its run directory."""
    return shutil.copytree(synthetic_run.model_directory, tmp_path / "model")


def test_model_directory_loads_without_run_directory(synthetic_config_path, synthetic_run, model_directory):
    model = autorisk.load(model_directory)
    assert model.embed(synthetic_config_path).equals(synthetic_run.embed())
    with pytest.raises(InputError, match="--config"):
        model.embed()
    with pytest.raises(InputError, match="the model needs 'sms'"):
        model.embed(synthetic_config_path.with_name("transactions.yaml"))


def test_load_rejects_truncated_weights(model_directory):
    (model_directory / "weights.safetensors").write_bytes(b"truncated")
    with pytest.raises(InputError, match="not a valid model directory"):
        autorisk.load(model_directory)


def test_load_rejects_newer_format(model_directory):
    (model_directory / "model.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(InputError, match="format 99"):
        autorisk.load(model_directory)


def test_load_rejects_modified_settings(model_directory):
    metadata_path = model_directory / "model.json"
    metadata_path.write_text(metadata_path.read_text().replace('"max_events": 256', '"max_events": 8'))
    with pytest.raises(InputError, match="do not match their fingerprint"):
        autorisk.load(model_directory)


def test_embed_bf16_approximates_fp32(synthetic_run):
    errors = stack_vectors(synthetic_run.embed(precision="bf16")) - stack_vectors(synthetic_run.embed())
    assert 0 < np.abs(errors).max() < 0.1


def test_embed_rejects_input_file_as_output(synthetic_config_path, synthetic_run):
    with pytest.raises(InputError, match="one of the input files"):
        autorisk.embed(synthetic_run.path, synthetic_config_path.with_name("sms.parquet"))


def test_embed_reports_unknown_users_and_rejects_stripped_zeros(tmp_path, caplog):
    rows = make_random_events().assign(user=lambda events: events.user.str.replace("u", "00"))
    run = autorisk.train(make_source_config(rows, time="time"), tmp_path / "run", TINY_OVERRIDES)
    assert run.embed(samples=pd.DataFrame({"user": ["007", "7", "new"]}))["events"].to_pylist() == [40, 0, 0]
    assert "2 of 3 samples are of users in no source" in caplog.text
    with pytest.raises(InputError, match="have user '7' where the sources have '007'"):
        run.embed(samples=pd.DataFrame({"user": [999, 7]}))


def test_embed_cli_replaces_source(synthetic_run, synthetic_tables, tmp_path):
    sources, _ = synthetic_tables
    sms_path = tmp_path / "sms.parquet"
    output_path = tmp_path / "vectors.parquet"
    sources["sms"][::2].to_parquet(sms_path)
    arguments = ["embed", synthetic_run.path, "--as-of", "2025-01-01", "--source", f"sms={sms_path}", "--out"]
    assert run_cli(*arguments, output_path).returncode == 0
    expected_counts = synthetic_run.embed(sources={"sms": sms_path}, as_of="2025-01-01")["events"].to_pylist()
    assert list(pd.read_parquet(output_path).events) == expected_counts
    assert sum(expected_counts) < sum(synthetic_run.embed(as_of="2025-01-01")["events"].to_pylist())
    assert "is one of the input files" in run_cli(*arguments, sms_path).stderr
