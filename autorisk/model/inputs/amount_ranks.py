"""Quantile transform of amounts: each is mapped to its rank in [0, 1], overall and within a group of events."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from autorisk.features.segment_ops import compute_between_group_variation
from autorisk.utils.rounding import round_array_significant, round_significant

NO_GROUPING = -1
_QUANTILE_LEVELS = np.concatenate([[0.002, 0.01], np.linspace(0.03, 0.97, 25), [0.99, 0.998]])
_MIN_EVENTS_PER_GROUP = 50  # A smaller group uses the overall quantiles.
# Stored numbers are rounded, so that they are not any user's exact amount.
_QUANTILE_DIGITS = 4
_SCALE_DIGITS = 2

_ASINH_RANGE = 1500.0  # The asinh of every finite float64 is within half of this from zero.
_GRID_STEPS_PER_UNIT = 64  # Resolution of the lookup grid, in asinh units.
_GRID_RADIUS = 512  # Grid steps on each side of zero.


@dataclass
class AmountQuantiles:
    """The quantiles of one amount field.

    Row 0 is for all events. If the amount is grouped by a category field, the following rows are for the most frequent
    values of that field, and the last row is for all its other values.
    """

    field_index: int
    group_by_index: int  # The index in `EventFeaturizer.category_fields` of the grouping field, or `NO_GROUPING`.
    scales: np.ndarray  # [rows]: the median of the non-zero absolute values
    quantiles: np.ndarray  # [rows, levels]
    ranks: np.ndarray  # [rows, levels]: the rank of each quantile; tied quantiles share their midrank

    @classmethod
    def fit(cls, field_index: int, values: np.ndarray, categories: list[np.ndarray], max_group_count: int) -> Self:
        """Fit the quantiles, grouped by the category field that explains the most variance of the ranks.

        Args:
            field_index: Stored as `field_index`.
            values: The amount of each training event, NaN if missing.
            categories: For each candidate grouping field, each event's index among the field's frequent values.
            max_group_count: Events with this index or a higher one form a single group.
        """
        is_present = ~np.isnan(values)
        values = values[is_present]
        categories = [indices[is_present] for indices in categories]
        groups = [values]
        group_by_index = NO_GROUPING
        if categories and len(values):
            ranks = np.searchsorted(np.sort(values), values) / len(values)
            variations = [compute_between_group_variation(indices, ranks) for indices in categories]
            group_by_index = int(np.argmax(variations))
            group_indices = np.minimum(categories[group_by_index], max_group_count)
            groups += [values[group_indices == index] for index in range(group_indices.max() + 1)]
        rows = [_fit_quantiles(group if len(group) >= _MIN_EVENTS_PER_GROUP else values) for group in groups]
        scales, quantiles, quantile_ranks = map(np.array, zip(*rows, strict=True))
        return cls(field_index, group_by_index, scales, quantiles, quantile_ranks)

    def to_state(self) -> dict[str, Any]:
        """Return the fitted values as JSON."""
        return {
            "field_index": self.field_index,
            "group_by_index": self.group_by_index,
            "scales": self.scales.tolist(),
            "quantiles": self.quantiles.tolist(),
            "ranks": self.ranks.tolist(),
        }

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        """Restore the quantiles from the result of `to_state`."""
        return cls(
            field_index=state["field_index"],
            group_by_index=state["group_by_index"],
            scales=np.array(state["scales"], float),
            quantiles=np.array(state["quantiles"], float),
            ranks=np.array(state["ranks"], float),
        )


def _fit_quantiles(values: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
    """Return one row of `AmountQuantiles`: the scale, the quantiles and their ranks."""
    values = np.sort(values) if len(values) else np.zeros(1)
    magnitudes = np.abs(values[values != 0])
    scale = round_significant(np.median(magnitudes), _SCALE_DIGITS) if len(magnitudes) else 1.0
    quantiles = round_array_significant(np.quantile(values, _QUANTILE_LEVELS, method="lower"), _QUANTILE_DIGITS)
    rank_sums = np.searchsorted(values, quantiles, "left") + np.searchsorted(values, quantiles, "right")
    return scale, quantiles, rank_sums / (2 * len(values))


class RankInterpolator:
    """Piecewise linear maps from asinh(amount / scale) to rank, one for each row of several `AmountQuantiles`.

    The curves are concatenated along one axis, `_ASINH_RANGE` apart and constant beyond their outer knots, so that one
    `np.interp` evaluates them all. Its binary search is slow, so a uniform grid stores the last knot before each grid
    point. Only a value with another knot between it and its grid point needs the search.
    """

    def __init__(self, amount_quantiles: list[AmountQuantiles]) -> None:
        self._scales = np.concatenate([amount.scales for amount in amount_quantiles])
        knots = np.arcsinh(np.concatenate([amount.quantiles for amount in amount_quantiles]) / self._scales[:, None])
        knots = np.pad(knots, ((0, 0), (1, 1)), constant_values=(-0.49 * _ASINH_RANGE, 0.49 * _ASINH_RANGE))
        ranks = np.pad(np.concatenate([amount.ranks for amount in amount_quantiles]), ((0, 0), (1, 1)), "edge")
        curve_offsets = _ASINH_RANGE * np.arange(len(knots))[:, None]
        self._knots = knots.ravel()
        self._shifted_knots = (knots + curve_offsets).ravel()
        self._ranks = ranks.ravel()
        self._slopes = np.diff(self._ranks, append=0) / np.diff(self._shifted_knots, append=np.inf).clip(1e-300)
        self._intercepts = self._ranks - self._slopes * self._knots
        grid = np.arange(-_GRID_RADIUS, _GRID_RADIUS + 1) / _GRID_STEPS_PER_UNIT
        grid[0] = knots[0, 0]  # The first grid interval extends to the lower end of the curve.
        self._grid_knot_indices = np.searchsorted(self._shifted_knots, (grid + curve_offsets).ravel(), "right") - 1

    def transform(self, values: np.ndarray, curve_indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each value's rank on its curve, and the value divided by the curve's scale. NaN is preserved."""
        scaled_values = (values / self._scales.take(curve_indices)).clip(-1e30, 1e30)
        positions = np.arcsinh(scaled_values)
        # `fmin` maps NaN to a valid grid index.
        grid_indices = (
            np.fmin(positions * _GRID_STEPS_PER_UNIT + _GRID_RADIUS, 2 * _GRID_RADIUS).clip(0).astype(np.intp)
        )
        knot_indices = self._grid_knot_indices.take(grid_indices + curve_indices * (2 * _GRID_RADIUS + 1))
        ranks = self._intercepts.take(knot_indices) + self._slopes.take(knot_indices) * positions
        past_next_knot = np.flatnonzero(positions > self._knots[1:].take(knot_indices))
        shifted_positions = positions[past_next_knot] + _ASINH_RANGE * curve_indices[past_next_knot]
        ranks[past_next_knot] = np.interp(shifted_positions, self._shifted_knots, self._ranks)
        return ranks, scaled_values
