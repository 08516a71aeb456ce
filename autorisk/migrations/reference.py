"""Migration of stored reference distributions: profile.json, and the same structures inside scorer.json."""

from typing import Any

from autorisk.migrations.keys import rename_keys

_STATISTIC_RENAMES = {
    "empty": "empty_rate",
    "events": "event_count",
    "span": "history_days",
    "volume": "recent_event_count",
    "silence": "recency_days",
    "repeats": "duplicate_rate",
    "missing": "missing_rate",
    "unknown": "unknown_rate",
    "size": "magnitude",
    "largest": "max_magnitude",
    "negative": "negative_rate",
    "zero": "zero_rate",
    "recent_missing": "recent_missing_rate",
    "recent_unknown": "recent_unknown_rate",
}
_RANGE_RENAMES = {
    "outside": "outside_rate",
    "typical": "center",
    "bulk": "central_range",
    "commonest": "mode_rate",
    "ceiling": "upper_bound",
}
_HISTOGRAM_RENAMES = {
    "edges": "bin_edges",
    "shares": "proportions",
    "samples": "effective_size",
    "usual_shift": "max_training_psi",
}


def migrate_references(content: dict[str, Any], format_version: int) -> dict[str, Any]:
    """Convert the content of profile.json from model format `format_version` to the current format."""
    return rename_reference_keys(content) if format_version < 3 else content


def rename_reference_keys(content: dict[str, Any]) -> dict[str, Any]:
    """Convert reference distributions, by subject, from the keys of release 0.2.0 to the current keys."""
    return {subject: _rename_distribution_keys(distribution) for subject, distribution in content.items()}


def rename_histogram_keys(content: dict[str, Any]) -> dict[str, Any]:
    """Convert one histogram from the keys of release 0.2.0 to the current keys."""
    return rename_keys(content, _HISTOGRAM_RENAMES)


def _rename_distribution_keys(content: dict[str, Any]) -> dict[str, Any]:
    ranges = {name: rename_keys(state, _RANGE_RENAMES) for name, state in content["ranges"].items()}
    histograms = {name: rename_histogram_keys(state) for name, state in content["histograms"].items()}
    return {
        "ranges": rename_keys(ranges, _STATISTIC_RENAMES),
        "histograms": rename_keys(histograms, _STATISTIC_RENAMES),
        "has_value_churn": content["turns_over"],
    }
