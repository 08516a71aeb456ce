"""A dataset's events, sorted for point-in-time lookups."""

import numpy as np
import pandas as pd

from benchmarks.datasets import Dataset

MAX_EVENT_TYPES = 50


class Histories:
    """The events of a dataset, sorted by user and time.

    Attributes:
        categories: The categorical fields.
        amounts: The numeric fields.
        type_field: The first categorical field with at most `MAX_EVENT_TYPES` values.
        events: Has `user` as an integer code, `at`, the fields, and `gap`: the days since the user's previous event.
        samples: Has `user` as the same code, and `as_of`.
        pretraining_cutoffs: Has `user` and `as_of`, which is the start of the out-of-time sample, or else the user's
            first observation date, or else the end of the user's history.
    """

    def __init__(self, dataset: Dataset) -> None:
        self.categories = dataset.list_fields("category")
        self.amounts = dataset.list_fields("amount")
        user_codes, user_ids = pd.factorize(dataset.events.user)
        dtypes = dict.fromkeys(self.categories, "category") | dict.fromkeys(self.amounts, float)
        events = dataset.events[["at", *dtypes]].astype(dtypes).assign(user=user_codes)
        self.events = events.sort_values(["user", "at"], ignore_index=True)
        event_times = self.events.groupby("user")["at"]
        self.events["gap"] = event_times.diff() / pd.Timedelta(days=1)
        self.type_field = next(name for name in self.categories if events[name].nunique() <= MAX_EVENT_TYPES)
        self.samples = dataset.samples[["as_of"]].assign(user=user_ids.get_indexer(dataset.samples.user))

        end_times = event_times.max() + pd.Timedelta(seconds=1)
        first_dates = self.samples.groupby("user").as_of.min().reindex(end_times.index).fillna(end_times)
        cutoffs = pd.Timestamp(dataset.oot_start) if dataset.oot_start else first_dates.to_numpy()
        self.pretraining_cutoffs = pd.DataFrame({"user": end_times.index, "as_of": cutoffs})

    def find_visible_ranges(self, keys: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
        """Return the start and end index in `events` of each row's events: those of its `user` before its `as_of`."""
        users = self.events.user.to_numpy()
        times = self.events["at"].to_numpy()
        starts = np.searchsorted(users, keys.user, "left")
        ends = np.searchsorted(users, keys.user, "right")
        bounds = zip(starts, ends, keys.as_of.to_numpy(), strict=True)
        return starts, starts + [np.searchsorted(times[start:end], as_of) for start, end, as_of in bounds]
