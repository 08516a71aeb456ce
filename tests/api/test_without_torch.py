"""Commands that do not run the network must not import torch. Each test uses a fresh interpreter."""

import subprocess
import sys

import pandas as pd
import pytest

METHOD = "without_network"
CLI_SCRIPT = """
import sys
from autorisk.cli import app

try:
    app(sys.argv[1:])
except SystemExit as request:
    assert request.code in (0, None), request.code
assert "torch" not in sys.modules, "torch was imported"
"""


def run_without_torch(*arguments):
    """Run a command, assert that it succeeds without importing torch, and return its output."""
    result = subprocess.run([sys.executable, "-c", CLI_SCRIPT, *map(str, arguments)], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def expected_scores(loan_portfolio):
    """Fits and saves the scorer, which the subprocesses then load."""
    return loan_portfolio.run.score("bad", method=METHOD, reasons=2).to_pandas()


def test_init_without_torch(synthetic_config_path):
    paths = [synthetic_config_path.with_name(name) for name in ("transactions.parquet", "loans.csv")]
    assert "sources:" in run_without_torch("init", *paths)


def test_check_without_torch(synthetic_config_path):
    assert "150 users" in run_without_torch("check", synthetic_config_path, "model.blocks=1", "tasks.mlm=0.5")


def test_score_with_reasons_without_torch(loan_portfolio, expected_scores, tmp_path):
    output_path = tmp_path / "scores.parquet"
    options = ["--target", "bad", "--method", METHOD, "--reasons", 2]
    run_without_torch("score", loan_portfolio.run.path, "--out", output_path, *options)
    pd.testing.assert_frame_equal(pd.read_parquet(output_path), expected_scores)


def test_features_of_config_without_torch(synthetic_config_path, tmp_path):
    assert "150 samples" in run_without_torch("features", synthetic_config_path, "--out", tmp_path / "f.parquet")


def test_monitor_without_torch(loan_portfolio, expected_scores, tmp_path):
    run_without_torch("monitor", loan_portfolio.run.path, "--out", tmp_path, "--target", "bad", "--method", METHOD)
    assert (tmp_path / "monitor.html").exists()
