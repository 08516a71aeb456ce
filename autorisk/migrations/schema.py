"""Migration of `fields.json`. The `state` of each field belongs to its plugin, and passes through."""

from typing import Any

from autorisk.migrations.keys import drop_keys, rename_keys

_SOURCE_RENAMES = {
    "reading": "read_options",
    "trained_from": "first_training_time",
    "trained_until": "last_training_time",
}
_FIELD_RENAMES = {"identifying": "is_identifying", "barely_known_rate": "marginal_token_rate", "files": "file_keys"}
_INFERRED_FORMAT_RENAMES = {"choices": "formats", "lists": "list_columns"}
_TIMESTAMP_KINDS = {"times with a zone": "zoned", "times without a zone": "naive", "plain numbers": "counter"}


def get_schema_format_version(content: Any) -> int:
    """Return the format of `fields.json`. Formats 1 and 2 are a bare list of sources, and both count as 2."""
    return 2 if isinstance(content, list) else content["format_version"]


def migrate_schema(content: Any, format_version: int) -> dict[str, Any]:
    """Convert the content of `fields.json` to format 3."""
    if format_version >= 3:
        return content
    return {"format_version": 3, "sources": [_migrate_source(source) for source in content]}


def _migrate_source(content: dict[str, Any]) -> dict[str, Any]:
    source = rename_keys(content, _SOURCE_RENAMES)
    source["read_options"] = _migrate_read_options(source["read_options"])
    source["fields"] = [_migrate_field(field) for field in source["fields"]]
    return source | {"amount_extractors": []}


def _migrate_field(content: dict[str, Any]) -> dict[str, Any]:
    field: dict[str, Any] = {"file_keys": []} | rename_keys(content, _FIELD_RENAMES)
    if field["kind"] == "text":  # Its subwords were trained on the first digit and the length of each number.
        field["settings"] = field["settings"] | {"numbers": False}
    return field


def _migrate_read_options(content: dict[str, Any]) -> dict[str, Any]:
    # `first_release` and the values of `has_clock` selected the parsing rules of release 0.1, which leaked events.
    return drop_keys(content, "timed", "has_clock", "scale", "settled", "first_release") | {
        "has_time": content["timed"],
        "has_known_at": "known_at" in content["has_clock"],
        "timestamp_kind": _TIMESTAMP_KINDS[content["scale"]] if content["scale"] else None,
        "inferred_formats": rename_keys(content["settled"], _INFERRED_FORMAT_RENAMES),
        "include_as_of": False,
    }
