"""Detection of rows that are in reverse chronological order, which determines the order of events with equal times.

The direction of a source is inferred once, in training. Only a user's own rows can override it, so that the order of a
user's events never depends on the other users of a file or request.
"""

import numpy as np
import pyarrow as pa

from autorisk.io.parsing.arrays import to_numpy_filled, to_numpy_mask

NEWEST_FIRST = "newest_first"  # The name of an output column of `EventReader`, and a key of `InferredFormats.formats`.
# A statement that is sorted by booking date has some steps in the opposite direction in its value dates.
_MIN_STEP_RATIO = 3
# A few rows may run in either direction by chance.
_MIN_EXCESS_STEPS_TO_OVERRIDE = 4


def infer_newest_first(events: pa.Table) -> bool | None:
    """Return whether the time steps between consecutive rows of each user mostly go backwards, or None without steps.

    Args:
        events: The columns `user` and `time` of `EventReader`, in file order.
    """
    events = events.select(["user", "time"]).drop_null()
    user_indices = events["user"].combine_chunks().dictionary_encode().indices.to_numpy()
    backward_counts, forward_counts = _count_time_steps(user_indices, events["time"].to_numpy())
    if not backward_counts.any() and not forward_counts.any():
        return None
    return bool(backward_counts.sum() > _MIN_STEP_RATIO * forward_counts.sum())


def find_reversed_rows(events: pa.RecordBatch, configured_value: bool | None) -> np.ndarray:
    """Return a mask of the events whose ties must be sorted in reverse file order, shape [event_count].

    Args:
        events: All events of some users, with each user's in file order. `user` is a non-negative index, `time` has no
            nulls, and `newest_first` is the source's direction, or null for an event that must keep its position.
        configured_value: The source's `newest_first` setting, which no user's rows override.
    """
    is_newest_first = to_numpy_mask(events[NEWEST_FIRST])
    if configured_value is not None or not len(events):
        return is_newest_first
    user_indices = events["user"].to_numpy()
    backward_counts, forward_counts = _count_time_steps(user_indices, to_numpy_filled(events["time"], 0))
    runs_backward = backward_counts - _MIN_STEP_RATIO * forward_counts >= _MIN_EXCESS_STEPS_TO_OVERRIDE
    runs_forward = forward_counts - _MIN_STEP_RATIO * backward_counts >= _MIN_EXCESS_STEPS_TO_OVERRIDE
    is_reversed = np.where(is_newest_first, ~runs_forward[user_indices], runs_backward[user_indices])
    return is_reversed & to_numpy_mask(events[NEWEST_FIRST].is_valid())


def _count_time_steps(user_indices: np.ndarray, times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each user's numbers of backward and of forward steps between consecutive rows, shape [user_count]."""
    order = np.argsort(user_indices, kind="stable")
    sorted_users = user_indices[order]
    steps = np.where(np.diff(sorted_users) == 0, np.diff(times[order]), 0)
    user_count = int(user_indices.max(initial=-1)) + 1
    backward_counts = np.bincount(sorted_users[1:][steps < 0], minlength=user_count)
    forward_counts = np.bincount(sorted_users[1:][steps > 0], minlength=user_count)
    return backward_counts, forward_counts
