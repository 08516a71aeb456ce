"""Build the content of report.json. The HTML page is rendered from this content alone."""

import math
from dataclasses import asdict, fields, is_dataclass
from datetime import date
from enum import Enum
from typing import Any

import numpy as np

from autorisk.config.samples import TargetConfig
from autorisk.data.samples import get_common_timestamp_kind
from autorisk.downstream.labeled_dataset import LabeledDataset
from autorisk.downstream.training_features import TrainingFeatures
from autorisk.drift.results import DriftResult, DriftStatus
from autorisk.estimators.intervals import Lift
from autorisk.evaluation.estimates import Estimate
from autorisk.evaluation.policy_analysis import PRIMARY_APPROVAL_RATE
from autorisk.evaluation.results import Evaluation, TargetResult
from autorisk.io.parsing.timestamps import TimestampKind
from autorisk.reporting.embedding_plot import build_embedding_plots
from autorisk.reporting.rankings import build_rankings
from autorisk.reporting.segments import build_segmentations
from autorisk.scoring.scorecard import Scorecard
from autorisk.version import __version__

type JsonObject = dict[str, Any]

_MIN_APPROVAL_RATIO = 0.8  # The four-fifths rule.
_MAX_LOSS_CURVE_POINTS = 100
_PSI_BIN_COUNT = 10
_MIN_EPOCHS = 0.995  # One epoch, to the two decimals that the page displays.


def describe_scope(labeled: LabeledDataset, features: TrainingFeatures, as_of: np.ndarray | None) -> JsonObject:
    """Return the sources and columns that were evaluated, and each target's definition and training period.

    Args:
        labeled: The samples and their split.
        features: The feature matrices of `labeled`.
        as_of: Observation dates as `datetime64`, shape [sample_count], or None if the samples have no dates.
    """
    store = labeled.dataset.store
    source_statistics = labeled.artifacts.summary["data"]["sources"]
    has_dates = get_common_timestamp_kind(store.timestamp_kinds) != TimestampKind.COUNTER
    sources = []
    for source in store.schema:
        description = {"name": source.name, "fields": {field.name: field.kind for field in source.declared_fields}}
        description |= source_statistics[source.name]
        sources.append(description if has_dates else description | {"from": None, "until": None})
    samples_config = labeled.samples_config
    return {
        "sources": sources,
        "columns": {
            "baseline": samples_config.baseline,
            "features": list(features.user_columns.get("features", ())),
            "protected": samples_config.protected,
            "weight": samples_config.weight,
            "group": samples_config.group,
            "exposure": samples_config.exposure,
        },
        "definitions": {
            target.name: describe_target(target, labeled.labels[target.name].classes)
            for target in samples_config.targets
            if target.name in labeled.labels
        },
        "training_periods": {
            name: _get_date_range(as_of, labels.training_mask) for name, labels in labeled.labels.items()
        },
    }


def describe_target(target: TargetConfig, classes: list[str]) -> JsonObject:
    """Return the label's definition, which for two classes is that of a bad, and its outcome window if declared."""
    if target.source:
        subject = "number of events" if target.aggregate == "count" else f"{target.aggregate} of {target.field}"
        conditions = [f"{name} is {' or '.join(values)}" for name, values in target.where.items()]
        definition = f"the {subject} in {target.source}"
        if conditions:
            definition += f" where {' and '.join(conditions)}"
        bounds = {"at least": target.at_least, "at most": target.at_most}
        if target.has_threshold:
            limits = [f"{name} {bound:,.12g}" for name, bound in bounds.items() if bound is not None]
            definition += f" is {' and '.join(limits)}"
    else:
        definition = f"column {target.column}"
        if len(classes) == 2:
            definition += f" is {' or '.join(target.positive) or classes[1]}"
    window = None
    if target.horizon:
        window = f"{target.horizon} from the observation date"
    elif target.known_at:
        window = f"until the date in column {target.known_at}"
    return {"definition": definition, "outcome_window": window}


def build_report_data(evaluation: Evaluation) -> JsonObject:
    """Compute every value that the page displays, as JSON types with None for undefined values."""
    return _to_json_value(
        {
            "name": evaluation.name,
            "fingerprint": evaluation.fingerprint,
            "version": __version__,
            "date": date.today().isoformat(),
            "is_synthetic": evaluation.is_synthetic,
            "split": evaluation.split,
            "protocol": evaluation.protocol,
            "scope": evaluation.scope,
            "approval_rate": PRIMARY_APPROVAL_RATE,
            "min_approval_ratio": _MIN_APPROVAL_RATIO,
            "scorecard": Scorecard(),
            "targets": [_build_target_data(evaluation, target) for target in evaluation.targets],
            "attribute_aucs": evaluation.attribute_aucs,
            "drift": [result.to_record() for result in evaluation.drift],
            "drift_findings": _summarize_drift(evaluation.drift),
            "embeddings": build_embedding_plots(evaluation),
            "analogies": [
                asdict(score) | {"beats_neighbors": score.recall > score.neighbor_recall}
                for score in evaluation.analogies
            ],
            "pretraining": summarize_pretraining(evaluation.training_summary),
        }
    )


def _build_target_data(evaluation: Evaluation, target: TargetResult) -> JsonObject:
    predictions = target.predictions
    return {
        "name": target.name,
        "classes": target.classes,
        **evaluation.scope["definitions"][target.name],
        "metric": target.metric,
        "verdict": target.verdict,
        "outcome": target.outcome,
        "is_conclusive": target.outcome.is_conclusive,
        "gains": target.gains,
        "gain_summary": target.gain_summary,
        "notes": target.notes,
        "has_user_reference": predictions.has_user_reference,
        "reference_method": predictions.reference_method,
        "selected_method": predictions.selected_method,
        "training_row_count": target.training_row_count,
        "training_period": evaluation.scope["training_periods"][target.name],
        "test_row_count": predictions.row_count,
        "test_period": _get_date_range(evaluation.as_of, predictions.sample_indices),
        "cluster_count": len(np.unique(predictions.clusters)),
        "is_weighted": np.ptp(predictions.weights) > 0,
        "positive_count": int(predictions.y.sum()) if predictions.is_binary else None,
        "mean": None if predictions.is_multiclass else np.average(predictions.y, weights=predictions.weights),
        "score_psi": target.score_psi,
        # The expected PSI between two samples of the same distribution.
        "expected_psi": (_PSI_BIN_COUNT - 1) * (1 / target.training_row_count + 1 / predictions.row_count),
        "policy_analysis": target.policy_analysis,
        "ablations": target.ablations,
        "groups": target.groups,
        "adverse_impact_groups": [
            group for group in target.groups if group.selected.approval_ratio.value < _MIN_APPROVAL_RATIO
        ],
        "methods": {
            result.method: {
                "title": result.title,
                "description": result.description,
                "metrics": result.metrics,
                "lifts": result.lifts,
                "by_class": result.by_class,
            }
            for result in target.methods
        },
        "rankings": build_rankings(predictions),
        "segmentations": build_segmentations(predictions, evaluation.as_of, evaluation.event_counts),
        "few_shot": [
            {
                "method": point.method,
                "label_count": point.label_count,
                "mean": np.mean(point.aucs),
                "min": min(point.aucs),
                "max": max(point.aucs),
            }
            for point in sorted(target.few_shot, key=lambda point: point.label_count)
        ],
    }


def _get_date_range(as_of: np.ndarray | None, rows: np.ndarray) -> list[str] | None:
    """Return the first and last date of `rows` (a mask or indices) in ISO format, or None if there are no dates."""
    if as_of is None:
        return None
    dates = as_of[rows].astype("datetime64[D]")
    return [str(dates.min()), str(dates.max())] if len(dates) else None


def _summarize_drift(drift: list[DriftResult]) -> list[JsonObject]:
    """For each subject that drifted, return its first month of highest severity. Alerts come first."""
    findings: dict[str, JsonObject] = {}
    for result in sorted(drift, key=lambda result: (result.status != DriftStatus.ALERT, result.period)):
        if result.status == DriftStatus.OK:
            continue
        if result.subject not in findings:
            findings[result.subject] = {
                "subject": result.subject,
                "period": result.period,
                "status": result.status,
                "finding": result.finding,
                "month_count": 0,
            }
        findings[result.subject]["month_count"] += 1
    return list(findings.values())


def summarize_pretraining(training_summary: JsonObject) -> JsonObject:
    """Return the totals of train.json, and a loss curve for each task, or for the total loss if no task has one."""
    curve = training_summary["curve"]
    # The keys are "train_loss" and "validation_loss", and "train_TASK_loss" and "validation_TASK_loss".
    loss_names = dict.fromkeys(key.partition("_")[2] for point in curve for key in point if key.endswith("_loss"))
    task_loss_names = [name for name in loss_names if name != "loss"]
    totals = {key: training_summary[key] for key in ("steps", "events_seen", "train_seconds", "validation_loss")}
    totals |= {key: training_summary.get(key) for key in ("epochs", "stopped_by_time")}  # Older runs lack them.
    totals["is_undertrained"] = totals["steps"] == 0 or (
        totals["epochs"] is not None and totals["epochs"] < _MIN_EPOCHS
    )
    tasks = [
        {
            "name": loss_name.removesuffix("_loss"),
            "train": _downsample_loss_curve(curve, f"train_{loss_name}"),
            "validation": _downsample_loss_curve(curve, f"validation_{loss_name}"),
        }
        for loss_name in task_loss_names or loss_names
    ]
    return totals | {"tasks": tasks}


def _downsample_loss_curve(curve: list[dict[str, float]], key: str) -> JsonObject:
    """Average consecutive points of the loss `key`, so that at most `_MAX_LOSS_CURVE_POINTS` remain."""
    points = np.array([(point["step"], point[key]) for point in curve if point.get(key) is not None])
    chunks = np.array_split(points, min(len(points), _MAX_LOSS_CURVE_POINTS)) if len(points) else []
    means = np.reshape([chunk.mean(axis=0) for chunk in chunks], (-1, 2))
    return {"step": means[:, 0], "loss": means[:, 1]}


def _to_json_value(value: Any) -> Any:
    """Recursively convert dataclasses, enums and NumPy values to JSON types, and non-finite numbers to None."""
    match value:
        case Enum():
            return value.value
        case np.ndarray() | np.generic():
            return _to_json_value(value.tolist())
        case float():
            return value if math.isfinite(value) else None
        case Lift():
            return _to_json_value(asdict(value) | {"is_gain": value.is_gain, "is_loss": value.is_loss})
        case Estimate():
            return _to_json_value(value._asdict())
        case dict():
            return {key: _to_json_value(item) for key, item in value.items()}
        case list() | tuple():
            return [_to_json_value(item) for item in value]
    if is_dataclass(value):
        return {field.name: _to_json_value(getattr(value, field.name)) for field in fields(value)}
    return value
