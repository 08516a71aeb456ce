"""Serialization of model weights, and loading of the model's files from any stored format."""

from pathlib import Path

from safetensors.torch import load_file, save
from torch import Tensor, nn

from autorisk.data.schema import FittedSource
from autorisk.migrations.network import migrate_task_weights, migrate_timeline, migrate_weights
from autorisk.model.embedding_model import EmbeddingModel
from autorisk.model.inputs.temporal_features import TemporalFeaturizer
from autorisk.utils.serialization import read_json


def serialize_weights(module: nn.Module) -> bytes:
    """Return the state dict in safetensors format. The caller writes it, so that a full disk raises `OSError`."""
    return save({key: tensor.cpu().contiguous() for key, tensor in module.state_dict().items()})


def load_weights(model: EmbeddingModel, path: Path, format_version: int) -> None:
    """Load the safetensors file at `path`, written in model format `format_version`, into `model`."""
    model.load_state_dict(migrate_weights(load_file(path), format_version, model.state_dict().keys()))


def load_task_weights(path: Path, task_name: str, format_version: int) -> dict[str, Tensor]:
    """Return one task's state dict from the tasks.safetensors at `path`. It is empty if the task saved no weights."""
    if not path.exists():
        return {}
    prefix = f"{task_name}."
    weights = migrate_task_weights(load_file(path), format_version)
    return {key.removeprefix(prefix): tensor for key, tensor in weights.items() if key.startswith(prefix)}


def load_temporal_featurizer(path: Path, schema: list[FittedSource], format_version: int) -> TemporalFeaturizer:
    """Load the timeline.json at `path`, written in model format `format_version`."""
    return TemporalFeaturizer.from_state(schema, migrate_timeline(read_json(path), format_version))
