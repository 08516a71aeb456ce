"""Migration of `store.json`. The array files of an event store are the same in all formats."""

from typing import Any

from autorisk.migrations.keys import rename_keys

_TOKEN_STATISTICS_RENAMES = {"events": "event_count", "users": "user_count", "unk_rate": "unk_rates"}


def get_store_format_version(content: dict[str, Any]) -> int:
    """Return the format of `store.json`. Formats 1 and 2 do not record it, and both count as 2."""
    return content.get("format_version", 2)


def migrate_store_metadata(content: dict[str, Any], format_version: int) -> dict[str, Any]:
    """Convert the content of `store.json` to format 3."""
    if format_version >= 3:
        return content
    return {
        "format_version": 3,
        "fingerprint": content["fingerprint"],
        "timestamp_kinds": {config_key: name.lower() for config_key, name in content["scales"].items()},
        "sources": [_migrate_source_statistics(source) for source in content["sources"]],
    }


def _migrate_source_statistics(content: dict[str, Any]) -> dict[str, Any]:
    return {
        "max_delay": content["longest_delay"],
        "training_tokens": rename_keys(content["earlier"], _TOKEN_STATISTICS_RENAMES),
        "held_out_tokens": rename_keys(content["later"], _TOKEN_STATISTICS_RENAMES),
        "unmatched_row_count": content["unmatched"],
        "skipped_row_count": content.get("skipped", 0),  # absent in format 1
    }
