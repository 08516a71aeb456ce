"""Select the targets to fit and the samples to test on, and check that they have enough labels."""

from collections.abc import Sequence

import numpy as np

from autorisk.data.event_store import DiskEventStore
from autorisk.data.labels import Labels
from autorisk.data.users import find_user_indices
from autorisk.downstream.labeled_dataset import LabeledDataset
from autorisk.errors import InputError, suggest_name

# Each minimum counts users, or groups, and applies to each of two classes.
MIN_TRAINING_USERS = 5
MIN_HELD_OUT_USERS = 2
MIN_USERS_FOR_VERDICT = 10  # With fewer, bootstrap intervals are too narrow.


def select_targets(labeled: LabeledDataset, names: Sequence[str] = ()) -> list[Labels]:
    """Return the labels of the targets `names`, or of all targets if it is empty.

    Raises:
        InputError: A target does not exist, or has too few training labels.
    """
    for name in names:
        if name not in labeled.labels:
            raise InputError(f"target: the run has no target {name!r}; {suggest_name(name, labeled.labels)}")
    targets = [labeled.labels[name] for name in dict.fromkeys(names or labeled.labels)]
    subset_name = "in the samples" if labeled.is_cross_validated else "before the split"
    for labels in targets:
        mask = labels.training_mask & ~labeled.reserved_mask
        _check_label_count(labeled, labels, mask, MIN_TRAINING_USERS, subset_name, labels.immature_count)
    return targets


def get_test_mask(labeled: LabeledDataset, labels: Labels) -> np.ndarray:
    """Return the mask of the samples that `evaluate` reports on.

    Raises:
        InputError: There are too few of them, or pretraining saw events after the cut-off of one.
    """
    if labeled.is_cross_validated:
        mask = labels.training_mask & ~labeled.reserved_mask
    else:
        _check_held_out_not_empty(labeled)
        mask = labeled.held_out_mask & labels.labeled_mask
        _check_label_count(labeled, labels, mask, MIN_HELD_OUT_USERS, "in the held-out period")
        # A returning user's later loan is a valid out-of-time test. With a split by column, that overlap is leakage.
        new_user_mask = mask & ~get_overlap_mask(labeled, labels)
        if labeled.oot_from is None and has_enough_for_verdict(labeled, labels, new_user_mask):
            mask = new_user_mask
    _check_no_pretraining_leakage(labeled, mask)
    return mask


def get_overlap_mask(labeled: LabeledDataset, labels: Labels) -> np.ndarray:
    """Return the mask of the held-out samples whose group has a training label that may reflect the same outcome.

    With a split by date, a label with `horizon` or `known_at` cannot, since it was known before the held-out period.
    """
    target = labeled.get_target_config(labels)
    if labeled.oot_from is not None and (target.horizon or target.known_at):
        return np.zeros(len(labeled), bool)
    has_training_label = np.isin(labeled.groups, labeled.groups[labels.training_mask])
    return labeled.held_out_mask & labels.labeled_mask & has_training_label


def has_enough_for_verdict(labeled: LabeledDataset, labels: Labels, rows: np.ndarray) -> bool:
    """Return whether `rows`, a mask or indices, have enough users for a reliable confidence interval."""
    return _has_enough_users(labeled, labels, rows, MIN_USERS_FOR_VERDICT)


def _count_users_by_class(labeled: LabeledDataset, labels: Labels, rows: np.ndarray) -> dict[str, int]:
    """Count the distinct groups of each class that occurs in `rows`."""
    groups = labeled.groups[rows]
    class_indices = labels.class_indices[rows]
    counts = {name: len(np.unique(groups[class_indices == index])) for index, name in enumerate(labels.classes)}
    return {name: count for name, count in counts.items() if count}


def _has_enough_users(labeled: LabeledDataset, labels: Labels, rows: np.ndarray, min_users: int) -> bool:
    if labels.values is None:
        return sum(count >= min_users for count in _count_users_by_class(labeled, labels, rows).values()) >= 2
    groups = labeled.groups[rows]
    values = labels.values[rows]
    if len(np.unique(groups)) < 2 * min_users:
        return False
    # A target such as a loss is 0 for most samples, so the information is in the others.
    return len(np.unique(groups[values != np.median(values)])) >= min_users


def _check_label_count(
    labeled: LabeledDataset,
    labels: Labels,
    mask: np.ndarray,
    min_users: int,
    subset_name: str,
    immature_count: int = 0,
) -> None:
    """Raise `InputError` unless `mask` selects enough users. `subset_name` and `immature_count` go in the message."""
    if _has_enough_users(labeled, labels, mask, min_users):
        return
    counts = _count_users_by_class(labeled, labels, mask)
    unit = "groups" if labeled.samples_config.group else "users"
    requirement = f"two classes need {min_users} {unit} each"
    if not (mask & labels.labeled_mask).any():
        problem = f"no labels {subset_name}"
    elif labels.values is not None:
        problem = f"too few different labels {subset_name}"
        requirement = f"a number needs {2 * min_users} {unit}, of which {min_users} differ from the median"
    elif len(counts) == 1:
        problem = f"only one class, {next(iter(counts))!r}, {subset_name}"
    else:
        formatted_counts = ", ".join(f"{count} {unit} of {name!r}" for name, count in counts.items())
        problem = f"too few labels {subset_name} ({formatted_counts})"
    if immature_count:
        problem += f", as {immature_count:,} more were not yet known at `oot_from`"
    hint = "shorten the `horizon`" if labeled.get_target_config(labels).source else "add labels"
    if not labeled.is_cross_validated:
        hint += " or move the split"
    raise InputError(f"target {labels.name!r}: has {problem}; {requirement}, so {hint}")


def _check_held_out_not_empty(labeled: LabeledDataset) -> None:
    split = labeled.config.split
    if not split or labeled.held_out_mask.any():
        return
    if split.column:
        raise InputError(f"split.column: {split.column!r} marks no sample as held out; mark some, or drop `split`")
    samples = labeled.dataset.samples
    if samples.as_of is None:
        raise InputError("split.oot_from: the samples have no `as_of`, so none is out of time; add it")
    last_as_of = samples.get_key_columns()["as_of"][int(samples.as_of.argmax())]
    raise InputError(
        f"split.oot_from: the out-of-time period from {split.oot_from} is empty, as the last `as_of` is {last_as_of}; "
        "train again with an earlier date"
    )


def _check_no_pretraining_leakage(labeled: LabeledDataset, mask: np.ndarray) -> None:
    """Reject test samples that were added after training with a cut-off before events that pretraining saw."""
    store_directory = labeled.artifacts.run_directory.store_directory
    if not store_directory.exists():
        return
    training_store = DiskEventStore(store_directory)
    samples = labeled.dataset.samples
    user_indices = find_user_indices(samples.user_ids, training_store.user_ids)
    has_time = [source.read_options.has_time for source in training_store.sources]
    training_cutoffs = training_store.training_cutoffs[user_indices][:, has_time]
    is_leaked = mask & (user_indices >= 0) & (training_cutoffs > samples.cutoff_times[:, None]).any(axis=1)
    if is_leaked.any():
        user_id = samples.user_ids[int(is_leaked.argmax())].as_py()
        raise InputError(
            f"samples: changed since training, which saw events of user {user_id!r} from after their `as_of`; "
            "train again"
        )
