"""The results of `evaluate`, and their display in a terminal or a notebook."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

import numpy as np
from rich.console import Group, RenderableType
from rich.jupyter import JupyterMixin
from rich.table import Column, Table
from rich.text import Text

from autorisk.drift.results import DriftResult
from autorisk.estimators.ensembles import BEST
from autorisk.estimators.intervals import Lift
from autorisk.evaluation.ablation import AblationResult
from autorisk.evaluation.analogies import AnalogyScore
from autorisk.evaluation.fairness import GroupResult
from autorisk.evaluation.method_metrics import METRIC_TITLES, MethodResult
from autorisk.evaluation.policy_analysis import PolicyAnalysis
from autorisk.evaluation.predictions import TargetPredictions
from autorisk.evaluation.verdict import Outcome


class SplitType(StrEnum):
    """How the test rows were separated from the training rows."""

    OUT_OF_TIME = "oot"  # By `split.oot_from`.
    COLUMN = "held_out"  # By `split.column`.
    CROSS_VALIDATION = "cv"


class FewShotMethod(StrEnum):
    """A way to train on few labels."""

    FROM_SCRATCH = "scratch"  # The same architecture, randomly initialized.
    LINEAR_PROBE = "frozen"  # A linear head on the pretrained embeddings.
    FINETUNED = "finetuned"


@dataclass(frozen=True)
class FewShotPoint:
    """The test AUCs of one method trained on `label_count` labels, one for each seed."""

    method: FewShotMethod
    label_count: int
    aucs: list[float]


@dataclass(frozen=True)
class TargetResult:
    """The verdict on one target, and the results of every analysis.

    Attributes:
        name: The target's name.
        outcome: The result of comparing the shipped method with the reference.
        verdict: The line that states the outcome and its metrics.
        gains: The lift by component. The keys are the values of `GainComponent`.
        gain_summary: `gains` as text. Empty if the outcome is not conclusive.
        notes: Sentences on excluded rows and on the interpretation of the labels.
        methods: The metrics of each method.
        predictions: The test rows and their predictions.
        training_row_count: The number of training labels.
        score_psi: PSI of the shipped method's scores, training against held-out rows. None under cross-validation.
        policy_analysis: The verdict in business terms.
        groups: Metrics by protected group.
        ablations: The gain from each source and field. Computed only for the report.
        few_shot: The few-shot learning curves, if requested.
    """

    name: str
    outcome: Outcome
    verdict: str
    gains: dict[str, Lift]
    gain_summary: str
    notes: list[str]
    methods: list[MethodResult]
    predictions: TargetPredictions
    training_row_count: int
    score_psi: float | None
    policy_analysis: PolicyAnalysis
    groups: list[GroupResult] = field(default_factory=list)
    ablations: list[AblationResult] = field(default_factory=list)
    few_shot: list[FewShotPoint] = field(default_factory=list)

    @property
    def classes(self) -> list[str]:
        """The class names. Empty for a numeric target."""
        return self.predictions.classes

    @property
    def reference(self) -> str:
        """The name of the method that the others are compared with."""
        return self.predictions.reference_method

    @property
    def shipped(self) -> str:
        """The name of the selected method, which `score` uses."""
        return self.predictions.selected_method

    @property
    def metric(self) -> str:
        """The name of the metric that the verdict uses."""
        return self.predictions.primary_metric

    @property
    def detail_lines(self) -> list[str]:
        """The lines that follow the verdict: the gains, the business summary and the recommendation."""
        lines = [self.gain_summary, self.policy_analysis.summary, self.policy_analysis.recommendation.value]
        return [line for line in lines if line]

    def method(self, name: str) -> MethodResult:
        """Return the metrics of the method `name`, such as `target.shipped`."""
        return {result.method: result for result in self.methods}[name]


@dataclass(repr=False)
class Evaluation(JupyterMixin):
    """All results of `evaluate` for one run.

    Attributes:
        name: The name of the run directory.
        fingerprint: The fingerprint of the pretrained model.
        is_synthetic: Whether the data came from `autorisk synth`.
        split: How the test rows were selected.
        protocol: The same as a sentence.
        targets: One result for each evaluated target.
        vectors: The embeddings, shape [sample_count, width].
        event_counts: The history length of each sample.
        as_of: The cutoff of each sample as `datetime64` in local time. None if absent or not dates.
        training_summary: The content of train.json.
        drift: Drift of the held-out samples by month and input. Empty without a split.
        analogies: Analogy recall by field.
        attribute_aucs: The AUC of a linear probe on the embeddings, by protected column.
        scope: The sources, columns and periods that were evaluated. Set only for the report.
    """

    name: str
    fingerprint: str
    is_synthetic: bool
    split: SplitType
    protocol: str
    targets: list[TargetResult]
    vectors: np.ndarray
    event_counts: np.ndarray
    as_of: np.ndarray | None
    training_summary: dict[str, Any]
    drift: list[DriftResult]
    analogies: list[AnalogyScore]
    attribute_aucs: dict[str, float | None] = field(default_factory=dict)
    scope: dict[str, Any] = field(default_factory=dict)

    def __repr__(self) -> str:
        return self.verdict

    def __rich__(self) -> Group:
        return Group(Text(self.verdict), *build_metric_tables(self))

    @property
    def verdict(self) -> str:
        """Each target's verdict, with its detail lines indented below it."""
        lines = []
        for target in self.targets:
            lines.append(target.verdict)
            lines.extend(f"  {line}" for line in target.detail_lines)
        return "\n".join(lines)

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """The content of metrics.json: a record for each method, and the shipped one again under the name `best`."""
        records: list[dict[str, Any]] = []
        for target in self.targets:
            records.extend(self._build_record(target, result) for result in target.methods)
            summary = {
                "method": BEST,
                "shipped": target.shipped,
                "outcome": target.outcome.value,
                "gains": _serialize_lifts(target.gains),
                "groups": [group.to_record() for group in target.groups],
            }
            records.append(self._build_record(target, target.method(target.shipped)) | summary)
        return records

    def _build_record(self, target: TargetResult, result: MethodResult) -> dict[str, Any]:
        return {
            "target": target.name,
            "method": result.method,
            "split": "cv" if self.split is SplitType.CROSS_VALIDATION else "oot",
            **result.metrics,
            "rows": target.predictions.row_count,
            "reference": target.reference,
            "lift": _serialize_lifts(result.lifts),
            "by_class": result.by_class,
        }


def build_metric_tables(evaluation: Evaluation) -> Iterator[RenderableType]:
    """Yield, for each target, a table of the methods' metrics followed by the notes."""
    for target in evaluation.targets:
        metrics = ("r2", "rmse") if target.predictions.is_regression else ("auc", "ks")
        headers = [METRIC_TITLES[metric] for metric in metrics]
        headers.append(f"{METRIC_TITLES[target.metric]} over {target.reference}")
        table = Table(Column(Text(target.name)), *headers, box=None, padding=(0, 1))
        for result in target.methods:
            name = f"{result.method} (shipped)" if result.method == target.shipped else result.method
            values = [f"{result.metrics[metric]:,.3f}" for metric in metrics]
            table.add_row(name, *values, str(result.lifts.get(target.metric, "")))
        yield Text()
        yield table
        yield from (Text(f" {note}\n") for note in target.notes)
    if evaluation.is_synthetic:
        yield Text("The data is synthetic: this shows the mechanics, not accuracy.")


def _serialize_lifts(lifts: dict[str, Lift]) -> dict[str, dict[str, float]]:
    return {name: {"value": lift.value, "low": lift.low, "high": lift.high} for name, lift in lifts.items()}
