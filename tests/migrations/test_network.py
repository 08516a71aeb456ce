import pytest

from autorisk.config import ModelSettings
from autorisk.migrations.network import (
    BUILTIN_ENCODER_KEYS,
    migrate_model_settings,
    migrate_task_weights,
    migrate_weights,
)
from autorisk.model.settings import apply_plugin_defaults

FORMAT_1_SETTINGS = {
    "hidden": 8,
    "blocks": 1,
    "attention": "block",
    "heads": 2,
    "kernel": 5,
    "slots": 16,
    "dropout": 0.0,
    "embedding": None,
    "pooling": "mean",
}


@pytest.mark.parametrize("attention", ["block", "fixed"])
@pytest.mark.parametrize("encoder", BUILTIN_ENCODER_KEYS)
def test_migrate_model_settings_keeps_exactly_accepted_keys(encoder, attention):
    stored = FORMAT_1_SETTINGS | {"encoder": encoder, "attention": attention}
    migrated = migrate_model_settings(stored, 1)
    resolved = apply_plugin_defaults(ModelSettings.parse(migrated)).model_dump(exclude_none=True)
    expected_keys = resolved.keys() & stored.keys() - ({"pooling"} if encoder == "none" else set())
    assert {key for key, value in migrated.items() if value is not None} == expected_keys


def test_migrate_model_settings_keeps_plugin_keys():
    migrated = migrate_model_settings(FORMAT_1_SETTINGS | {"encoder": "custom"}, 1, ["blocks", "slots"])
    assert migrated == {"encoder": "custom", "hidden": 8, "pooling": "mean", "blocks": 1, "slots": 16}


def test_migrate_weights_nests_format_1_keys():
    stored = {"place": 0, "cls": 1, "encoder.widen.weight": 2, "sketch.usual": 3, "centre": 4}
    assert migrate_weights(stored, 1, expected_keys=[]) == {
        "network.readout.token": 1,
        "network.encoder.hidden_projection.weight": 2,
        "count_projection.mean_amount_ranks": 3,
        "output_mean": 4,
    }


def test_migrate_weights_preserves_plugin_keys():
    stored = {"network.encoder.out.weight": 0, "network.readout.out.weight": 1}
    migrated = migrate_weights(stored, 2, expected_keys=["network.encoder.out.weight"])
    assert migrated == {"network.encoder.out.weight": 0, "network.readout.output_projection.weight": 1}


def test_migrate_task_weights_renames_only_builtin_task():
    stored = {"forecast.centre": 0, "custom.centre": 1}
    assert migrate_task_weights(stored, 2) == {"forecast.target_mean": 0, "custom.centre": 1}
