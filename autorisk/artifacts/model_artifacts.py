"""A trained model on disk. Opening it does not import torch: the network is loaded on first use."""

import os
from contextlib import AbstractContextManager
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
lazy from safetensors.torch import load_file as load_tensors
lazy from torch import Tensor

from autorisk.artifacts.dataset_loading import open_dataset
from autorisk.artifacts.embedder import TorchEmbedder
from autorisk.artifacts.finetuned import FinetunedModel
from autorisk.artifacts.model_directory import (
    FORECAST_WEIGHTS_FILE,
    MODEL_FORMAT,
    TASK_WEIGHTS_FILE,
    TEMPORAL_FEATURIZER_FILE,
    WEIGHTS_FILE,
    load_table_config,
)
from autorisk.artifacts.run_directory import RunDirectory
from autorisk.clock import MAX_TIMESTAMP, MIN_TIMESTAMP
from autorisk.config import NO_ENCODER, Config
from autorisk.data.dataset import DataSelection, Dataset
from autorisk.data.event_store import DiskEventStore
from autorisk.data.schema_io import load_schema
from autorisk.data.users import find_user_indices
from autorisk.drift.reference import References, load_references
from autorisk.errors import InputError
from autorisk.migrations.artifacts import infer_saw_labels
from autorisk.model.settings import apply_plugin_defaults, parse_stored_settings
from autorisk.registry import ENCODERS
from autorisk.utils.devices import select_device, use_device
from autorisk.utils.hashing import hash_json
from autorisk.utils.serialization import read_json
lazy from autorisk.model.embedding_model import EmbeddingModel
lazy from autorisk.model.serialization import load_task_weights, load_temporal_featurizer, load_weights


class ModelArtifacts:
    """A trained model, in its run directory or in a standalone model directory.

    Attributes:
        path: The absolute path that was opened.
        run_directory: The run's paths. For a standalone model directory, none of them exist.
        model_directory: The directory with `model.json`.
        fingerprint: The hash of the model's metadata and files.
        format_version: The model's stored format.
        settings: The stored `model` settings. Their `causal` is not set: use `is_causal`.
        is_causal: Whether the model has a causal encoder.
        schema: The fitted sources and fields.
        scorer_cache: What `load_cached_scorer` keeps between calls, by target and method.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        """Verify the model at `path`, and read everything but the network."""
        self.run_directory = RunDirectory(path)
        self.path = self.run_directory.path
        self.scorer_cache: dict[tuple[str, str], Any] = {}
        is_standalone = (self.path / MODEL_FORMAT.metadata_filename).exists()
        self.model_directory = self.path if is_standalone else self.run_directory.model_directory
        has_config = self.run_directory.config_path.exists()
        if not self.model_directory.exists():
            hint = "run its `autorisk train` again to finish it" if has_config else "give a run or a model directory"
            raise InputError(f"{self.path}: holds no trained model; {hint}")

        requires_cpu = has_config and self.run_directory.read_config().train.device == "cpu"
        self._device_name = "cpu" if requires_cpu else "auto"
        with use_device(self._device_name), MODEL_FORMAT.read_directory(self.model_directory) as metadata:
            self.fingerprint: str = metadata["fingerprint"]
            self.format_version: int = metadata["format"]
            self.settings = parse_stored_settings(metadata["model"], self.format_version)
            ENCODERS.validate_name(self.settings.encoder, "model.encoder")
            self.schema = load_schema(self.model_directory)
        self.is_causal = (self.model_directory / TEMPORAL_FEATURIZER_FILE).exists()

    def __repr__(self) -> str:
        return f"<autorisk model {self.fingerprint} in {self.path}>"

    def __fspath__(self) -> str:
        return str(self.path)

    @property
    def max_events(self) -> int:
        """The number of its latest events that a sample sees."""
        return self.settings.max_events

    @property
    def is_trainable(self) -> bool:
        """Whether the model has an encoder, and can therefore be fine-tuned."""
        return self.settings.encoder != NO_ENCODER

    @property
    def summary(self) -> dict[str, Any]:
        """The content of the run's `train.json`."""
        return read_json(self.run_directory.summary_path)

    @property
    def saw_labels(self) -> bool:
        """Whether a pretraining task was trained on the labels of half of the users."""
        summary = self.summary
        if "saw_labels" in summary:
            return bool(summary["saw_labels"])
        return infer_saw_labels(self.run_directory.read_config().tasks)

    @property
    def last_training_time(self) -> int:
        """The time of the last event that pretraining may have seen, in this run or in one that it started from."""
        warm_start_time = self.summary.get("started_from", {}).get("last_event", MIN_TIMESTAMP)
        source_times = [source.last_training_time for source in self.schema if source.last_training_time is not None]
        return max([warm_start_time, *source_times])

    @cached_property
    def references(self) -> References:
        """The reference distributions of the training events, for drift detection and input validation."""
        return load_references(self.model_directory, self.format_version)

    @cached_property
    def model(self) -> EmbeddingModel:
        """The pretrained network in evaluation mode, on a GPU if there is one and the run is not restricted to CPU."""
        with use_device(self._device_name), MODEL_FORMAT.read_directory(self.model_directory, self.fingerprint):
            settings = apply_plugin_defaults(self.settings)
            featurizer = None
            if settings.causal:
                featurizer_path = self.model_directory / TEMPORAL_FEATURIZER_FILE
                featurizer = load_temporal_featurizer(featurizer_path, self.schema, self.format_version)
            model = EmbeddingModel(self.schema, settings, featurizer)
            load_weights(model, self.model_directory / WEIGHTS_FILE, self.format_version)
        return model.eval().to(select_device(self._device_name))

    @cached_property
    def embedder(self) -> TorchEmbedder:
        """The embedder of the pretrained `model`."""
        return TorchEmbedder(self.model)

    @cached_property
    def forecast_projections(self) -> tuple[np.ndarray, np.ndarray] | None:
        """The linear maps from an embedding to the forecasts of the pretraining tasks, or None if they saved none.

        The first, of shape [width, hidden], inverts the output projection. The second, of shape
        [hidden, forecast_count], maps the network's output to the forecasts.
        """
        path = self.model_directory / FORECAST_WEIGHTS_FILE
        if not path.exists():
            return None
        hidden_size = self.settings.hidden
        if self.model.count_projection:
            inverse_projection = np.linalg.pinv(self.model.output_projection.cpu().double().numpy())
        else:
            inverse_projection = np.eye(hidden_size)
        return inverse_projection[:, :hidden_size], load_tensors(path)["weights"].double().numpy().T

    def task_weights(self, task: str) -> dict[str, Tensor]:
        """Return the saved state dict of the pretraining task named `task`, which is empty if it saved none."""
        return load_task_weights(self.model_directory / TASK_WEIGHTS_FILE, task, self.format_version)

    def read_table_config(self) -> Config:
        """Return the run's config or, for a standalone model directory, its table settings without paths and joins."""
        if self.run_directory.config_path.exists():
            return self.run_directory.read_config()
        return load_table_config(self.model_directory)

    def open_dataset(self, selection: DataSelection) -> AbstractContextManager[Dataset]:
        """Open the run's own events and samples, with the replacements in `selection`."""
        return open_dataset(self.run_directory, self.model_directory, self.schema, selection)

    def get_embedder(self, target: str | None) -> TorchEmbedder:
        """Return the embedder that was fine-tuned on `target`, or the pretrained one if `target` is None."""
        if target is None:
            return self.embedder
        finetuned = self.load_finetuned(target)
        if finetuned is None:
            raise InputError(f"{self.path}: has no model fine-tuned on {target!r}; run `autorisk finetune` first")
        return finetuned.embedder

    def load_finetuned(self, target: str, directory: Path | None = None) -> FinetunedModel | None:
        """Return the model fine-tuned on `target`, or its copy in `directory`. Return None if there is none."""
        directory = directory or self.get_finetuned_directory(target)
        if not directory.exists():
            return None
        return FinetunedModel(directory, target, self.fingerprint, self._get_model)

    def get_finetuned_directory(self, target: str) -> Path:
        """Return where the model fine-tuned on `target` is saved. The name is hashed, since it is untrusted text."""
        return self.model_directory / "finetuned" / hash_json(target)

    def get_cross_logits_path(self, target: str) -> Path:
        """Return where the run saves the out-of-fold logits of the models fine-tuned on `target`."""
        return self.path / "cross_logits" / f"{hash_json(target)}.safetensors"

    def get_seen_until(self, user_ids: pa.Array) -> np.ndarray:
        """Return for each of `user_ids` the timestamp from which pretraining saw none of the user's events."""
        store = DiskEventStore(self.run_directory.store_directory)
        has_time = [source.read_options.has_time for source in store.sources]
        if self.run_directory.seen_until_path.exists():
            seen_until = np.load(self.run_directory.seen_until_path)
        elif any(has_time):
            seen_until = store.training_cutoffs[:, has_time].min(axis=1)
        else:
            seen_until = store.training_cutoffs.max(axis=1)
        training_end = self.last_training_time + 1
        seen_until = np.minimum(seen_until, training_end if any(has_time) else MAX_TIMESTAMP)
        # A run that this one started from may have seen any event of a user who is absent here (index -1).
        absent_user_value = training_end if "started_from" in self.summary else MIN_TIMESTAMP
        return np.append(seen_until, absent_user_value)[find_user_indices(user_ids, store.user_ids)]

    def get_seen_outcome_mask(self, dataset: Dataset) -> np.ndarray:
        """Return True for the samples of which pretraining saw events after the cutoff, which may leak the outcome."""
        if not self.run_directory.seen_until_path.exists() or not self.run_directory.store_directory.exists():
            return np.zeros(len(dataset.samples), bool)
        return self.get_seen_until(dataset.samples.user_ids) > dataset.samples.cutoff_times

    def _get_model(self) -> EmbeddingModel:
        return self.model
