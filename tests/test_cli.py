import json
import subprocess
import sys

import pandas as pd
import pytest

from tests.fixtures.builders import TINY_OVERRIDES, make_source_config
from tests.fixtures.processes import run_cli


@pytest.mark.integration
def test_cli_runs_synth_check_train_embed(tmp_path):
    def run_checked(*arguments):
        return run_cli(*arguments, cwd=tmp_path, check=True).stdout

    assert "synthetic" in run_checked("synth", "lender", "--users", 40)
    assert "40 users" in run_checked("check", "lender/config.yaml")
    first_event = json.loads(run_checked("check", "lender/sms.yaml", "--events").splitlines()[0])
    assert list(first_event) == ["source", "user", "time", "fields"]
    run_checked("train", "lender/config.yaml", "--out", "run", *TINY_OVERRIDES)
    summary = json.loads((tmp_path / "run" / "train.json").read_text())
    assert {"events_seen", "prepare_seconds", "train_seconds", "steps", "validation_loss", "unk_rate"} <= summary.keys()
    run_checked("embed", "run", "--out", "v.parquet", "--as-of", "2024-01-01")
    assert set(pd.read_parquet(tmp_path / "v.parquet").as_of) == {pd.Timestamp("2024-01-01")}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train", "c.yaml", "--out", "runs/a"], "row 2 (line 3): column 'amount' has 'lots'"),
        (["train", "c.yaml", "--out", "runs/a", "model.hiden=3"], "did you mean 'hidden'"),
        (["train", "c.yaml", "--out", "runs/a", "sources.s.path=absent.csv"], "absent.csv: no such file"),
        (["check", "absent.yaml"], "absent.yaml: No such file"),
        (["embed", "absent", "--out", "v.parquet"], "holds no trained model"),
        (["synth", "."], "not empty"),
    ],
)
def test_cli_reports_input_error_in_one_line_without_leftovers(tmp_path, arguments, message):
    (tmp_path / "e.csv").write_text("user,amount\n1,2\n1,lots\n")
    (tmp_path / "c.yaml").write_text(json.dumps(make_source_config("e.csv", {"amount": "amount"})))
    result = run_cli(*arguments, cwd=tmp_path)
    assert (result.returncode, len(result.stderr.splitlines())) == (2, 1)
    assert message in result.stderr
    assert sorted(path.name for path in tmp_path.iterdir()) == ["c.yaml", "e.csv"]


def test_cli_import_excludes_torch():
    code = "import sys, autorisk.cli, autorisk.api.train; sys.exit(bool({'torch', 'duckdb'} & sys.modules.keys()))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
