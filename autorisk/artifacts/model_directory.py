"""The files of a model directory: JSON, safetensors and Parquet, with no pickle, user id, path or raw text."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa
lazy import torch
lazy from safetensors.torch import save as serialize_tensors

from autorisk.artifacts.stored_lookups import load_stored_join, save_public_lookups
from autorisk.config import Config, FieldSpec
from autorisk.config.columns import normalize_column_name
from autorisk.data.dataset import REDACTED
from autorisk.data.schema_io import copy_field_files, save_schema
from autorisk.errors import InputError
from autorisk.migrations.artifacts import compute_legacy_model_fingerprint
from autorisk.utils.artifact_format import ArtifactFormat
from autorisk.utils.atomic_io import atomic_write
from autorisk.utils.personal_data import LONG_DIGIT_RUN_PATTERN, find_personal_values, is_person_column
from autorisk.utils.serialization import read_json, write_json
from autorisk.version import __version__
lazy from autorisk.model.embedding_model import EmbeddingModel
lazy from autorisk.model.serialization import serialize_weights
lazy from autorisk.plugins import Task

MODEL_FORMAT = ArtifactFormat("model directory", "model.json", 3, "copy it again", compute_legacy_model_fingerprint)
WEIGHTS_FILE = "weights.safetensors"
TASK_WEIGHTS_FILE = "tasks.safetensors"
FORECAST_WEIGHTS_FILE = "forecasts.safetensors"
TEMPORAL_FEATURIZER_FILE = "timeline.json"
_TABLES_FILE = "tables.json"
_REUSED_TABLES_FILE = "reused_tables.json"


@contextmanager
def save_model(model: EmbeddingModel, tasks: Mapping[str, Task], config: Config, directory: Path) -> Iterator[Path]:
    """Write a model directory atomically.

    Args:
        model: The pretrained model.
        tasks: The pretraining tasks whose weights are saved, by name.
        config: The training config, of which only the redacted table settings are saved.
        directory: The directory to create or replace.

    Yields:
        The temporary directory. Files that the block adds to it are covered by the model's fingerprint.
    """
    metadata = {"autorisk": __version__, "model": model.settings.model_dump(mode="json", exclude_none=True)}
    with MODEL_FORMAT.write_directory(directory, metadata) as temporary_directory:
        save_schema(model.schema, temporary_directory)
        copy_field_files(model.schema, temporary_directory)
        save_public_lookups(config, temporary_directory)
        save_table_config(config, temporary_directory)
        (temporary_directory / WEIGHTS_FILE).write_bytes(serialize_weights(model))
        if model.temporal_featurizer:
            write_json(temporary_directory / TEMPORAL_FEATURIZER_FILE, model.temporal_featurizer.to_state())
        if tasks:
            (temporary_directory / TASK_WEIGHTS_FILE).write_bytes(serialize_weights(torch.nn.ModuleDict(tasks)))
        task_readers = [task.reader() for task in tasks.values()]
        forecast_weights = [weights.cpu() for weights in task_readers if weights is not None]
        if forecast_weights:
            content = serialize_tensors({"weights": torch.cat(forecast_weights)})
            (temporary_directory / FORECAST_WEIGHTS_FILE).write_bytes(content)
        yield temporary_directory


def copy_model(source_directory: Path, config: Config, directory: Path) -> None:
    """Copy a pretrained model, without its scorers and fine-tuned models, for use with the tables of `config`.

    The fingerprint is unchanged. It covers the original table settings, so those of `config` are in another file.
    """
    with atomic_write(directory) as temporary_directory:
        temporary_directory.mkdir()
        for path in filter(Path.is_file, source_directory.iterdir()):
            path.copy_into(temporary_directory)
        write_json(temporary_directory / _REUSED_TABLES_FILE, _redact_table_config(config))


def save_table_config(config: Config, directory: Path) -> None:
    """Write the `sources` and `samples` of `config` into a model directory, without paths and personal data."""
    write_json(directory / _TABLES_FILE, _redact_table_config(config))


def load_table_config(directory: Path) -> Config:
    """Return the `sources` and `samples` that a model directory records, without paths but those of its lookups."""
    filename = _REUSED_TABLES_FILE if (directory / _REUSED_TABLES_FILE).exists() else _TABLES_FILE
    try:
        config = Config.parse(read_json(directory / filename))
    except (OSError, ValueError, InputError) as error:
        raise InputError(f"{directory}: is not a valid {MODEL_FORMAT.name} ({error!s:.200}); copy it again") from None
    # An untrusted directory must not be able to open a URL or run a query.
    for table in filter(None, [*config.sources.values(), config.samples]):
        table.join = None
        table.query = None
    for source_index, source in enumerate(config.sources.values()):
        source.join = load_stored_join(directory, source_index)
    return config


def _redact_table_config(config: Config) -> dict[str, Any]:
    """Return `sources` and `samples` as JSON values, without locations and without filters that identify users."""
    content = config.model_dump(mode="json", include={"sources", "samples"})
    for name, source in content["sources"].items():
        user_column = normalize_column_name(source["user"])
        source["where"] = {
            column: _redact_filter_values(column, values)
            for column, values in source["where"].items()
            if normalize_column_name(column) != user_column
        }
        for column, values in source["skip"].items():
            if normalize_column_name(column) == user_column:
                source["skip"][column] = [value for value in values if not value]  # the rule for an empty id stays
            else:
                source["skip"][column] = _redact_filter_values(column, values)
        # A plugin's settings may hold paths. The schema records those that the plugin needs.
        source["fields"] = {
            field_name: {key: spec[key] for key in FieldSpec.model_fields}
            for field_name, spec in source["fields"].items()
        }
        source.update(path=f"(sources.{name})", join=None, query=None, table=None)
    if content["samples"] and not content["samples"]["every"]:
        content["samples"].update(path="(samples)", join=None, query=None, table=None, where={}, skip={})
    return content


def _redact_filter_values(column: str, values: list[str]) -> list[str]:
    """Return `[REDACTED]` if any of a filter's values may be personal data, and otherwise `values`."""
    is_personal = (
        any(map(LONG_DIGIT_RUN_PATTERN.search, values))
        or find_personal_values(pa.array(values, pa.string())).any()
        or (is_person_column(column) and any(values))
    )
    return [REDACTED] if is_personal else values
