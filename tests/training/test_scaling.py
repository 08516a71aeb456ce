import pytest

from autorisk.config import ModelSettings
from autorisk.model.settings import apply_plugin_defaults
from autorisk.training.scaling import choose_batch_slots, choose_step_count, scale_model_settings


@pytest.mark.parametrize(
    ("settings", "event_count", "device_type", "expected_size"),
    [
        ({}, 10**7, "cuda", (3, 128)),
        ({}, 10**5, "cuda", (2, 64)),
        ({}, 10**7, "cpu", (2, 64)),
        ({"blocks": 1, "embedding": 32}, 10**7, "cuda", (1, 32)),
    ],
)
def test_model_size_follows_data_and_device(settings, event_count, device_type, expected_size):
    scaled = apply_plugin_defaults(scale_model_settings(ModelSettings.parse(settings), event_count, device_type))
    assert (scaled.blocks, scaled.embedding_width) == expected_size


@pytest.mark.parametrize(
    ("user_count", "slots_per_user", "device_type", "expected_slots"),
    [(2100, 24, "cpu", 2048), (2100, 300, "cpu", 4096), (100, 300, "cpu", 2048), (10**7, 180, "cuda", 131_072)],
)
def test_batch_size_follows_data_and_device(user_count, slots_per_user, device_type, expected_slots):
    assert choose_batch_slots(user_count * slots_per_user, user_count, device_type) == expected_slots


@pytest.mark.parametrize(
    ("steps_per_epoch", "sees_outcomes", "expected_steps"),
    [(1, False, 50), (100, False, 2000), (100, True, 400), (1000, False, 3000), (10_000, False, 10_000)],
)
def test_step_count_follows_data(steps_per_epoch, sees_outcomes, expected_steps):
    assert choose_step_count(steps_per_epoch, 4000, "cpu", sees_outcomes) == expected_steps
