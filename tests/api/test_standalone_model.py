"""A model directory without its run: on the local disk, in object storage, and exported for MLflow."""

import json
import shutil
import subprocess
import sys

import pandas as pd
import pytest

import autorisk
from autorisk import InputError
from autorisk.utils.object_storage import fetch_cached, upload_path
from tests.fixtures.builders import convert_to_records

METHOD = "without_network"
ROW_COUNT = 4
# The wheel precedes the installed package, and the packages that the model does not require must not be imported.
PREDICT_SCRIPT = """
import sys, zipfile, pathlib
model_path, input_path, package_path = sys.argv[1:]
zipfile.ZipFile(next(pathlib.Path(model_path).glob("wheels/*.whl"))).extractall(package_path)
sys.path.insert(0, package_path)
import autorisk, json, mlflow.pyfunc, pandas as pd
assert autorisk.__file__.startswith(package_path)
model = mlflow.pyfunc.load_model(model_path)
rows = pd.DataFrame(json.loads(pathlib.Path(input_path).read_text()))
assert list(model.predict(rows[-1:])) == model.metadata.signature.outputs.input_names()
print(model.predict(rows, params={"reasons": 1}).to_json(orient="records"))
assert not {"torch", "einops", "lightning", "faiss", "tensorboardX", "typer"} & sys.modules.keys()
"""


@pytest.fixture(scope="module")
def expected_scores(synthetic_run, synthetic_tables):
    return synthetic_run.score(samples=synthetic_tables[1][:ROW_COUNT], method=METHOD, reasons=1).to_pandas()


def test_model_directory_scores_without_config(synthetic_run, synthetic_tables, expected_scores, tmp_path):
    sources, loans = synthetic_tables
    model = autorisk.load(shutil.copytree(synthetic_run.model_directory, tmp_path / "model"))
    actual = model.score(samples=loans[:ROW_COUNT], sources=sources, method=METHOD, reasons=1).to_pandas()
    pd.testing.assert_frame_equal(actual.drop(columns="trained_on"), expected_scores.drop(columns="trained_on"))
    with pytest.raises(InputError, match="add --source transactions=PATH"):
        model.score(samples=loans, sources={"sms": sources["sms"]}, method=METHOD)


def test_model_and_output_in_object_storage(synthetic_run, synthetic_tables, expected_scores, s3_bucket):
    sources, loans = synthetic_tables
    upload_path(synthetic_run.model_directory, f"{s3_bucket}/model")
    output_url = f"{s3_bucket}/scores.parquet"
    autorisk.score(f"{s3_bucket}/model", out=output_url, samples=loans[:ROW_COUNT], sources=sources, method=METHOD)
    assert list(pd.read_parquet(fetch_cached(output_url)).probability) == list(expected_scores.probability)
    with pytest.raises(InputError, match="is one of the input files"):
        autorisk.score(synthetic_run, out=output_url, samples=output_url)
    with pytest.raises(InputError, match="is read-only"), autorisk.load(f"{s3_bucket}/model").run_directory.lock():
        pass
    with pytest.raises(InputError, match="a run needs a file system"):
        autorisk.train({}, f"{s3_bucket}/run")


def test_exported_model_gives_same_scores(synthetic_run, synthetic_tables, expected_scores, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    sources, loans = synthetic_tables
    model_path = tmp_path / "exported"
    autorisk.export(synthetic_run, model_path, method=METHOD)
    requirements = (model_path / "requirements.txt").read_text()
    assert "lightgbm==" in requirements
    assert "torch" not in requirements
    assert len(list(model_path.glob("data/*/model/scorers/*"))) == 1
    with pytest.raises(InputError, match="is not empty"):
        autorisk.export(synthetic_run, model_path, method=METHOD)

    rows = [
        loan
        | {name: convert_to_records(table[table.account_id == loan["account_id"]]) for name, table in sources.items()}
        for loan in convert_to_records(loans[:ROW_COUNT])
    ]
    rows += [rows[0], rows[0] | {name: [] for name in sources}]  # the same applicant twice, and without events
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    command = [sys.executable, "-c", PREDICT_SCRIPT, model_path, tmp_path / "rows.json", tmp_path / "packages"]
    result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    actual = pd.DataFrame(json.loads(result.stdout))
    columns = ["events", "probability", "reason_1"]
    expected = expected_scores.loc[[*range(ROW_COUNT), 0], columns].reset_index(drop=True)
    pd.testing.assert_frame_equal(actual[:-1][columns], expected, check_dtype=False)
    assert actual.events.iloc[-1] == 0


def test_export_with_network_requires_torch(synthetic_run, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    requirements = autorisk.export(synthetic_run, tmp_path / "exported", method="vectors_logistic")
    assert any(requirement.startswith("torch==") for requirement in requirements)
