"""Event stores and schemas of older formats."""

import shutil
from pathlib import Path

import pytest

import autorisk
from autorisk import InputError
from autorisk.config import load_config
from autorisk.data.build import build_inference_store, prepare_training_store
from autorisk.data.dataset import DataSelection
from autorisk.data.schema_io import SCHEMA_FORMAT_VERSION, load_schema, save_schema
from autorisk.data.store_metadata import STORE_FORMAT_VERSION, StoreMetadata
from autorisk.migrations.event_store import migrate_store_metadata
from autorisk.migrations.schema import migrate_schema
from autorisk.utils.serialization import read_json, write_json
from tests.fixtures.stores import list_visible_values

STORED_RUNS = Path(__file__).parents[1] / "fixtures/stored_runs"
for_each_stored_run = pytest.mark.parametrize("name", ["format_1", "format_2_causal", "format_2_published"])


@for_each_stored_run
def test_migrate_schema_matches_current_writer(tmp_path, name):
    directory = STORED_RUNS / name / "run/model"
    save_schema(load_schema(directory), tmp_path)
    migrated = migrate_schema(read_json(directory / "fields.json"), 2)
    assert migrated == read_json(tmp_path / "fields.json")
    assert migrated["format_version"] == SCHEMA_FORMAT_VERSION


@for_each_stored_run
def test_migrate_store_metadata_matches_current_writer(tmp_path, name):
    directory = STORED_RUNS / name / "run/store"
    StoreMetadata.load(directory).save(tmp_path)
    assert migrate_store_metadata(read_json(directory / "store.json"), 2) == read_json(tmp_path / "store.json")


def test_load_store_metadata_rejects_newer_format(tmp_path):
    write_json(tmp_path / "store.json", {"format_version": STORE_FORMAT_VERSION + 1})
    with pytest.raises(InputError, match="upgrade autorisk"):
        StoreMetadata.load(tmp_path)


@pytest.mark.parametrize(("name", "is_reused"), [("format_1", False), ("format_2_causal", True)])
def test_open_dataset_reuses_store_only_with_current_parsing_rules(name, is_reused):
    run = autorisk.load(STORED_RUNS / name / "run")
    with run.open_dataset(DataSelection()) as dataset:
        assert (dataset.store.directory == run.run_directory.store_directory) == is_reused


def test_prepare_training_store_rebuilds_older_format(tmp_path):
    directory = shutil.copytree(STORED_RUNS / "format_2_causal", tmp_path / "copy")
    run_directory = autorisk.load(directory / "run").run_directory
    store = prepare_training_store(run_directory.read_config(), directory / "new_run/store")
    assert store.fingerprint == StoreMetadata.load(run_directory.store_directory).fingerprint
    assert StoreMetadata.load(store.directory).format_version == STORE_FORMAT_VERSION


def test_format_1_schema_reads_midnight_as_date(tmp_path):
    """Release 0.1 read midnight as an exact time, which leaked the events of a sample's own day."""
    path = tmp_path / "events.csv"
    path.write_text("user,time,kind,amount,note\nu,2024-03-04 09:00,a,1,\nu,2024-03-05 00:00,b,2,\n")
    config = load_config(STORED_RUNS / "format_1/config.yaml")
    config.sources["events"] = config.sources["events"].model_copy(update={"path": str(path)})
    store = build_inference_store(config, load_schema(STORED_RUNS / "format_1/run/model"), tmp_path / "store")
    assert list_visible_values(store, "u", "2024-03-05 12:00") == ["a"]
    assert list_visible_values(store, "u", "2024-03-06") == ["a", "b"]
