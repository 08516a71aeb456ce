"""Migrations of the network's weights, task weights, model settings and timeline.json to the current model format."""

from collections.abc import Collection, Mapping
from typing import Any

from autorisk.migrations.keys import rename_key_segments, rename_keys

_FIRST_FORMAT_WITH_PLUGIN_SETTINGS = 2
_FIRST_FORMAT_WITH_STANDARD_KEYS = 3

# Format 1 stored these keys for every encoder, including those that do not accept them.
_FORMAT_1_ENCODER_KEYS = frozenset({"blocks", "dropout", "embedding", "kernel", "attention", "heads", "slots"})
# The subset that each built-in encoder accepts. `slots` is accepted only together with `attention: fixed`.
BUILTIN_ENCODER_KEYS: dict[str, frozenset[str]] = {
    "autorisk": _FORMAT_1_ENCODER_KEYS,
    "conv": frozenset({"blocks", "dropout", "embedding", "kernel"}),
    "attention": frozenset({"blocks", "dropout", "embedding", "attention", "heads", "slots"}),
    "bert": frozenset({"blocks", "dropout", "embedding", "heads"}),
    "gru": frozenset({"blocks", "dropout"}),
    "none": frozenset(),
}

# For each prefix of a format 2 state dict key, the new names of the key's dot-separated segments.
_WEIGHT_RENAMES = {
    "centre": {"centre": "output_mean"},
    "mixing": {"mixing": "output_projection"},
    "sketch.": {
        "sketch": "count_projection",
        "usual": "mean_amount_ranks",
        "value_basis": "tfidf_basis",
        "contrast_basis": "residual_basis",
        "habit_basis": "summary_basis",
    },
    "network.sources.": {
        "marker": "source_embedding",
        "masks": "mask_embeddings",
        "mix": "fusion_projection",
        "context": "context_embeddings",
        "narrow": "phrase_embedding",
        "widen": "phrase_projection",
        "from_pretrained": "pretrained_projection",
    },
    "network.encoder.": {
        "steps": "sublayers",
        "within": "local_qkv",
        "across": "global_qkv",
        "project": "input_projection",
        "slot_keys": "memory_keys",
        "out": "output_projection",
        "widen": "hidden_projection",
        "positions": "position_embeddings",
        "projections": "qkv",
        "forwards": "forward_gru",
        "backwards": "backward_gru",
    },
    "network.readout.": {
        "centre": "count_mean",
        "scale": "count_inverse_std",
        "from_counts": "decayed_count_projection",
        "from_states": "state_projection",
        "out": "output_projection",
    },
}
_TASK_WEIGHT_RENAMES = {"forecast.centre": "forecast.target_mean", "forecast.spread": "forecast.target_std"}

_TIMELINE_RENAMES = {"span": "median_span", "gap": "median_gap", "tile": "tile_size"}
_SOURCE_RENAMES = {
    "categories": "category_fields",
    "common": "frequent_tokens",
    "amounts": "amount_quantiles",
    "ordered": "is_ordered",
}
_AMOUNT_RENAMES = {"field": "field_index", "by": "group_by_index", "units": "scales", "knots": "quantiles"}


def migrate_model_settings(
    settings: dict[str, Any], format_version: int, plugin_keys: Collection[str] = ()
) -> dict[str, Any]:
    """Drop the settings that format 1 stored for an encoder that does not accept them.

    Args:
        settings: The `model` entry of model.json.
        format_version: The stored model format.
        plugin_keys: The keys that the encoder accepts, if it is not one of `BUILTIN_ENCODER_KEYS`.
    """
    if format_version >= _FIRST_FORMAT_WITH_PLUGIN_SETTINGS:
        return settings
    encoder = settings["encoder"]
    dropped_keys = set(_FORMAT_1_ENCODER_KEYS.difference(BUILTIN_ENCODER_KEYS.get(encoder, plugin_keys)))
    if encoder in BUILTIN_ENCODER_KEYS and settings["attention"] != "fixed":
        dropped_keys.add("slots")
    if encoder == "none":
        dropped_keys.add("pooling")
    return {key: value for key, value in settings.items() if key not in dropped_keys}


def migrate_weights[Weight](
    weights: Mapping[str, Weight], format_version: int, expected_keys: Collection[str]
) -> dict[str, Weight]:
    """Rename the keys of a stored state dict.

    Args:
        weights: The content of weights.safetensors, of a pretrained or a fine-tuned model.
        format_version: The stored model format. Formats 1 and 2 are told apart by their keys.
        expected_keys: The state dict keys of the model to load into. A stored key that is among them is not renamed,
            which preserves the keys of third-party plugins.
    """
    if format_version >= _FIRST_FORMAT_WITH_STANDARD_KEYS:
        return dict(weights)
    if not any(key.startswith("network.") for key in weights):
        weights = _nest_network_weights(weights)
    migrated: dict[str, Weight] = {}
    for key, weight in weights.items():
        renames = next((renames for prefix, renames in _WEIGHT_RENAMES.items() if key.startswith(prefix)), {})
        migrated |= {key: weight} if key in expected_keys else rename_key_segments({key: weight}, renames)
    return migrated


def _nest_network_weights[Weight](weights: Mapping[str, Weight]) -> dict[str, Weight]:
    """Convert the keys of format 1, which had the network's weights at the top level, to those of format 2."""
    top_level_prefixes = ("sketch.", "centre", "mixing")
    return {
        key if key.startswith(top_level_prefixes) else f"network.{key}": weight
        for key, weight in rename_keys(weights, {"cls": "readout.token"}).items()
        if key != "place"
    }


def migrate_task_weights[Weight](weights: Mapping[str, Weight], format_version: int) -> dict[str, Weight]:
    """Rename the keys of tasks.safetensors, each of which starts with the name of its task."""
    if format_version >= _FIRST_FORMAT_WITH_STANDARD_KEYS:
        return dict(weights)
    return rename_keys(weights, _TASK_WEIGHT_RENAMES)


def migrate_timeline(content: dict[str, Any], format_version: int) -> dict[str, Any]:
    """Rename the keys of timeline.json."""
    if format_version >= _FIRST_FORMAT_WITH_STANDARD_KEYS:
        return content
    sources = []
    for source in content["sources"]:
        amounts = [rename_keys(amount, _AMOUNT_RENAMES) for amount in source["amounts"]]
        sources.append(rename_keys(source | {"amounts": amounts}, _SOURCE_RENAMES))
    return rename_keys(content | {"sources": sources}, _TIMELINE_RENAMES)
