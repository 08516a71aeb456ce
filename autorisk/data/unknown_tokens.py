"""Counting of `[UNK]` tokens, and the warning when new data has significantly more than the training data."""

import logging
import math
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from autorisk.batch import ArrayCodes
from autorisk.data.schema import FittedField, FittedSource

logger = logging.getLogger(__name__)

_MIN_EVENT_COUNT = 50
_MIN_RATE_INCREASE = 0.05
_WARNING_Z_SCORE = 3
_MIN_VARIANCE = 0.02  # so that one unusual user triggers no warning where the training rate is 0


class UnknownTokenStatistics(NamedTuple):
    """The `[UNK]` rate of each field with a vocabulary, in a subset of a source's events."""

    event_count: int
    user_count: int
    unk_rates: dict[str, float]

    def to_state(self) -> dict[str, Any]:
        """Return the JSON form."""
        return {"event_count": self.event_count, "user_count": self.user_count, "unk_rates": self.unk_rates}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        """Restore the result of `to_state`."""
        return cls(state["event_count"], state["user_count"], state["unk_rates"])


class UnknownTokenCounter:
    """Accumulates `UnknownTokenStatistics` over the batches of one source."""

    def __init__(self, source: FittedSource, user_count: int) -> None:
        self._fields = source.declared_fields
        self._event_count = 0
        self._has_events = np.zeros(user_count, bool)
        self._unknown_counts: Counter[str] = Counter()
        self._token_counts: Counter[str] = Counter()

    def update(self, field_codes: list[ArrayCodes], user_indices: np.ndarray, mask: np.ndarray) -> None:
        """Count the events of a batch for which `mask` is True. `user_indices` and `mask` have shape [event_count]."""
        self._event_count += int(mask.sum())
        self._has_events[user_indices[mask]] = True
        for field, codes in zip(self._fields, field_codes, strict=False):  # the event time's codes come last
            selected_codes = codes if mask.all() else codes.take(np.flatnonzero(mask))
            unknown_count = field.plugin.count_unknown_arrays(selected_codes)
            if unknown_count is not None:
                self._unknown_counts[field.name] += unknown_count
                self._token_counts[field.name] += len(selected_codes.values)

    def compute_statistics(self) -> UnknownTokenStatistics:
        """Return the statistics of all updates so far."""
        unk_rates = {name: self._unknown_counts[name] / count for name, count in self._token_counts.items() if count}
        return UnknownTokenStatistics(self._event_count, int(self._has_events.sum()), unk_rates)


def warn_unk_rate_increases(source: FittedSource, subsets: Sequence[UnknownTokenStatistics]) -> None:
    """Log a warning for each field whose `[UNK]` rate is significantly above training's in any of `subsets`."""
    for field in source.declared_fields:
        subset = next((subset for subset in subsets if _has_significant_increase(field, subset)), None)
        if subset is not None:
            logger.warning(
                "warning: %s.%s: %.0f%% is unknown to the model in %s new events, against %.0f%% in training; "
                "check that its format is unchanged, or train again on recent data",
                source.name,
                field.name,
                100 * subset.unk_rates[field.name],
                f"{subset.event_count:,}",
                100 * (field.unk_rate or 0),
            )


def _has_significant_increase(field: FittedField, subset: UnknownTokenStatistics) -> bool:
    """Apply a one-sided z-test with the margin `_MIN_RATE_INCREASE`."""
    if field.unk_rate is None or subset.event_count < _MIN_EVENT_COUNT or field.name not in subset.unk_rates:
        return False
    expected_rate = min(1, field.unk_rate + field.marginal_token_rate)
    # The sample size is the number of users, because one user's events repeat the same values.
    standard_error = math.sqrt(max(expected_rate * (1 - expected_rate), _MIN_VARIANCE) / subset.user_count)
    return subset.unk_rates[field.name] > expected_rate + _MIN_RATE_INCREASE + _WARNING_Z_SCORE * standard_error
