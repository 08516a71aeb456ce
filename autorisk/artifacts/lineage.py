"""The rules for a run that uses a previous run's model, by `train --from` or `train --pretrained`."""

from typing import Any

import numpy as np

from autorisk.artifacts.model_artifacts import ModelArtifacts
from autorisk.clock import MIN_TIMESTAMP, format_timestamp
from autorisk.config import Config
from autorisk.data.cutoffs import load_samples
from autorisk.data.event_store import EventStore
from autorisk.data.splits import get_oot_start
from autorisk.data.users import find_user_indices
from autorisk.errors import InputError


def describe_lineage(previous: ModelArtifacts | None) -> dict[str, Any]:
    """Return the entry of train.json that identifies the previous model, or {} if there is none."""
    if not previous:
        return {}
    return {"started_from": {"fingerprint": previous.fingerprint, "last_event": previous.last_training_time}}


def validate_has_store(previous: ModelArtifacts, option: str) -> None:
    """Raise `InputError` unless `previous`, the value of the command-line `option`, is a run with its event store."""
    if not previous.run_directory.store_directory.exists():
        raise InputError(
            f"{option}: {previous.path} has no record of the events that its model has seen; give the run directory"
        )


def validate_no_leakage(previous: ModelArtifacts, config: Config, store: EventStore, option: str) -> None:
    """Raise `InputError` if the previous model has seen labels or events that the new run holds out.

    Args:
        previous: The previous run.
        config: The new run's config.
        store: The new run's events.
        option: The command-line option that named `previous`, for error messages.
    """
    prefix = f"{option}: the model in {previous.path}"
    if previous.saw_labels:
        raise InputError(f"{prefix} was pretrained on labels, which may be held out now; train without {option}")
    samples = load_samples(config, store) if config.samples else None
    oot_start = get_oot_start(config, store.timestamp_kinds, samples)
    last_time = format_timestamp(previous.last_training_time)
    if oot_start is not None:
        if previous.last_training_time >= oot_start:
            raise InputError(
                f"{prefix} has seen events up to {last_time}, which is past `split.oot_from`; "
                "move the split later, or pretrain that model again with this `split.oot_from`"
            )
        return
    if samples is None or (samples.as_of is None and not config.split):
        return

    is_test = samples.get_held_out_mask(None) if config.split else np.ones(len(samples), bool)
    has_events = find_user_indices(samples.user_ids, store.user_ids) >= 0
    max_allowed_times = MIN_TIMESTAMP if samples.as_of is None else samples.as_of
    is_leaked = is_test & has_events & (previous.get_seen_until(samples.user_ids) > max_allowed_times)
    if is_leaked.any():
        user_id = samples.user_ids[int(is_leaked.argmax())].as_py()
        raise InputError(
            f"{prefix} has seen events of user {user_id!r} that are held out now; "
            "hold out later samples, or pretrain that model again with a `split.oot_from` before them"
        )
    if samples.as_of is None or not config.split or not is_test.any():
        return
    if previous.last_training_time > samples.as_of[is_test].max():
        raise InputError(
            f"{prefix} has seen events up to {last_time}, which is past the last held-out `as_of`; "
            "hold out later samples, or pretrain that model again with a `split.oot_from` before them"
        )
