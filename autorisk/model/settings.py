"""Validation of a config's `model` and `tasks` against the plugins that they name, and the plugins' defaults.

With built-in plugins, nothing here imports torch, except `EnabledTask.task_class`.
"""

from typing import Any, NamedTuple

from autorisk.config import Config, ModelSettings
from autorisk.config.model import AUTO, parse_task_spec
from autorisk.errors import InputError, suggest_name
from autorisk.migrations.network import BUILTIN_ENCODER_KEYS, migrate_model_settings
from autorisk.plugins import GeneralSettings
from autorisk.plugins.declarations import EncoderDeclaration, ReadoutDeclaration
from autorisk.registry import ENCODERS, READOUTS, TASKS
lazy from autorisk.plugins import Task


class EnabledTask(NamedTuple):
    """A pretraining task with a positive loss weight."""

    name: str
    weight: float
    settings: Any  # An instance of `task_class.Settings`.

    @property
    def task_class(self) -> type[Task]:
        return TASKS.get(self.name, "tasks")


def parse_stored_settings(stored: dict[str, Any], format_version: int) -> ModelSettings:
    """Parse the `model` entry of model.json. The result's `causal` is unset until `apply_plugin_defaults`.

    No plugin is loaded, except the third-party encoder of a format 1 model.
    """
    plugin_keys: list[str] = []
    if format_version == 1 and stored["encoder"] not in BUILTIN_ENCODER_KEYS:
        plugin_keys = list(ENCODERS.get_declaration(stored["encoder"], "model.encoder").Settings.model_fields)
    return ModelSettings.parse(migrate_model_settings(stored, format_version, plugin_keys), "model")


def resolve_model_settings(config: Config) -> ModelSettings:
    """Return `config.model` with the read-out selected and the defaults of its plugins applied."""
    has_timeline = any(source.time and source.ordered and not source.snapshot for source in config.sources.values())
    return apply_plugin_defaults(config.model, has_timeline)


def apply_plugin_defaults(settings: ModelSettings, has_timeline: bool = True) -> ModelSettings:
    """Return a copy of `settings` with the read-out selected and the defaults of its plugins applied.

    Args:
        settings: The settings as written in a config or stored in a model directory.
        has_timeline: Whether any source has ordered events with times, which a causal read-out requires.

    Raises:
        InputError: A key is unknown to both the encoder and the read-out, or the settings are incompatible.
    """
    encoder = ENCODERS.get_declaration(settings.encoder, "model.encoder")
    pooling = _select_pooling(settings, encoder, has_timeline)
    readout = READOUTS.get_declaration(pooling, "model.pooling")
    _validate_plugin_keys(settings, encoder, readout)

    plugin_values: dict[str, Any] = {}
    extra_values = settings.model_extra or {}
    for settings_class in (encoder.Settings, readout.Settings):
        values = {key: value for key, value in extra_values.items() if key in settings_class.model_fields}
        plugin_values |= settings_class.parse(values, "model").model_dump(mode="json")

    resolved = ModelSettings.parse(settings.model_dump() | plugin_values | {"pooling": pooling}, "model")
    resolved.set_causal(readout.causal)
    try:
        encoder.adjust(resolved)
    except ValueError as error:
        raise InputError(f"model: {error}") from None
    if resolved.embedding_width > resolved.hidden and resolved.start == "cooccurrence":
        raise InputError(f"model: `embedding` is above `hidden` ({resolved.hidden}); lower it, or set `start: random`")
    return resolved


def _select_pooling(settings: ModelSettings, encoder: type[EncoderDeclaration], has_timeline: bool) -> str:
    """Return the name of the read-out: `settings.pooling`, or else the encoder's first one that the data supports."""
    supported_names = (name for name in encoder.readouts if has_timeline or not READOUTS.get_declaration(name).causal)
    pooling = settings.pooling or next(supported_names)
    readout = READOUTS.get_declaration(pooling, "model.pooling")
    if pooling not in encoder.readouts and not _is_compatible(readout, encoder):
        encoder_names = [name for name in ENCODERS.list_names() if pooling in ENCODERS.get_declaration(name).readouts]
        alternatives = " or ".join(f"`encoder: {name}`" for name in encoder_names)
        raise InputError(f"model.pooling: {pooling!r} needs {alternatives}; remove it for {settings.encoder!r}")
    if readout.causal and not has_timeline:
        raise InputError(f"model.pooling: {pooling!r} needs an ordered source with `time`; use `mean`, or remove it")
    return pooling


def _is_compatible(readout: type[ReadoutDeclaration], encoder: type[EncoderDeclaration]) -> bool:
    """Return whether `readout` can be used with an encoder that does not list it in `readouts`."""
    if not readout.any_encoder:
        return False
    return not readout.causal or any(READOUTS.get_declaration(name).causal for name in encoder.readouts)


def _validate_plugin_keys(
    settings: ModelSettings, encoder: type[EncoderDeclaration], readout: type[ReadoutDeclaration]
) -> None:
    known_keys = [*ModelSettings.model_fields, *encoder.Settings.model_fields, *readout.Settings.model_fields]
    for key in settings.model_extra or {}:
        if key in known_keys:
            continue
        if key in GeneralSettings.model_fields or key == "embedding":
            hint = f"it does not apply to encoder {settings.encoder!r}, so remove it"
        else:
            hint = suggest_name(key, known_keys)
        raise InputError(f"model: unknown key {key!r}; {hint}")


def resolve_tasks(config: Config) -> dict[str, EnabledTask]:
    """Return the tasks with a positive weight, by name, with validated settings.

    A causal task with the weight `auto` is omitted if the model is not causal.
    """
    is_causal = resolve_model_settings(config).causal
    enabled_tasks = {}
    for name, raw_spec in config.tasks.items():
        declaration = TASKS.get_declaration(name, "tasks")
        spec = parse_task_spec(raw_spec)
        settings = declaration.Settings.parse(spec.model_extra or {}, f"tasks.{name}")
        if not spec.weight:
            continue
        if is_causal or not declaration.causal:
            enabled_tasks[name] = EnabledTask(name, spec.weight, settings)
        elif raw_spec != AUTO:
            raise InputError(f"tasks.{name}: needs `pooling: cutoff` and events with times; remove the task")
    if not enabled_tasks:
        raise InputError("tasks: no task has a weight above 0; give one, such as `mlm: 1.0`")
    return enabled_tasks
