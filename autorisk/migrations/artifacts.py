"""Migration of the metadata of models and fine-tuned models, and the fingerprints of their format 1."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from autorisk.migrations.keys import drop_keys, rename_keys
from autorisk.utils.hashing import hash_file, hash_json

_FINETUNED_RENAMES = {"pretrained": "pretrained_fingerprint", "automatic": "is_automatic"}


def compute_legacy_model_fingerprint(directory: Path, metadata: dict[str, Any]) -> str:
    """Return the fingerprint of a model directory whose metadata lists no `files`."""
    file_names = ("fields.json", "fields.safetensors", "weights.safetensors")
    return hash_json([hash_file(directory / name) for name in file_names])


def compute_legacy_finetuned_fingerprint(directory: Path, metadata: dict[str, Any]) -> str:
    """Return the fingerprint of a fine-tuned model whose metadata lists no `files`."""
    file_hashes = [hash_file(directory / name) for name in ("head.safetensors", "weights.safetensors")]
    return hash_json([drop_keys(metadata, "fingerprint"), *file_hashes])


def migrate_finetuned_metadata(content: dict[str, Any], format_version: int) -> dict[str, Any]:
    """Convert the content of `finetuned.json` to format 3. The stored `format` and `fingerprint` are unchanged."""
    if format_version >= 3:
        return content
    return {"is_automatic": False} | rename_keys(content, _FINETUNED_RENAMES)


def infer_saw_labels(task_weights: Mapping[str, Any]) -> bool:
    """Return `saw_labels` for a `train.json` of release 0.1, which lacks the key and had one task that reads labels."""
    return bool(task_weights.get("supervised"))
