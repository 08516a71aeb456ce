"""Migrate the checkpoint of an unfinished run from format 1, which has no `format_version` key."""

from collections.abc import Collection, Mapping
from typing import Any

from autorisk.migrations.keys import rename_keys
from autorisk.migrations.network import migrate_task_weights, migrate_weights

_MODEL_FORMAT_OF_CHECKPOINT_FORMAT_1 = 2
_CHECKPOINT_RENAMES = {"data": "data_fingerprint", "progress": "train_state"}
_TRAIN_STATE_RENAMES = {
    "steps": "step_count",
    "events_seen": "event_count",
    "longest_sequence": "max_sequence_length",
    "earlier_seconds": "elapsed_seconds",
}


def migrate_checkpoint(content: dict[str, Any], format_version: int, expected_keys: Collection[str]) -> dict[str, Any]:
    """Return the content of checkpoint.pt in the current format.

    Args:
        content: The loaded checkpoint.
        format_version: The checkpoint's format.
        expected_keys: The state dict keys of the module to load into; see `migrate_weights`.
    """
    if format_version >= 2:
        return content
    checkpoint = rename_keys(content, _CHECKPOINT_RENAMES)
    checkpoint["train_state"] = rename_keys(checkpoint["train_state"], _TRAIN_STATE_RENAMES)
    checkpoint["weights"] = _migrate_module_weights(checkpoint["weights"], expected_keys)
    checkpoint["runtime"] = checkpoint["runtime"] | {"cuda_graph": False}
    best = checkpoint["best"]
    checkpoint["best"] = best | {"weights": _migrate_module_weights(best["weights"], expected_keys)} if best else None
    return checkpoint


def _migrate_module_weights(weights: Mapping[str, Any], expected_keys: Collection[str]) -> dict[str, Any]:
    """Migrate a state dict whose keys start with `model.` or `tasks.`."""
    model_format = _MODEL_FORMAT_OF_CHECKPOINT_FORMAT_1
    expected_model_keys = {key.removeprefix("model.") for key in expected_keys}
    weights_by_prefix = {
        "model.": migrate_weights(_extract_prefixed(weights, "model."), model_format, expected_model_keys),
        "tasks.": migrate_task_weights(_extract_prefixed(weights, "tasks."), model_format),
    }
    return {prefix + key: weight for prefix, group in weights_by_prefix.items() for key, weight in group.items()}


def _extract_prefixed(weights: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    return {key.removeprefix(prefix): weight for key, weight in weights.items() if key.startswith(prefix)}
