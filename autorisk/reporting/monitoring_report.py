"""Write monitor.json and monitor.html, and define the charts of the page."""

from datetime import date
from pathlib import Path

import numpy as np
from scipy.special import logit

from autorisk.drift.results import SOURCE_LEVEL_FIELD, DriftResult
from autorisk.monitoring.results import MonitoringResult, OutcomeMetrics
from autorisk.reporting.charts import BLUE, GRAY, ORANGE, PALETTE, Axis, Chart, Series, SeriesStyle
from autorisk.reporting.rendering import render_page
from autorisk.scoring.metadata import ScorerMetadata
from autorisk.utils.serialization import write_json

_MONTH_AXIS_TITLE = "Observation month"
_SOURCE_CHART_TITLES = {  # The titles of the chart and of its y axis, by attribute of `DriftResult`.
    "volume": ("Event volume", "Mean events in the 30 days before the observation date"),
    "staleness": ("Recency", "Median days since the last event"),
}


def write_monitoring_report(result: MonitoringResult, output_directory: Path) -> None:
    """Write monitor.json and monitor.html into `output_directory`."""
    write_json(output_directory / "monitor.json", result.rows)
    months = list(dict.fromkeys(row.period for row in result.drift))
    charts: dict[str, Chart] = {}
    if result.scorer_metadata:
        charts |= _build_outcome_charts(result.outcomes, result.scorer_metadata, months)
    charts |= _build_source_charts(result.drift, months)
    render_page(
        "monitor.html",
        output_directory / "monitor.html",
        monitoring=result,
        months=months,
        charts=charts,
        date=date.today().isoformat(),
        compute_log_odds_offset=_compute_log_odds_offset,
    )


def _compute_log_odds_offset(outcome: OutcomeMetrics) -> float:
    """Return the log odds of the bad rate minus those of the mean PD. It is infinite if all labels are equal."""
    return float(logit(outcome.observed) - logit(outcome.predicted))


def _build_outcome_charts(
    outcomes: dict[str, OutcomeMetrics], scorer: ScorerMetadata, months: list[str]
) -> dict[str, Chart]:
    """Return the calibration chart and the primary metric's chart by title, each if any month has a value for it."""

    def get_values(attribute: str) -> np.ndarray:
        return np.array([getattr(outcomes[month], attribute) if month in outcomes else None for month in months], float)

    def build_interval_series(name: str, attribute: str, style: SeriesStyle) -> Series:
        low = get_values(f"{attribute}_low")
        high = get_values(f"{attribute}_high")
        return Series(name, positions, get_values(attribute), BLUE, style, low, high)

    positions = range(len(months))
    x_axis = Axis(_MONTH_AXIS_TITLE, labels=months)
    charts = {}
    if np.isfinite(get_values("observed")).any():
        series = [
            build_interval_series("Observed", "observed", "points"),
            Series("Predicted", positions, get_values("predicted"), ORANGE, "line points"),
        ]
        y_axis = Axis(
            "Bad rate" if scorer.classes else "Mean outcome", is_percent=bool(scorer.classes), includes_zero=True
        )
        charts["Calibration by month"] = Chart(series, x_axis, y_axis)
    if np.isfinite(get_values("metric")).any():
        metric_title = "AUC" if scorer.classes else "R²"
        training_metrics = np.full(len(months), scorer.training_metric, float)
        series = [
            build_interval_series(metric_title, "metric", "line points"),
            Series("Development sample, out of fold", positions, training_metrics, GRAY, "dashed"),
        ]
        charts[f"{metric_title} by month"] = Chart(series, x_axis, Axis(metric_title))
    return charts


def _build_source_charts(drift: list[DriftResult], months: list[str]) -> dict[str, Chart]:
    """Return the charts of event volume and staleness by title, with one line for each source."""
    subjects = list(dict.fromkeys(row.subject for row in drift if row.volume is not None))
    if not subjects:
        return {}
    charts = {}
    for attribute, (title, axis_title) in _SOURCE_CHART_TITLES.items():
        series = [
            Series(
                name=subject.removesuffix(f".{SOURCE_LEVEL_FIELD}"),
                x=range(len(months)),
                y=[getattr(row, attribute) for row in drift if row.subject == subject],
                color=color,
                style="line points",
            )
            for subject, color in zip(subjects, PALETTE, strict=False)
        ]
        charts[title] = Chart(series, Axis(_MONTH_AXIS_TITLE, labels=months), Axis(axis_title, includes_zero=True))
    return charts
