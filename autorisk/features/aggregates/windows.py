"""Select the look-back windows of the aggregates."""

from collections.abc import Iterable
from typing import NamedTuple, Self

import numpy as np

from autorisk.clock import MICROSECONDS_PER_DAY
from autorisk.config import Config
from autorisk.config.durations import parse_duration, to_microseconds
from autorisk.features.source_events import SourceEvents

# Round durations. Months and years are slightly long, so that a window always holds the same number of monthly
# statements.
_CANDIDATE_WINDOW_SECONDS = np.array([1, 10, 60, 600, 1800, 3600, 3 * 3600, 6 * 3600, 12 * 3600])
CANDIDATE_WINDOW_DAYS = np.append(
    _CANDIDATE_WINDOW_SECONDS / 86_400, [1, 2, 3, 7, 14, 32, 63, 93, 186, 367, 732, 1828, 3654]
)
_MAX_WINDOWS = 6
_DATE_WINDOW_DAYS = (7.0, 14.0, 21.0, 30.0, 45.0, 60.0, 90.0, 120.0, 180.0, 365.0)


class WindowSettings(NamedTuple):
    """The durations in the config that affect the windows, in days and ascending.

    Attributes:
        window_days: `scorer.windows`, which replace the inferred windows. Empty if it is not set.
        horizon_days: The targets' horizons. Windows of the same lengths are added to the inferred ones.
    """

    window_days: list[float]
    horizon_days: list[float]

    @classmethod
    def from_config(cls, config: Config) -> Self:
        """Read the durations of `config`."""
        targets = config.samples.targets if config.samples else []
        horizons = [target.horizon for target in targets if target.horizon]
        return cls(_convert_to_days(config.scorer.windows or []), _convert_to_days(horizons))


def _convert_to_days(durations: Iterable[str]) -> list[float]:
    """Return the distinct lengths in ascending order. Months and years are rounded up to whole days."""
    lengths = set()
    for duration in durations:
        days = to_microseconds(duration) / MICROSECONDS_PER_DAY
        _, unit = parse_duration(duration)
        lengths.add(float(np.ceil(days)) if unit in ("mo", "y") else days)
    return sorted(lengths)


def select_date_windows(events: SourceEvents, field_name: str, settings: WindowSettings) -> list[float]:
    """Return the windows in which a time field's dates are counted, or none if no date precedes its cutoff."""
    if not (events.read_age_days(field_name) >= 0).any():
        return []
    return settings.window_days or list(_DATE_WINDOW_DAYS)


def select_windows(events: SourceEvents, settings: WindowSettings) -> tuple[list[float], float]:
    """Return the configured windows, or round durations that cover clearly different fractions of a history.

    Returns:
        The window lengths in days, and the length that covers closest to a third of the events.
    """
    event_weights = 1 / events.histories.counts[events.histories.index]  # Every sample has the same total weight.
    candidate_days = settings.window_days or CANDIDATE_WINDOW_DAYS
    age_bins = np.searchsorted(candidate_days, events.age_days)
    coverage = np.bincount(age_bins, event_weights, len(candidate_days) + 1).cumsum() / event_weights.sum()
    if settings.window_days:
        return settings.window_days, settings.window_days[np.abs(coverage[:-1] - 1 / 3).argmin()]

    distinct_indices = []
    min_coverage = 0.02
    for index in range(len(CANDIDATE_WINDOW_DAYS)):
        if min_coverage < coverage[index] < 0.9:
            distinct_indices.append(index)
            min_coverage = 1.2 * coverage[index]
    if not distinct_indices:
        return [], 0.0

    window_count = min(len(distinct_indices), _MAX_WINDOWS)
    positions = np.linspace(0, len(distinct_indices) - 1, window_count).round().astype(int)
    selected_indices = np.array(distinct_indices)[positions]
    recent_index = selected_indices[np.abs(coverage[selected_indices] - 1 / 3).argmin()]

    max_age_days = events.age_days.max()
    horizon_windows = [
        days for horizon in settings.horizon_days[:2] for days in (horizon, 2 * horizon) if days < max_age_days
    ]
    round_windows = [
        days
        for days in CANDIDATE_WINDOW_DAYS[selected_indices].tolist()
        if all(abs(days / horizon_window - 1) > 0.15 for horizon_window in horizon_windows)
    ]
    return sorted({*round_windows, *horizon_windows}), float(CANDIDATE_WINDOW_DAYS[recent_index])
