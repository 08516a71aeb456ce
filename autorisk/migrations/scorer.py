"""Convert scorers of formats 1 to 3, and the evaluation records that refer to them, to format 4."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from autorisk.migrations.keys import rename_keys
from autorisk.migrations.reference import rename_histogram_keys, rename_reference_keys
from autorisk.migrations.user_features import migrate_user_feature_specs
from autorisk.utils.hashing import hash_file, hash_json

_STANDARD_KEYS_FORMAT = 4

_DIGEST_RENAMES = {"labels": "labels_digest", "inputs": "inputs_digest", "finetuned": "finetuned_fingerprint"}
_METADATA_RENAMES = {
    "members": "base_estimators",
    "given": "user_columns",
    "typical": "typical_values",
    "pretrained": "pretrained_fingerprint",
    "profiled": "monitored_columns",
    "feature_profile": "feature_references",
    **_DIGEST_RENAMES,
}
_ESTIMATOR_RENAMES = {"centre": "center", "spread": "scale", "columns": "feature_indices", "text": "models_json"}
_EXPLAINER_RENAMES = {
    "stand_in": "surrogate_weights",
    "coverage": "explained_variance",
    "usual": "reference_values",
    "frequency": "reference_flag_rates",
    "usual_effect": "reference_contributions",
    "direction": "score_correlations",
}
_FIELD_EFFECT_RENAMES = {"text": "fields_json", "usual": "reference_means", "percentiles": "percentile_values"}


def compute_legacy_scorer_fingerprint(directory: Path, metadata: dict[str, Any]) -> str:
    """Return the fingerprint of a scorer whose scorer.json lists no `files`."""
    return hash_json([metadata["pretrained"], metadata["target"], hash_file(directory / "scorer.safetensors")])


def migrate_scorer_metadata(content: dict[str, Any], format_version: int) -> dict[str, Any]:
    """Convert the content of scorer.json."""
    if format_version >= _STANDARD_KEYS_FORMAT:
        return content
    # Format 3 lacks the first two keys, and format 2 all of them.
    defaults: dict[str, Any] = {
        "events_digest": None,
        "settings_digest": None,
        "inputs_digest": None,
        "monitored_columns": {},
        "feature_references": {},
        "score_histogram": None,
        "training_metric": None,
    }
    migrated = defaults | rename_keys(content, _METADATA_RENAMES)
    for key in ("user_columns", "monitored_columns"):
        migrated[key] = migrate_user_feature_specs(migrated[key], format_version)
    migrated["feature_references"] = rename_reference_keys(migrated["feature_references"])
    if migrated["score_histogram"] is not None:
        migrated["score_histogram"] = rename_histogram_keys(migrated["score_histogram"])
    return migrated


def migrate_scorer_arrays(content: dict[str, np.ndarray], format_version: int) -> dict[str, np.ndarray]:
    """Convert the content of scorer.safetensors."""
    if format_version >= _STANDARD_KEYS_FORMAT:
        return content
    migrated = {}
    for full_key, array in content.items():
        prefix, _, key = full_key.rpartition(".")
        if key == "text":  # The list of LightGBM models of a regression target is wrapped as {"number": [...]}.
            is_regression = array[0] == ord("{")
            migrated[f"{prefix}.is_regression"] = np.array([is_regression])
            if is_regression:
                array = np.frombuffer(json.dumps(json.loads(array.tobytes())["number"]).encode(), np.uint8)
        if key == "columns":  # These trees impute nothing.
            migrated[f"{prefix}.fill_values"] = np.full(len(array), np.nan, np.float32)
            migrated[f"{prefix}.missing_indicators"] = np.full(len(array), -1)
        migrated[f"{prefix}.{_ESTIMATOR_RENAMES.get(key, key)}"] = array
    return migrated


def migrate_explainer_arrays(content: dict[str, np.ndarray], format_version: int) -> dict[str, np.ndarray]:
    """Convert the content of explainer.safetensors."""
    return content if format_version >= _STANDARD_KEYS_FORMAT else rename_keys(content, _EXPLAINER_RENAMES)


def migrate_field_effect_arrays(content: dict[str, np.ndarray], format_version: int) -> dict[str, np.ndarray]:
    """Convert the content of field_effects.safetensors."""
    return content if format_version >= _STANDARD_KEYS_FORMAT else rename_keys(content, _FIELD_EFFECT_RENAMES)


def migrate_evaluation_record(content: dict[str, Any]) -> dict[str, Any]:
    """Convert one target's entry of evaluation.json. That file has no format version, so its keys decide."""
    migrated = rename_keys(content, {"fitted_on": "training_digests", "shipped": "selected_method"})
    migrated["training_digests"] = rename_keys(migrated["training_digests"], _DIGEST_RENAMES)
    return migrated
