"""Test the installed package outside the checkout."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from tests.fixtures.builders import (
    TINY_OVERRIDES,
)

CHECKOUT = Path(__file__).parents[2]
PRINT_TASK_WEIGHTS_SCRIPT = """
import json, autorisk.tasks
print(json.dumps([autorisk.tasks.__file__, autorisk.load("run").task_weights("wait")["head.weight"].tolist()]))
"""


def run_process(*arguments, **options):
    result = subprocess.run(list(map(str, arguments)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


def list_ignored_names(directory, names):
    ignored = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist", "runs")(directory, names)
    return ignored | {"data"} if Path(directory) == CHECKOUT else ignored


def write_documented_packages(directory):
    """Write each block of plugins.md that starts with a file's path, and return the package directories."""
    for name, content in re.findall(r"(?s)```\w+\n# (\S+/\S+)\n(.*?)```", (CHECKOUT / "docs/plugins.md").read_text()):
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(content)
    return sorted(directory.iterdir())


@pytest.mark.integration
@pytest.mark.parametrize("install_method", ["wheel", "git"])
def test_installed_package_trains_with_documented_plugins(tmp_path, install_method):
    source_directory = tmp_path / "source"
    site_directory = tmp_path / "site"
    working_directory = tmp_path / "work"
    shutil.copytree(CHECKOUT, source_directory, symlinks=True, ignore=list_ignored_names)
    if install_method == "wheel":
        run_process(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path / "dist", source_directory)
        requirement = next((tmp_path / "dist").glob("*.whl"))
    else:
        git = ["git", "-C", source_directory, "-c", "user.name=test", "-c", "user.email=test@example.com"]
        for step in (["init"], ["add", "."], ["commit", "-m", "test"]):
            run_process(*git, *step)
        requirement = f"git+{source_directory.as_uri()}"
    run_process(
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-build-isolation",
        "--target",
        site_directory,
        requirement,
    )
    assert {path.name for path in site_directory.iterdir() if path.suffix != ".dist-info"} == {"autorisk", "bin"}

    packages = write_documented_packages(tmp_path / "plugins")
    assert [package.name for package in packages] == ["sign-field", "wait-task"]
    run_process(
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-build-isolation",
        "--target",
        site_directory,
        *packages,
    )
    working_directory.mkdir()
    (working_directory / "tasks.py").write_text("raise SystemExit('the user has a tasks.py too')")
    process_options = {
        "cwd": working_directory,
        "env": {**os.environ, "PYTHONPATH": os.pathsep.join([str(working_directory), str(site_directory)])},
    }
    program = site_directory / "bin" / "autorisk"
    run_process(program, "synth", "lender", "--users", 30, **process_options)
    plugins = ["sources.transactions.fields.amount=sign", "tasks={wait: {weight: 0.5, bins: 7}}"]
    run_process(program, "train", "lender/config.yaml", "--out", "run", *TINY_OVERRIDES, *plugins, **process_options)
    run_process(program, "embed", "run", "--out", "v.parquet", **process_options)
    assert len(pd.read_parquet(working_directory / "v.parquet")) == 30

    module_path, head_weights = json.loads(
        run_process(sys.executable, "-c", PRINT_TASK_WEIGHTS_SCRIPT, **process_options)
    )
    assert str(site_directory) in module_path
    assert np.shape(head_weights) == (7, 32)  # `bins` by `hidden`
    assert np.any(head_weights)  # initialised to zero, so these are the trained weights
