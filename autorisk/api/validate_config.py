"""Validation of the files, plugins and features that a config names, before any event is read."""

from autorisk.config import NO_ENCODER, Config
from autorisk.errors import InputError
from autorisk.io.readers.discovery import list_partitions
from autorisk.model.settings import resolve_tasks
from autorisk.registry import ENCODERS, FIELDS, TASKS
lazy from autorisk.data.schema import create_fields
lazy from autorisk.features.user_features import resolve_feature_names


def validate_config(config: Config) -> None:
    """Raise `InputError` for an unknown file, plugin, plugin setting or feature. The cheapest checks run first."""
    for file in config.iter_files():
        if isinstance(file.path, str):
            list_partitions(file.path)
    _validate_plugin_names(config)
    resolve_tasks(config)  # Also validates the model's settings.
    resolve_feature_names(config)
    for name, source in config.sources.items():
        for field in create_fields(name, source):
            field.check()


def _validate_plugin_names(config: Config) -> None:
    ENCODERS.validate_name(config.model.encoder, "model.encoder")
    has_pretrained = any(spec.pretrained for source in config.sources.values() for spec in source.fields.values())
    if config.model.encoder == NO_ENCODER and not has_pretrained:
        raise InputError("model.encoder: `none` pools pretrained text vectors; give a text field `pretrained`")
    for task in config.tasks:
        TASKS.validate_name(task, "tasks")
    for source_name, source in config.sources.items():
        for field_name, spec in source.fields.items():
            FIELDS.validate_name(spec.kind, f"sources.{source_name}.fields.{field_name}")
