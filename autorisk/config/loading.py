"""Loading of a `Config` from a YAML file or a mapping, with `key.path=value` overrides."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from autorisk.config.model import AUTO, DEFAULT_TASKS
from autorisk.config.paths import resolve_path
from autorisk.config.root import Config
from autorisk.config.yaml_parser import MAX_NESTING_DEPTH, parse_yaml
from autorisk.errors import InputError

type ConfigLike = str | os.PathLike[str] | Mapping[str, Any] | Config

_MAX_FILE_CHARACTERS = 2**20


def load_config(config: ConfigLike, overrides: Sequence[str] = ()) -> Config:
    """Load and validate a config, and make its paths absolute.

    Args:
        config: The path of a YAML file, a mapping with the same structure, or a `Config`. It is not modified.
            Paths in a file are relative to that file; all others are relative to the working directory.
        overrides: Assignments of the form `key.path=value`. The value is YAML, and `null` removes the key.

    Raises:
        InputError: If the file cannot be read or a setting is invalid.
    """
    if isinstance(config, Config):
        return _build_config(config.model_dump(), overrides, Path.cwd(), detect_local_models=False)
    if isinstance(config, Mapping):
        return _build_config(_copy_mappings(config), overrides, Path.cwd())
    path = Path(config)
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(_MAX_FILE_CHARACTERS + 1)
        if len(text) > _MAX_FILE_CHARACTERS:
            raise InputError("is over 1 MB; give the YAML config, and not a table")
        return _build_config(parse_yaml(text), overrides, path.absolute().parent)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}; give the path of a YAML config") from None
    except UnicodeDecodeError:
        raise InputError(f"{path}: is not UTF-8 text; give a YAML config saved as UTF-8") from None
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _build_config(
    settings: Any, overrides: Sequence[str], base_directory: Path, detect_local_models: bool = True
) -> Config:
    if not isinstance(settings, dict):
        raise InputError("has no `key: value` pairs; a config starts with `sources:`")
    for override in overrides:
        settings = _apply_override(settings, override)
    config = Config.parse(settings)
    for file_config in config.iter_files():
        if isinstance(file_config.path, str):
            file_config.path = resolve_path(file_config.path, base_directory)
    for source in config.sources.values():
        for spec in source.fields.values():
            if isinstance(spec.pretrained, str) and spec.model_extra:
                spec.model_extra["pretrained"] = _resolve_pretrained(
                    spec.pretrained, base_directory, detect_local_models
                )
    return config


def _resolve_pretrained(name_or_path: str, base_directory: Path, detect_local_models: bool = True) -> str:
    """Return the directory of a pretrained model as an absolute path, and a Hugging Face Hub name unchanged.

    A value that starts with `.` or `~` is a path. With `detect_local_models`, so is the name of an existing directory.
    """
    path = os.path.abspath(base_directory / os.path.expanduser(name_or_path))
    if name_or_path.startswith((".", "~")) or (detect_local_models and name_or_path and os.path.isdir(path)):
        return path
    return name_or_path


def _apply_override(settings: dict[str, Any], override: str) -> dict[str, Any]:
    dotted_key, separator, value_text = override.partition("=")
    if not separator:
        raise InputError(f"override {override!r} has no value; write key.path=value, such as train.max_steps=100")
    keys = dotted_key.split(".")
    if len(keys) > MAX_NESTING_DEPTH:
        raise InputError(f"override {dotted_key[:60]!r} has over {MAX_NESTING_DEPTH} levels; no setting is that deep")
    is_path = keys[-1] == "path" and keys[-2:-1] != ["fields"]
    value = resolve_path(value_text) if is_path else parse_yaml(value_text)
    if keys[-1] == "pretrained" and keys[-3:-2] == ["fields"] and isinstance(value, str):
        value = _resolve_pretrained(value, Path.cwd())
    is_task = keys[0] == "tasks"
    if is_task and "tasks" not in settings:  # Overriding one task keeps the other default tasks.
        settings = {**settings, "tasks": DEFAULT_TASKS}
    return _set_nested_value(settings, keys, value, shorthand_key="weight" if is_task else "kind")


def _set_nested_value(node: Any, keys: list[str], value: Any, shorthand_key: str) -> dict[str, Any]:
    """Return a copy of `node` with the value at `keys` set, or removed if `value` is None.

    Each mapping along `keys` is copied, because YAML aliases may share it. A scalar along `keys` is shorthand for
    `{shorthand_key: scalar}`.
    """
    if isinstance(node, dict):
        mapping = dict(node)
    elif node in (None, AUTO):
        mapping = {}
    else:
        mapping = {shorthand_key: node}
    key, *nested_keys = keys
    if nested_keys:
        mapping[key] = _set_nested_value(mapping.get(key), nested_keys, value, shorthand_key)
    elif value is None:
        mapping.pop(key, None)
    else:
        mapping[key] = value
    return mapping


def _copy_mappings(node: Any, depth: int = 0) -> Any:
    """Copy nested mappings to dicts. Other values, such as in-memory tables, are shared."""
    if depth > MAX_NESTING_DEPTH:
        raise InputError(f"config: has over {MAX_NESTING_DEPTH} levels; no setting is that deep")
    if not isinstance(node, Mapping):
        return node
    return {key: _copy_mappings(value, depth + 1) for key, value in node.items()}
