"""Pins the stored keys of the current formats.

A failure means that a stored format changed. Increment its version, add a migration and a stored run, and then update
`current_format.json` with `python -m tests.migrations.test_current_format`.
"""

import re
import shutil
import tempfile
from pathlib import Path

import pytest
from safetensors import safe_open

import autorisk
from autorisk.utils.serialization import read_json, write_json

STORED_RUNS = Path(__file__).parents[1] / "fixtures/stored_runs"
SNAPSHOT_PATH = Path(__file__).with_name("current_format.json")
FIXTURE_NAMES = ["format_2_causal", "format_2_published"]
VERSION_KEYS = ("format", "format_version")


def train_current_run(name, directory):
    """Train, fine-tune and score with the config and data of a stored run."""
    shutil.copytree(STORED_RUNS / name, directory)
    config = autorisk.load(directory / "run").run_directory.read_config().model_dump()
    config["train"] |= {"max_steps": 2, "tune_minutes": 0}
    run = autorisk.train(config, directory / "current")
    autorisk.finetune(run, "default", max_steps=1)
    run.score("default", method="everything", reasons=1)
    return run


def iter_json_keys(content):
    """Yield the keys at every depth, except those of a tokenizer, whose format belongs to its library."""
    if isinstance(content, list):
        for item in content:
            yield from iter_json_keys(item)
    elif isinstance(content, dict):
        for key, value in content.items():
            yield f"{key}={value}" if key in VERSION_KEYS else key
            if key != "tokenizer":
                yield from iter_json_keys(value)


def list_stored_keys(run):
    """Return the JSON keys or tensor names of each file, by its path in the run. Hashes and indices become `*`."""
    stored_keys = {}
    for path in [*run.model_directory.rglob("*"), run.run_directory.store_directory / "store.json"]:
        if path.suffix == ".json" and path.name != "tables.json":  # its keys are those of the config
            keys = set(iter_json_keys(read_json(path)))
        elif path.suffix == ".safetensors":
            with safe_open(path, "numpy") as file:
                keys = {re.sub(r"\b\d+\b", "*", key) for key in file.keys()}  # noqa: SIM118 (not iterable)
        else:
            continue
        relative_path = re.sub(r"[0-9a-f]{16}", "*", path.relative_to(run.path).as_posix())
        stored_keys[relative_path] = sorted(keys)
    return dict(sorted(stored_keys.items()))


@pytest.mark.integration
@pytest.mark.parametrize("name", FIXTURE_NAMES)
def test_stored_keys_match_snapshot(tmp_path, name):
    actual = list_stored_keys(train_current_run(name, tmp_path / "copy"))
    expected = read_json(SNAPSHOT_PATH)[name]
    assert list(actual) == list(expected)
    for path, expected_keys in expected.items():
        assert actual[path] == expected_keys, path


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        runs = {name: train_current_run(name, Path(temporary_directory, name)) for name in FIXTURE_NAMES}
        write_json(SNAPSHOT_PATH, {name: list_stored_keys(run) for name, run in runs.items()})
