"""The defaults that follow from the size of the data and from the device: model size, batch size and step count.

None of them depends on a clock, so the same config, data and seed give the same run however busy the machine is.
"""

import math
from typing import NamedTuple

import numpy as np

from autorisk.config import ModelSettings
from autorisk.registry import ENCODERS


class DeviceScale(NamedTuple):
    """The limits of the defaults on one type of device. A slot is one position of the encoder's input."""

    min_batch_slots: int
    max_batch_slots: int
    pretraining_slots: int  # Pretraining repeats the data until it has processed this many, within the epoch limits.
    finetuning_slots: int  # The most that one fine-tuned model processes.
    max_finetuning_rows: int  # In one step.


DEVICE_SCALES = {
    "cpu": DeviceScale(2048, 8192, 12_000_000, 12_000_000, 256),
    "cuda": DeviceScale(8192, 131_072, 500_000_000, 200_000_000, 1024),
}
_TARGET_BATCHES_PER_EPOCH = 256
_TARGET_USERS_PER_BATCH = 16  # Quick Thought's negatives, where histories are long.
_MIN_BATCHES_PER_EPOCH = 128
_MAX_SLOTS_FOR_LONG_HISTORIES = 8192
_MAX_EPOCHS = 20
# If the forecast targets include outcomes of training samples, more epochs memorize them, and downstream models that
# are fitted on those samples' embeddings do not generalize.
_MAX_EPOCHS_WITH_OUTCOMES = 4
_MIN_STEPS = 50
_MIN_EVENTS_FOR_LARGE_MODEL = 2_000_000
_PUBLISHED_BLOCK_COUNT = 3


def scale_model_settings(settings: ModelSettings, event_count: int, device_type: str) -> ModelSettings:
    """On a GPU with enough training events, default to the published size: three blocks of width `hidden`."""
    if device_type != "cuda" or event_count < _MIN_EVENTS_FOR_LARGE_MODEL:
        return settings
    return fill_encoder_size(settings, {"blocks": _PUBLISHED_BLOCK_COUNT, "embedding": settings.hidden})


def fill_encoder_size(settings: ModelSettings, size: dict[str, int | None]) -> ModelSettings:
    """Apply the entries of `size` that the config leaves open and for which the encoder has no fixed default."""
    fields = ENCODERS.get(settings.encoder, "model.encoder").Settings.model_fields
    open_names = [name for name in size if name in fields and fields[name].default is None]
    updates = {name: size[name] for name in open_names if getattr(settings, name, None) is None}
    return ModelSettings.parse(settings.model_dump() | updates, "model")


def choose_batch_slots(total_slots: float, user_count: int, device_type: str) -> int:
    """Return the slots in a causal batch, a power of two, for a training set of `total_slots` slots."""
    scale = DEVICE_SCALES[device_type]
    target_user_count = min(_TARGET_USERS_PER_BATCH, user_count / _MIN_BATCHES_PER_EPOCH)
    slots_for_users = min(target_user_count * total_slots / user_count, _MAX_SLOTS_FOR_LONG_HISTORIES)
    slot_count = max(total_slots / _TARGET_BATCHES_PER_EPOCH, slots_for_users)
    return 2 ** round(math.log2(np.clip(slot_count, scale.min_batch_slots, scale.max_batch_slots)))


def choose_step_count(steps_per_epoch: float, slots_per_step: float, device_type: str, sees_outcomes: bool) -> int:
    """Return the default number of pretraining steps: at least one epoch, and more of them for less data."""
    epoch_count = DEVICE_SCALES[device_type].pretraining_slots / (steps_per_epoch * slots_per_step)
    epoch_count = np.clip(epoch_count, 1, _MAX_EPOCHS_WITH_OUTCOMES if sees_outcomes else _MAX_EPOCHS)
    return max(_MIN_STEPS, math.ceil(epoch_count * steps_per_epoch))
