"""Migrate aggregates.json from scorer format 3. Formats 1 and 2 do not have this file."""

import re
from typing import Any

from autorisk.migrations.keys import rename_keys

_PLAN_RENAMES = {"response_days": "transition_window_days", "responses": "transitions"}
_SOURCE_RENAMES = {
    "activity": "activity_field",
    "timed": "has_time",
    "ordered": "is_ordered",
    "clock": "has_time_of_day",
    "baskets": "has_simultaneous_events",
    "windows": "window_days",
    "usual_gap": "median_gap_days",
    "recent": "recent_window_days",
    "amounts": "amount_fields",
    "steady": "constant_amount_fields",
    "signed": "signed_amount_fields",
    "ratios": "ratio_pairs",
    "kind": "event_type_field",
}
_CATEGORY_RENAMES = {
    "text": "is_text",
    "values": "value_names",
    "levels": "ordinal_levels",
    "amounts": "amount_breakdowns",
}
_COLUMN_RENAMES = {"also": "secondary_field", "words": "description", "conditional": "is_conditional"}
_KEY_PATTERN = re.compile(r"(?P<statistic>.*?)(_(?P<window>\d+(d|h|min|s)))?(\[(?P<value>.*)\])?", re.DOTALL)


def migrate_aggregates(content: dict[str, Any], format_version: int, model_max_events: int) -> dict[str, Any]:
    """Return the content of aggregates.json in the current format.

    Args:
        content: The stored JSON.
        format_version: The scorer's format.
        model_max_events: `model.max_events`, which in format 3 limited the aggregates too.
    """
    if format_version >= 4:
        return content
    plan = rename_keys(content["plan"], _PLAN_RENAMES)
    plan["sources"] = [_migrate_source(source) for source in plan["sources"]]
    return {"plan": plan, "columns": list(map(_migrate_column, content["columns"])), "max_events": model_max_events}


def _migrate_column(content: dict[str, Any]) -> dict[str, Any]:
    column = rename_keys(content, _COLUMN_RENAMES)
    key = column.pop("name").removeprefix(f"{column['field']}.")
    match = _KEY_PATTERN.fullmatch(key)
    assert match
    return column | {"key": key} | match.groupdict()


def _migrate_source(content: dict[str, Any]) -> dict[str, Any]:
    source = rename_keys(content, _SOURCE_RENAMES)
    source["categories"] = [_migrate_category(category) for category in source["categories"]]
    return source | {"includes_as_of": False, "date_window_days": {}, "item_field": None}


def _migrate_category(content: dict[str, Any]) -> dict[str, Any]:
    category = rename_keys(content, _CATEGORY_RENAMES)
    category["amount_breakdowns"] = {
        name: {"value_count": value_count, "is_detailed": is_detailed}
        for name, (value_count, is_detailed) in category["amount_breakdowns"].items()
    }
    return category | {"counts_repeated_tokens": True, "groups_items": False}
