import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import autorisk
from autorisk import InputError
from autorisk.artifacts import model_directory
from autorisk.artifacts.embedder import TorchEmbedder
from autorisk.data.dataset import DataSelection
from autorisk.model.embedding_model import EmbeddingModel
from autorisk.model.serialization import serialize_weights
from autorisk.utils.artifact_format import compute_fingerprint
from tests.fixtures.builders import ALL_FIELDS, TINY_OVERRIDES, make_random_events, make_source_config, stack_vectors

pytestmark = pytest.mark.integration


class PickleCanary:
    """Creates the file `marker_path` if it is ever unpickled."""

    def __init__(self, marker_path):
        self.marker_path = marker_path

    def __reduce__(self):
        return Path.touch, (self.marker_path,)


def test_load_and_resume_execute_no_stored_code(config_path, tmp_path):
    run = autorisk.train(config_path, tmp_path / "run", TINY_OVERRIDES)
    canary = PickleCanary(tmp_path / "executed")
    for filename in ("weights.safetensors", "fields.safetensors"):
        directory = shutil.copytree(run.model_directory, tmp_path / filename)
        (directory / filename).write_bytes(pickle.dumps(canary))
        with pytest.raises(InputError, match="not a valid model directory"):
            autorisk.load(directory)

    metadata_path = run.model_directory / "model.json"
    metadata = json.loads(metadata_path.read_text())
    metadata["model"]["encoder"] = "os:system"
    metadata["fingerprint"] = compute_fingerprint(run.model_directory, metadata)  # a fingerprint is not a signature
    metadata_path.write_text(json.dumps(metadata))
    with pytest.raises(InputError, match="no encoder 'os:system'"):
        autorisk.load(run.path)

    run.run_directory.summary_path.unlink()
    torch.save({"data": canary}, run.run_directory.checkpoint_path)
    with pytest.raises(InputError, match="not a checkpoint of this run"):
        autorisk.train(config_path, run.path, TINY_OVERRIDES)
    assert not canary.marker_path.exists()


def test_load_rejects_weights_of_another_model(config_path, tmp_path):
    first = autorisk.train(config_path, tmp_path / "first", [*TINY_OVERRIDES, "train.seed=0"])
    second = autorisk.train(config_path, tmp_path / "second", [*TINY_OVERRIDES, "train.seed=1"])
    shutil.copy(second.model_directory / "weights.safetensors", first.model_directory)
    with pytest.raises(InputError, match="do not match their fingerprint"):
        autorisk.load(first.path)

    # The network is loaded on first use, which must not combine it with the schema of a replaced model.
    shutil.copytree(second.model_directory, first.model_directory, dirs_exist_ok=True)
    with pytest.raises(InputError, match="was replaced after it was opened"):
        first.embed()


@pytest.mark.parametrize(
    "settings",
    [
        "kernel=31",
        "pooling=mean attention=fixed fusion=concat",
        "encoder=bert sketch=false",
        "encoder=gru fusion=concat",
    ],
)
def test_embeddings_invariant_to_saving_and_batching(tmp_path, monkeypatch, settings):
    saved_modules = []

    def record_and_serialize(module):
        saved_modules.append(module)
        return serialize_weights(module)

    monkeypatch.setattr(model_directory, "serialize_weights", record_and_serialize)
    rng = np.random.default_rng(0)
    events = make_random_events(12, 150)
    events = events[rng.random(len(events)) < np.repeat(rng.random(12) ** 3, 150)]  # very different history lengths
    overrides = [*TINY_OVERRIDES, *(f"model.{setting}" for setting in settings.split())]
    run = autorisk.train(make_source_config(events, ALL_FIELDS, time="time"), tmp_path / "run", overrides)
    [trained_model] = [module for module in saved_modules if isinstance(module, EmbeddingModel)]

    loaded_vectors = stack_vectors(run.embed())
    with run.open_dataset(DataSelection()) as dataset:
        np.testing.assert_array_equal(TorchEmbedder(trained_model.eval()).embed(dataset).vectors, loaded_vectors)
        unbatched_vectors = [
            run.embedder.embed(dataset.select(slice(index, index + 1))).vectors[0]
            for index in range(len(loaded_vectors))
        ]
    np.testing.assert_allclose(unbatched_vectors, loaded_vectors, atol=1e-4)
