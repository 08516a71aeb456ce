"""Generate config.schema.json and the tables of config.md from the config classes: `make docs`."""

import json
import re
from pathlib import Path
from typing import Any

from autorisk import config
from autorisk.config.model import AUTO, TaskSpec
from autorisk.options import Options
from autorisk.registry import ENCODERS, FIELDS, READOUTS, TASKS, Registry

type Schema = dict[str, Any]

DOCS_DIRECTORY = Path(__file__).parent
_BOUND_SYMBOLS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}
_HEADER = ["key", "default", "values", "meaning"]
_PLUGIN_REGISTRIES = {"encoders": ENCODERS, "readouts": READOUTS, "tasks": TASKS}
_TABLE_PATTERN = re.compile(r"(?P<marker><!-- (?!end)(?P<name>\w+) -->\n).*?(?=<!-- end -->)", re.DOTALL)


def render_json_schema() -> str:
    """Return the JSON Schema of a config, including the settings of the built-in plugins."""
    schema = config.Config.model_json_schema()
    definitions = schema["$defs"]
    for definition in [schema, *definitions.values()]:
        definition["additionalProperties"] = False
    for name in ("JoinConfig", "SourceConfig", "SamplesConfig"):
        definitions[name]["properties"]["path"]["type"] = "string"

    field_schema = definitions["FieldSpec"] | {"required": ["kind"], "additionalProperties": True}
    field_kinds = _list_builtin_plugins(FIELDS)
    for kind in field_kinds:
        settings_schema = FIELDS.get(kind).Settings.model_json_schema()
        field_schema["properties"] |= settings_schema["properties"]
        definitions |= settings_schema.get("$defs", {})
    del definitions["TargetConfig"]["required"]
    # Both have a string shorthand: a field's kind, and a target's column.
    definitions["FieldSpec"] = {"anyOf": [{"type": "string", "examples": field_kinds}, field_schema]}
    definitions["TargetConfig"] = {"anyOf": [{"type": "string"}, definitions["TargetConfig"]]}
    definitions["ModelSettings"] = _build_model_schema(definitions["ModelSettings"])
    schema["properties"]["tasks"] |= {
        "properties": {
            name: _build_task_schema(_get_properties(TASKS.get(name).Settings), allow_other_keys=False)
            for name in _list_builtin_plugins(TASKS)
        },
        "additionalProperties": _build_task_schema({}, allow_other_keys=True),
    }
    return json.dumps({"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}, indent=1) + "\n"


def _build_model_schema(base_schema: Schema) -> Schema:
    """Allow the keys of the selected encoder and of the readouts under `model`, and any key with a user's plugin."""
    readout_names = _list_builtin_plugins(READOUTS)
    shared_properties = dict.fromkeys(base_schema["properties"], True)
    for name in readout_names:
        shared_properties |= _get_properties(READOUTS.get(name).Settings)
    default_encoder = base_schema["properties"]["encoder"]["default"]
    conditionals = []
    for name in _list_builtin_plugins(ENCODERS):
        condition = {"encoder": {"const": name}, "pooling": {"enum": [*readout_names, None]}}
        properties = shared_properties | _get_properties(ENCODERS.get(name).Settings)
        conditionals.append(
            {
                "if": {"properties": condition, "required": [] if name == default_encoder else ["encoder"]},
                "then": {"properties": properties, "additionalProperties": False},
            }
        )
    return base_schema | {"additionalProperties": True, "allOf": conditionals}


def _build_task_schema(settings_properties: Schema, allow_other_keys: bool) -> Schema:
    """Describe an entry of `tasks`: a weight, `auto`, or a mapping of the weight and the task's settings."""
    properties = _get_properties(TaskSpec) | settings_properties
    mapping = {"type": "object", "properties": properties, "additionalProperties": allow_other_keys}
    return {"anyOf": [properties["weight"], {"const": AUTO}, mapping]}


def render_config_page() -> str:
    """Return config.md with a regenerated table between each `<!-- NAME -->` and its `<!-- end -->`."""
    page = (DOCS_DIRECTORY / "config.md").read_text(encoding="utf-8")
    return _TABLE_PATTERN.sub(lambda match: match["marker"] + _render_table(match["name"]), page)


def _render_table(name: str) -> str:
    """Render the table for a marker: a plugin registry, a field kind, or a config class (`Config` is optional)."""
    if name in _PLUGIN_REGISTRIES:
        return _render_plugin_table(_PLUGIN_REGISTRIES[name])
    if name in _list_builtin_plugins(FIELDS):
        settings_class = FIELDS.get(name).Settings
    else:
        settings_class = getattr(config, name if name in config.__all__ else f"{name}Config")
    has_table_keys = settings_class in (config.SourceConfig, config.SamplesConfig)
    inherited_keys = config.TableConfig.model_fields if has_table_keys else {}
    properties = _get_properties(settings_class)
    rows = [_format_row(key, schema) for key, schema in properties.items() if key not in inherited_keys]
    return _format_markdown_table(_HEADER, rows)


def _render_plugin_table(registry: Registry) -> str:
    """Render the settings of all built-in plugins, with one row for a setting that several plugins share."""
    plugins_by_row: dict[tuple[str, ...], list[str]] = {}
    for plugin in _list_builtin_plugins(registry):
        for key, schema in _get_properties(registry.get(plugin).Settings).items():
            plugins_by_row.setdefault(_format_row(key, schema), []).append(_format_code(plugin))
    rows = [(key, ", ".join(plugins), *cells) for (key, *cells), plugins in plugins_by_row.items()]
    return _format_markdown_table(["key", "of", *_HEADER[1:]], sorted(rows, key=lambda row: row[0]))


def _list_builtin_plugins(registry: Registry) -> list[str]:
    return [name for name in registry.list_names() if registry.get(name).__module__.startswith("autorisk.")]


def _get_properties(settings_class: type[Options]) -> Schema:
    return settings_class.model_json_schema()["properties"]


def _format_row(key: str, schema: Schema) -> tuple[str, ...]:
    default = schema.get("default")
    constraints = schema.get("anyOf", [schema])[0]
    bounds = [f"{symbol} {constraints[bound]:,}" for bound, symbol in _BOUND_SYMBOLS.items() if bound in constraints]
    allowed_values = ", ".join([*map(_format_code, constraints.get("enum", [])), *bounds])
    default_cell = "" if default in (None, [], {}) else _format_code(default)
    return _format_code(key), default_cell, allowed_values, schema["description"]


def _format_markdown_table(header: list[str], rows: list[tuple[str, ...]]) -> str:
    lines = [f"| {' | '.join(row)} |\n" for row in [header, *rows]]
    return "".join([lines[0], "|---" * len(header) + "|\n", *lines[1:]])


def _format_code(value: Any) -> str:
    return f"`{value if isinstance(value, str) else json.dumps(value)}`"


if __name__ == "__main__":
    (DOCS_DIRECTORY / "config.schema.json").write_text(render_json_schema(), encoding="utf-8")
    (DOCS_DIRECTORY / "config.md").write_text(render_config_page(), encoding="utf-8")
