"""The users, events and labels that pretraining may learn from."""

from dataclasses import dataclass

import numpy as np

from autorisk.config import Config
from autorisk.data.cutoffs import load_samples
from autorisk.data.event_store import DiskEventStore
from autorisk.data.labels import UNLABELED, read_targets
from autorisk.data.splits import get_oot_start, get_pretraining_label_mask
from autorisk.data.users import find_user_indices
from autorisk.errors import InputError
from autorisk.utils.ragged import search_sorted_ranges

_VALIDATION_FRACTION = 0.05
_MIN_VALIDATION_USERS = 2
_MAX_VALIDATION_USERS = 1024
_MIN_USERS_FOR_VALIDATION = 4
_MAX_WITHHELD_EVENT_FRACTION = 0.25


@dataclass
class PretrainingLabels:
    """The labeled samples that a supervised pretraining task may see: the training samples of reserved users."""

    class_counts: list[int]  # The number of classes of each target.
    user_indices: np.ndarray  # [sample_count]
    cutoff_times: np.ndarray  # [sample_count]
    class_indices: np.ndarray  # [sample_count, target_count]; UNLABELED where a label is missing.

    def select_users(self, user_indices: np.ndarray) -> PretrainingLabels:
        """Return the samples of these users."""
        mask = np.isin(self.user_indices, user_indices)
        return PretrainingLabels(
            self.class_counts, self.user_indices[mask], self.cutoff_times[mask], self.class_indices[mask]
        )


def split_users(store: DiskEventStore, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Randomly split the users who have training events.

    Returns:
        The indices of the training users and of the validation users. With very few users, the second is empty.
    """
    user_indices = np.random.default_rng(seed).permutation(np.flatnonzero(store.training_event_counts.any(axis=1)))
    validation_count = 0
    if len(user_indices) >= _MIN_USERS_FOR_VALIDATION:
        target_count = _VALIDATION_FRACTION * len(user_indices)
        validation_count = int(np.clip(target_count, _MIN_VALIDATION_USERS, _MAX_VALIDATION_USERS))
    return user_indices[validation_count:], user_indices[:validation_count]


def read_labeled_samples(config: Config, store: DiskEventStore) -> PretrainingLabels:
    """Read the labels for the `supervised` task.

    Raises:
        InputError: If there is no target, or if a target is numeric or has fewer than two usable classes.
    """
    if not config.samples or not config.samples.targets:
        raise InputError(
            "tasks.supervised: needs labels, but there are no `samples.targets`; add them or drop the task"
        )
    samples = load_samples(config, store)
    oot_start = get_oot_start(config, store.timestamp_kinds, samples)
    user_indices = find_user_indices(samples.user_ids, store.user_ids)
    has_events = (user_indices >= 0) & store.training_event_counts[user_indices].any(axis=1)
    is_allowed = get_pretraining_label_mask(samples.user_ids) & has_events

    class_counts = []
    label_columns = []
    for labels in read_targets(config, store, samples, oot_start).values():
        if labels.is_regression:
            raise InputError(f"tasks.supervised: predicts classes, and {labels.name!r} is a number; drop the task")
        is_usable = labels.training_mask & is_allowed
        if len(np.unique(labels.class_indices[is_usable])) < 2:
            raise InputError(
                f"tasks.supervised: target {labels.name!r} has fewer than two classes among the training labels of "
                "the half of the users that pretraining may learn from; add labels or drop the task"
            )
        class_counts.append(len(labels.classes))
        label_columns.append(np.where(is_usable, labels.class_indices, UNLABELED))
    class_indices = np.stack(label_columns, axis=1)
    mask = (class_indices != UNLABELED).any(axis=1)
    return PretrainingLabels(class_counts, user_indices[mask], samples.cutoff_times[mask], class_indices[mask])


def compute_seen_until(config: Config, store: DiskEventStore) -> tuple[np.ndarray, bool]:
    """Withhold the outcome periods of labeled users from causal pretraining.

    With `split.oot_from`, the training events include what followed a training sample's cutoff. A network that
    forecasts those events can memorize the outcome, and stacking would then overrate the network. So they are withheld
    for as many labeled users as `_MAX_WITHHELD_EVENT_FRACTION` allows, and stacking is fitted on those users only.

    Returns:
        For each user, the timestamp from which pretraining sees no events, shape [user_count]; and whether it still
        sees the outcome period of any training sample.
    """
    has_time = [source.read_options.has_time for source in store.sources]
    seen_until = store.training_cutoffs[:, has_time].min(axis=1)
    if not config.samples or not config.samples.targets:
        return seen_until, False
    samples = load_samples(config, store)
    if samples.as_of is None:
        return seen_until, False

    targets = read_targets(config, store, samples, get_oot_start(config, store.timestamp_kinds, samples)).values()
    sample_users = find_user_indices(samples.user_ids, store.user_ids)
    is_labeled = np.any([labels.training_mask for labels in targets], axis=0) & (sample_users >= 0)
    first_label_times = seen_until.copy()
    np.minimum.at(first_label_times, sample_users[is_labeled], samples.as_of[is_labeled])

    exposed_users = np.random.default_rng(config.train.seed).permutation(np.flatnonzero(first_label_times < seen_until))
    withheld_counts = np.zeros(len(exposed_users), np.int64)
    for source in store.sources:
        if source.read_options.has_time:
            starts, ends = source.get_row_ranges(exposed_users)
            first_withheld = search_sorted_ranges(source.time, starts, ends, first_label_times[exposed_users])
            withheld_counts += (
                search_sorted_ranges(source.time, starts, ends, seen_until[exposed_users]) - first_withheld
            )
    max_withheld_count = _MAX_WITHHELD_EVENT_FRACTION * store.training_event_counts.sum()
    protected_users = exposed_users[withheld_counts.cumsum() <= max_withheld_count]
    seen_until[protected_users] = first_label_times[protected_users]
    return seen_until, len(protected_users) < len(exposed_users)
