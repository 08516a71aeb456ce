"""Compute the layout of the SVG charts that the `chart` macro in templates/macros.html draws.

All coordinates are percentages of the plot area. A chart therefore fits a phone or a printed page without JavaScript,
and its font size does not scale with it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from autorisk.reporting.formatting import format_amount, format_number, format_percent

BLUE = "#1f5fbf"
ORANGE = "#d9730d"
GRAY = "#6b7686"
GREEN = "#14866d"
PALETTE = [
    *(BLUE, ORANGE, GREEN, "#c23a4b", "#8256c9", "#8c5a3c", "#d95fb0", GRAY, "#a3a318", "#17a8c4"),
    *("#8fb5ee", "#f5b877", "#7fd1a8", "#f09a9a", "#c2aee8", "#c9a48f", "#f2b5dc", "#222b38", "#d6d66b", "#94dbe8"),
]
_MAX_TICK_INTERVALS = 6
_MAX_LABEL_CHARACTERS_WIDE = 56  # Of all x-axis labels together, on a desktop screen.
_MAX_LABEL_CHARACTERS_NARROW = 38  # On a phone, or in print.
_MAX_TOOLTIPS_PER_LINE = 25
_BAR_GROUP_WIDTH_PERCENT = 80

# The words of a style are also its CSS classes. A "guide" is a thin dotted line without tooltips.
type SeriesStyle = Literal["line", "dashed", "points", "line points", "bars", "guide"]


@dataclass(frozen=True)
class Series:
    """One line, or one set of points or bars.

    Attributes:
        name: The legend entry. An empty name has none.
        x: Coordinates. On a categorical axis, indices into its labels.
        y: Coordinates. None or NaN leaves a gap.
        color: A CSS color.
        style: How the series is drawn.
        low: Lower ends of the error bars.
        high: Upper ends of the error bars.
    """

    name: str
    x: ArrayLike
    y: ArrayLike
    color: str = BLUE
    style: SeriesStyle = "line"
    low: ArrayLike | None = None
    high: ArrayLike | None = None


@dataclass(frozen=True)
class Axis:
    """The labeling of an axis. Its range is computed from the data.

    Attributes:
        title: The axis title.
        is_percent: Whether the values are fractions to display as percentages.
        includes_zero: Whether the range is extended to 0.
        labels: If not empty, the axis is categorical, with these labels at 0, 1, 2 and so on.
    """

    title: str = ""
    is_percent: bool = False
    includes_zero: bool = False
    labels: Sequence[str] = ()

    def format_value(self, value: float) -> str:
        """Format a coordinate on this axis for a tooltip."""
        if self.labels:
            return self.labels[round(value)]
        return format_percent(value) if self.is_percent else format_amount(value)


class ChartPoint(NamedTuple):
    """A data point, in percent from the left and from the top of the plot area."""

    x: float
    y: float
    tooltip: str
    error_bar: tuple[float, float] | None  # The y positions of its ends.


class Chart:
    """The layout of some series on two axes.

    Attributes:
        x_ticks: Pairs of a position and a label.
        y_ticks: Likewise.
        narrow_tick_stride: On a narrow page, only every n-th label of `x_ticks` is displayed.
        bar_series: The series that are drawn as bars, side by side.
        bar_width: In percent of the plot's width.
        zero_position: The y position from which bars start.
    """

    def __init__(self, series: Sequence[Series], x_axis: Axis, y_axis: Axis) -> None:
        self.series = series
        self.x_axis = x_axis
        self.y_axis = y_axis
        self._x_scale = _AxisScale(x_axis, [item.x for item in series])
        self._y_scale = _AxisScale(y_axis, [values for item in series for values in (item.y, item.low, item.high)])
        self.x_ticks = [(self._x_scale.to_percent(value), label) for value, label in self._x_scale.ticks]
        self.y_ticks = [(self._to_y_position(value), label) for value, label in self._y_scale.ticks]
        self.narrow_tick_stride = 1
        if x_axis.labels:
            tick_labels = [label for _, label in self.x_ticks]
            self.narrow_tick_stride = _compute_label_stride(tick_labels, _MAX_LABEL_CHARACTERS_NARROW)
        self.bar_series = [item for item in series if item.style == "bars"]
        self.bar_width = _BAR_GROUP_WIDTH_PERCENT / max(len(x_axis.labels), 1) / max(len(self.bar_series), 1)
        self.zero_position = min(max(self._to_y_position(0), 0), 100)

    def compute_points(self, series: Series) -> list[ChartPoint]:
        """Return the points of `series` that get a marker or a tooltip. Those of a long line are downsampled."""
        x = _to_float_array(series.x)
        y = _to_float_array(series.y)
        low = np.full_like(y, np.nan) if series.low is None else _to_float_array(series.low)
        high = np.full_like(y, np.nan) if series.high is None else _to_float_array(series.high)
        indices = np.flatnonzero(np.isfinite(x + y))
        if series.style in ("line", "dashed"):
            indices = indices[:: len(indices) // _MAX_TOOLTIPS_PER_LINE + 1]
        points = []
        for index in indices:
            tooltip = f"{series.name}: {self.y_axis.format_value(y[index])} at {self.x_axis.format_value(x[index])}"
            error_bar = None
            if np.isfinite(low[index] + high[index]):
                error_bar = (self._to_y_position(low[index]), self._to_y_position(high[index]))
            points.append(
                ChartPoint(self._x_scale.to_percent(x[index]), self._to_y_position(y[index]), tooltip, error_bar)
            )
        return points

    def build_path(self, series: Series) -> str:
        """Return the `d` attribute of the SVG path for the line of `series`."""
        commands = []
        command = "M"
        for x, y in zip(_to_float_array(series.x), _to_float_array(series.y), strict=True):
            is_finite = np.isfinite(x + y)
            if is_finite:
                commands.append(f"{command}{self._x_scale.to_percent(x):g} {self._to_y_position(y):g}")
            command = "L" if is_finite else "M"
        return "".join(commands)

    def _to_y_position(self, value: float) -> float:
        return round(100 - self._y_scale.to_percent(value), 2)


class _AxisScale:
    """A linear scale whose range is extended to round numbers, and its `ticks` as pairs of a value and a label."""

    def __init__(self, axis: Axis, arrays: list[ArrayLike | None]) -> None:
        if axis.labels:
            self._min = -0.5
            self._max = len(axis.labels) - 0.5
            stride = _compute_label_stride(axis.labels, _MAX_LABEL_CHARACTERS_WIDE)
            self.ticks = [(float(index), label) for index, label in enumerate(axis.labels)][::stride]
            return
        values = [_to_float_array(array) for array in arrays if array is not None]
        tick_values = _compute_tick_values(np.concatenate([[0.0] if axis.includes_zero else [], *values]))
        self._min = tick_values[0]
        self._max = tick_values[-1]
        max_magnitude = np.abs(tick_values).max()
        self.ticks = [(value, _format_tick(value, axis.is_percent, max_magnitude)) for value in tick_values]

    def to_percent(self, value: float) -> float:
        """Return the position of `value` along the axis, from 0 to 100."""
        return round(float(100 * (value - self._min) / (self._max - self._min)), 2)


def _compute_tick_values(values: np.ndarray) -> np.ndarray:
    """Return at least two ticks that cover the finite `values`, at a step of 1, 2 or 5 times a power of ten."""
    values = values[np.isfinite(values)]
    min_value = values.min() if len(values) else 0.0
    max_value = values.max() if len(values) else 1.0
    span = max_value - min_value or abs(max_value) or 1.0
    power = 10 ** math.floor(math.log10(span / _MAX_TICK_INTERVALS))
    step = next(power * factor for factor in (1, 2, 5, 10) if span <= power * factor * _MAX_TICK_INTERVALS)
    first_multiple = math.floor(min_value / step + 1e-6)
    last_multiple = max(math.ceil(max_value / step - 1e-6), first_multiple + 1)
    return step * np.arange(first_multiple, last_multiple + 1)


def _compute_label_stride(labels: Sequence[str], max_characters: int) -> int:
    """Return the smallest n for which every n-th label fits into `max_characters`."""
    return math.ceil(len(labels) * (max(map(len, labels)) + 1) / max_characters)


def _format_tick(value: float, is_percent: bool, max_magnitude: float) -> str:
    """Format a tick, with a unit suffix that depends on `max_magnitude` so that all ticks of an axis share it."""
    if is_percent:
        return format_number(100 * value, ".6g") + "%"
    for min_magnitude, divisor, suffix in ((1e9, 1e9, "bn"), (1e6, 1e6, "m"), (1e4, 1e3, "k")):
        if value and max_magnitude >= min_magnitude:
            return format_number(value / divisor, ".6g") + suffix
    return format_number(value, ",.6g")


def _to_float_array(values: ArrayLike) -> np.ndarray:
    return np.asarray(values, np.float64)
