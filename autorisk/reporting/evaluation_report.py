"""Write report.json and report.html, and define the charts of the page."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from autorisk.evaluation.method_metrics import METRIC_TITLES
from autorisk.evaluation.results import Evaluation, FewShotMethod
from autorisk.reporting.charts import BLUE, GRAY, GREEN, ORANGE, PALETTE, Axis, Chart, Series, SeriesStyle
from autorisk.reporting.rendering import render_page
from autorisk.reporting.report_data import JsonObject, build_report_data
from autorisk.utils.serialization import write_json

_MAX_LOSS_MARKERS = 20


class _LegendEntry(NamedTuple):
    name: str
    color: str


_FEW_SHOT_LEGEND = {
    FewShotMethod.FROM_SCRATCH: _LegendEntry("Supervised from scratch", GRAY),
    FewShotMethod.LINEAR_PROBE: _LegendEntry("Frozen embeddings", BLUE),
    FewShotMethod.FINETUNED: _LegendEntry("Fine-tuned", GREEN),
}


def write_evaluation_report(evaluation: Evaluation, path: Path) -> None:
    """Write the HTML page to `path`, and its data to the same path with the suffix .json."""
    report_data = build_report_data(evaluation)
    write_json(path.with_suffix(".json"), report_data)
    render_report(report_data, path)


def render_report(report_data: JsonObject, path: Path) -> None:
    """Write the HTML page for `report_data`, the content of report.json, to `path`."""
    chart_builders = {
        "bad_rate": _build_bad_rate_chart,
        "roc": _build_roc_chart,
        "ks": _build_ks_chart,
        "deciles": _build_decile_chart,
        "calibration": _build_calibration_chart,
        "segments": _build_segment_chart,
        "few_shot": _build_few_shot_chart,
        "loss": _build_loss_chart,
    }
    render_page(
        "report.html", path, report=report_data, charts=chart_builders, palette=PALETTE, metric_titles=METRIC_TITLES
    )


def _get_method_legend(target: JsonObject) -> dict[str, _LegendEntry]:
    """Return the entries of the reference and the selected method, or one entry if they are the same method."""
    reference_name = "Champion" if target["has_user_reference"] else "Reference"
    return {
        target["reference_method"]: _LegendEntry(reference_name, GRAY),
        target["selected_method"]: _LegendEntry("Challenger", BLUE),
    }


def _build_bad_rate_chart(target: JsonObject) -> Chart:
    curve = target["policy_analysis"]["curve"]
    bad_rates = {target["reference_method"]: curve["old_bad_rates"], target["selected_method"]: curve["new_bad_rates"]}
    series = [
        Series(name, curve["approval_rates"], bad_rates[method], color)
        for method, (name, color) in _get_method_legend(target).items()
    ]
    y_axis = Axis("Bad rate of the approved", is_percent=True, includes_zero=True)
    return Chart(series, Axis("Approval rate", is_percent=True), y_axis)


def _build_roc_chart(target: JsonObject, ranking: JsonObject) -> Chart:
    series = [Series("", [0, 1], [0, 1], GRAY, "guide")]
    for method, (name, color) in _get_method_legend(target).items():
        curve = ranking["roc"][method]
        series.append(Series(name, curve["false_positive_rate"], curve["true_positive_rate"], color))
    return Chart(series, Axis("False positive rate", is_percent=True), Axis("True positive rate", is_percent=True))


def _describe_order(target: JsonObject) -> str:
    return "riskiest first" if len(target["classes"]) == 2 else "highest prediction first"


def _build_ks_chart(target: JsonObject, ranking: JsonObject) -> Chart:
    positive_name, negative_name = ("bads", "goods")
    if len(target["classes"]) > 2:
        positive_name, negative_name = (f"class {ranking['class']}", "other classes")
    prevalence = ranking["observed"]["value"]
    series = []
    for method, (name, color) in _get_method_legend(target).items():
        false_positive_rates = np.array(ranking["roc"][method]["false_positive_rate"], float)
        true_positive_rates = np.array(ranking["roc"][method]["true_positive_rate"], float)
        row_fractions = prevalence * true_positive_rates + (1 - prevalence) * false_positive_rates
        ks_index = np.abs(true_positive_rates - false_positive_rates).argmax()
        ks_ends = [false_positive_rates[ks_index], true_positive_rates[ks_index]]
        series += [
            Series(f"{name}, {positive_name}", row_fractions, true_positive_rates, color),
            Series(f"{name}, {negative_name}", row_fractions, false_positive_rates, color, "dashed"),
            Series("", [row_fractions[ks_index]] * 2, ks_ends, color, "guide"),
        ]
    x_axis = Axis(f"Share of rows, {_describe_order(target)}", is_percent=True)
    return Chart(series, x_axis, Axis("Cumulative share", is_percent=True))


def _build_decile_chart(target: JsonObject, ranking: JsonObject) -> Chart:
    series = []
    for method, (name, color) in _get_method_legend(target).items():
        deciles = ranking["deciles"][method]
        positions = [record["decile"] - 1 for record in deciles]
        series.append(Series(name, positions, [record["observed"]["value"] for record in deciles], color, "bars"))
    series.append(Series("All rows", [-0.5, 9.5], [ranking["observed"]["value"]] * 2, ORANGE, "guide"))
    x_axis = Axis(f"Decile, {_describe_order(target)}", labels=[str(decile) for decile in range(1, 11)])
    return Chart(series, x_axis, _build_observed_axis(target))


def _build_calibration_chart(target: JsonObject, ranking: JsonObject) -> Chart:
    all_predicted = [record["predicted"] for deciles in ranking["deciles"].values() for record in deciles]
    diagonal = [min(0, *all_predicted), max(all_predicted)]
    series = [Series("Perfect calibration", diagonal, diagonal, GRAY, "guide")]
    for method, (name, color) in _get_method_legend(target).items():
        deciles = ranking["deciles"][method]
        observed, low, high = ([record["observed"][key] for record in deciles] for key in ("value", "low", "high"))
        series.append(Series(name, [record["predicted"] for record in deciles], observed, color, "points", low, high))
    title = "Mean predicted PD of a decile" if len(target["classes"]) == 2 else "Mean prediction of a decile"
    x_axis = Axis(title, is_percent=bool(target["classes"]), includes_zero=True)
    return Chart(series, x_axis, _build_observed_axis(target))


def _build_observed_axis(target: JsonObject) -> Axis:
    if target["classes"]:
        return Axis("Bad rate" if len(target["classes"]) == 2 else "Observed rate", is_percent=True, includes_zero=True)
    return Axis("Observed mean", includes_zero=True)


def _build_segment_chart(target: JsonObject, segmentation: JsonObject, metric_title: str) -> Chart:
    positions = range(len(segmentation["names"]))
    style: SeriesStyle = "line points" if len(positions) > 2 else "points"
    series = [
        Series(name, positions, segmentation["metrics"][method], color, style)
        for method, (name, color) in _get_method_legend(target).items()
    ]
    return Chart(
        series,
        Axis(segmentation["title"].removeprefix("By ").capitalize(), labels=segmentation["names"]),
        Axis(metric_title),
    )


def _build_few_shot_chart(target: JsonObject, metric_title: str) -> Chart:
    label_counts = sorted({point["label_count"] for point in target["few_shot"]})
    series = []
    for method, (name, color) in _FEW_SHOT_LEGEND.items():
        points = [point for point in target["few_shot"] if point["method"] == method]
        if points:
            positions = [label_counts.index(point["label_count"]) for point in points]
            means, minima, maxima = ([point[key] for point in points] for key in ("mean", "min", "max"))
            series.append(Series(name, positions, means, color, "line points", minima, maxima))
    x_axis = Axis("Training labels", labels=[f"{label_count:,}" for label_count in label_counts])
    return Chart(series, x_axis, Axis(metric_title))


def _build_loss_chart(task: JsonObject) -> Chart:
    curves = [("Training", task["train"], BLUE), ("Validation, on other users", task["validation"], ORANGE)]
    series = []
    for name, curve, color in curves:
        style: SeriesStyle = "line" if len(curve["step"]) > _MAX_LOSS_MARKERS else "line points"
        series.append(Series(name, curve["step"], curve["loss"], color, style))
    return Chart(series, Axis("Step", includes_zero=True), Axis("Loss"))
