"""Reference distributions of the training samples, and their stored form (profile.json).

They contain no personal data: only proportions, rounded quantiles and token ids.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from autorisk.drift.histogram import Histogram, round_finite
from autorisk.drift.statistics import STATISTIC_SPECS, Statistic
from autorisk.errors import InputError
from autorisk.migrations.reference import migrate_references
from autorisk.utils.serialization import read_json, write_json

REFERENCE_FILENAME = "profile.json"


@dataclass(frozen=True)
class ReferenceRange:
    """The training distribution of one statistic of one subject.

    Attributes:
        low: Lower limit of the expected values, or None if there is no limit.
        high: Upper limit of the expected values, or None if there is no limit.
        outside_rate: Fraction of the training samples outside the limits, smoothed so that it is above 0.
        center: The mean of a rate, or the median of any other statistic.
        upper_quartile: The 75th percentile.
        central_range: The interval that contains the central 99% of the training samples.
        mode_rate: Fraction of the training samples that have the most frequent value.
        upper_bound: The lowest power of ten that no training sample exceeds.
    """

    low: float | None
    high: float | None
    outside_rate: float
    center: float
    upper_quartile: float
    central_range: tuple[float, float]
    mode_rate: float
    upper_bound: float

    def is_outside(self, values: np.ndarray) -> np.ndarray:
        """Return a mask of the values below `low` or above `high`. NaN is not outside."""
        low = -np.inf if self.low is None else self.low
        high = np.inf if self.high is None else self.high
        return (values < low) | (values > high)

    def describe_outliers(self, statistic: Statistic, values: np.ndarray) -> str:
        """Return a message that compares the out-of-range `values` of `statistic` with training.

        `values` has one entry for each sample, which is NaN where the statistic is undefined.
        """
        spec = STATISTIC_SPECS[statistic]
        sample_count = len(values)
        values = values[~np.isnan(values)]
        if spec.is_rate and np.isin(values, (0, 1)).all():
            message = f"{spec.description} is {values.mean():.0%}, against {self.center:.0%} in training"
            if len(values) < sample_count:
                message += f", in the {len(values) / sample_count:.0%} of the samples for which it is defined"
            return message

        def format_value(value: float) -> str:
            return f"{value:.0%}" if spec.is_rate else f"{round_finite(value, 3):,.12g}"

        is_outside = self.is_outside(values)
        outlier_median = float(np.median(values[is_outside]))
        outlier_rate = is_outside.sum() / sample_count
        return (
            f"{spec.description} is about {format_value(outlier_median)} for {outlier_rate:.0%} of the samples, "
            f"against {format_value(self.center)} in training"
        )

    def to_state(self) -> dict[str, Any]:
        """Return the stored form, which consists of JSON values."""
        return {
            "low": self.low,
            "high": self.high,
            "outside_rate": self.outside_rate,
            "center": self.center,
            "upper_quartile": self.upper_quartile,
            "central_range": list(self.central_range),
            "mode_rate": self.mode_rate,
            "upper_bound": self.upper_bound,
        }

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        """Restore a range from the result of `to_state`."""
        central_low, central_high = state["central_range"]
        return cls(
            low=None if state["low"] is None else float(state["low"]),
            high=None if state["high"] is None else float(state["high"]),
            outside_rate=float(state["outside_rate"]),
            center=float(state["center"]),
            upper_quartile=float(state["upper_quartile"]),
            central_range=(float(central_low), float(central_high)),
            mode_rate=float(state["mode_rate"]),
            upper_bound=float(state["upper_bound"]),
        )


@dataclass(frozen=True)
class ReferenceDistribution:
    """The training distribution of one source, field or user feature.

    Attributes:
        ranges: The reference range of each statistic.
        histograms: Keyed by `RAW_VALUES` or by a statistic.
        has_value_churn: Whether values appeared and disappeared during training, as campaign ids do. New values are
            then expected.
    """

    ranges: dict[Statistic, ReferenceRange]
    histograms: dict[str, Histogram]
    has_value_churn: bool = False

    def to_state(self) -> dict[str, Any]:
        """Return the stored form, which consists of JSON values."""
        return {
            "ranges": {name.value: range_.to_state() for name, range_ in self.ranges.items()},
            "histograms": {str(name): histogram.to_state() for name, histogram in self.histograms.items()},
            "has_value_churn": self.has_value_churn,
        }

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        """Restore a distribution from the result of `to_state`."""
        return cls(
            ranges={Statistic(name): ReferenceRange.from_state(stored) for name, stored in state["ranges"].items()},
            histograms={name: Histogram.from_state(stored) for name, stored in state["histograms"].items()},
            has_value_churn=bool(state["has_value_churn"]),
        )


type References = dict[str, ReferenceDistribution]  # by subject


def references_to_state(references: References) -> dict[str, Any]:
    """Return the stored form of `references`, which consists of JSON values."""
    return {subject: reference.to_state() for subject, reference in references.items()}


def references_from_state(state: dict[str, Any]) -> References:
    """Restore reference distributions from the result of `references_to_state`."""
    return {subject: ReferenceDistribution.from_state(stored) for subject, stored in state.items()}


def save_references(model_directory: Path, references: References) -> None:
    """Write the reference distributions of the sources and fields into a model directory that is being saved."""
    write_json(model_directory / REFERENCE_FILENAME, references_to_state(references))


def load_references(model_directory: Path, format_version: int) -> References:
    """Read the reference distributions of a model of format `format_version`. Returns {} if it has none."""
    path = model_directory / REFERENCE_FILENAME
    if not path.exists():
        return {}
    try:
        return references_from_state(migrate_references(read_json(path), format_version))
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path}: is not a valid profile ({error!r:.200}); copy the model directory again") from None
