"""Migrate the specs of user-supplied columns in scorer.json from scorer formats 1 to 3."""

from typing import Any

from autorisk.migrations.keys import rename_keys

_CODED_NUMBER_RENAMES = {"words": "text_codes", "numbers": "numeric_codes"}


def migrate_user_feature_specs(content: dict[str, Any], format_version: int) -> dict[str, Any]:
    """Return `{role: {column: spec}}` in the current format. `format_version` is the scorer's."""
    if format_version >= 4:
        return content
    return {role: {name: _migrate_spec(spec) for name, spec in specs.items()} for role, specs in content.items()}


def _migrate_spec(spec: Any) -> Any:
    return rename_keys(spec, _CODED_NUMBER_RENAMES) if isinstance(spec, dict) else spec
