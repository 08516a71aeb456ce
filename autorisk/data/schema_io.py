"""The stored form of the schema, which is the same in an event store and in a model directory.

`fields.json` holds the JSON values. `fields.safetensors` holds the arrays of the field states, under the keys
`{source_index}.{field_index}.{state_key}`. A file that a field writes is `field.{source_index}.{field_index}.{key}`.
"""

import re
import shutil
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load_file

from autorisk.data.schema import FittedField, FittedSource, SourceReadOptions
from autorisk.data.text_amounts.extractor import AmountExtractor
from autorisk.io.event_reader import InferredFormats
from autorisk.io.parsing.timestamps import TimestampKind
from autorisk.migrations.schema import get_schema_format_version, migrate_schema
from autorisk.utils.array_io import save_arrays
from autorisk.utils.serialization import read_json, write_json

SCHEMA_FORMAT_VERSION = 3
_JSON_FILE = "fields.json"
_ARRAYS_FILE = "fields.safetensors"


def get_field_file_path(directory: Path, source_index: int, field_index: int, key: str) -> Path:
    """Return the path of the file that a field stores under `key`."""
    if not re.fullmatch(r"[\w.]+", key):  # the key may come from an untrusted model directory
        raise ValueError(f"key must contain only letters, digits, '_' and '.', but is {key!r}")
    return directory / f"field.{source_index}.{field_index}.{key}"


def copy_field_files(schema: list[FittedSource], directory: Path) -> None:
    """Copy the files that the fields store into `directory`."""
    for source_index, source in enumerate(schema):
        for field_index, field in enumerate(source.fields):
            for key in field.file_keys:
                shutil.copyfile(field.state[key], get_field_file_path(directory, source_index, field_index, key))


def has_same_schema(first_directory: Path, second_directory: Path) -> bool:
    """Return whether the schema files of two directories are identical."""
    return all(
        (first_directory / name).read_bytes() == (second_directory / name).read_bytes()
        for name in (_JSON_FILE, _ARRAYS_FILE)
    )


def save_schema(schema: list[FittedSource], directory: Path) -> None:
    """Write the schema. The files that the fields store are only listed: see `copy_field_files`."""
    sources = [
        {
            "name": source.name,
            "read_options": _serialize_read_options(source.read_options),
            "first_training_time": source.first_training_time,
            "last_training_time": source.last_training_time,
            "fields": [_serialize_field(field) for field in source.fields],
            "amount_extractors": [extractor.to_state() for extractor in source.amount_extractors],
        }
        for source in schema
    ]
    arrays = {
        f"{source_index}.{field_index}.{key}": value
        for source_index, source in enumerate(schema)
        for field_index, field in enumerate(source.fields)
        for key, value in field.state.items()
        if isinstance(value, np.ndarray)
    }
    write_json(directory / _JSON_FILE, {"format_version": SCHEMA_FORMAT_VERSION, "sources": sources})
    save_arrays(directory / _ARRAYS_FILE, arrays)


def load_schema(directory: Path) -> list[FittedSource]:
    """Read a schema of the current or any older format, and restore its field plugins."""
    content = read_json(directory / _JSON_FILE)
    content = migrate_schema(content, get_schema_format_version(content))
    arrays_by_field: dict[tuple[int, int], dict[str, np.ndarray]] = defaultdict(dict)
    for name, array in load_file(directory / _ARRAYS_FILE).items():
        source_key, field_key, state_key = name.split(".", 2)
        arrays_by_field[int(source_key), int(field_key)][state_key] = array

    schema = []
    for source_index, source in enumerate(content["sources"]):
        fields = []
        for field_index, field in enumerate(source["fields"]):
            paths = {key: get_field_file_path(directory, source_index, field_index, key) for key in field["file_keys"]}
            fields.append(_deserialize_field(field, arrays_by_field[source_index, field_index] | paths))
        read_options = _deserialize_read_options(source["read_options"])
        schema.append(
            FittedSource(
                source["name"],
                read_options,
                fields,
                source["first_training_time"],
                source["last_training_time"],
                [AmountExtractor.from_state(state) for state in source["amount_extractors"]],
            )
        )
    return schema


def _serialize_field(field: FittedField) -> dict[str, Any]:
    return {
        "name": field.name,
        "kind": field.kind,
        "settings": field.settings,
        "is_identifying": field.is_identifying,
        "unk_rate": field.unk_rate,
        "marginal_token_rate": field.marginal_token_rate,
        "state": {key: value for key, value in field.state.items() if not isinstance(value, np.ndarray | Path)},
        "file_keys": field.file_keys,
    }


def _deserialize_field(content: dict[str, Any], arrays_and_paths: dict[str, Any]) -> FittedField:
    return FittedField(
        name=content["name"],
        kind=content["kind"],
        settings=content["settings"],
        state=content["state"] | arrays_and_paths,
        is_identifying=content["is_identifying"],
        unk_rate=content["unk_rate"],
        marginal_token_rate=content["marginal_token_rate"],
    )


def _serialize_read_options(options: SourceReadOptions) -> dict[str, Any]:
    return {
        "has_time": options.has_time,
        "has_known_at": options.has_known_at,
        "ordered": options.ordered,
        "snapshot": options.snapshot,
        "static": options.static,
        "lookback": options.lookback,
        "timezone": options.timezone,
        "timestamp_kind": options.timestamp_kind.value if options.timestamp_kind else None,
        "inferred_formats": options.inferred_formats.to_state(),
        "include_as_of": options.include_as_of,
    }


def _deserialize_read_options(content: dict[str, Any]) -> SourceReadOptions:
    return SourceReadOptions(
        has_time=content["has_time"],
        has_known_at=content["has_known_at"],
        ordered=content["ordered"],
        snapshot=content["snapshot"],
        static=content["static"],
        lookback=content["lookback"],
        timezone=content["timezone"],
        timestamp_kind=TimestampKind(content["timestamp_kind"]) if content["timestamp_kind"] else None,
        inferred_formats=InferredFormats.from_state(content["inferred_formats"]),
        include_as_of=content["include_as_of"],
    )
