"""Result types of `autorisk monitor`."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from autorisk.drift.results import SCORE_SUBJECT, DriftResult, DriftStatus
from autorisk.monitoring.diagnosis import Diagnosis, diagnose_drift
from autorisk.scoring.metadata import ScorerMetadata


@dataclass
class OutcomeMetrics:
    """A scorer's performance on the samples of one month whose labels have matured.

    Attributes:
        label_count: Number of those samples.
        metric: AUC, or R² for a numeric target. None if there are too few labels.
        metric_low: Lower end of the 95% confidence interval of `metric`.
        metric_high: Upper end of that interval.
        predicted: Mean prediction. This and the remaining attributes are None for a multiclass target.
        observed: Mean label.
        observed_low: Lower end of the 95% confidence interval of `observed`.
        observed_high: Upper end of that interval.
    """

    label_count: int
    metric: float | None = None
    metric_low: float | None = None
    metric_high: float | None = None
    predicted: float | None = None
    observed: float | None = None
    observed_low: float | None = None
    observed_high: float | None = None

    def to_dict(self, metric_name: str) -> dict[str, Any]:
        """Return the entries of monitor.json, in which the metric is called `metric_name`."""
        return {
            "labelled": self.label_count,
            metric_name: self.metric,
            f"{metric_name}_low": self.metric_low,
            f"{metric_name}_high": self.metric_high,
            "predicted": self.predicted,
            "observed": self.observed,
            "observed_low": self.observed_low,
            "observed_high": self.observed_high,
        }


class ExcludedCounts(NamedTuple):
    """The samples of one month that are excluded from the back-test, by cause.

    Attributes:
        training: The scorer was fitted on them.
        unverified: It may have been, and the training keys are not available.
        immature: Their label is missing or not yet known.
    """

    training: int
    unverified: int
    immature: int


@dataclass(repr=False)
class MonitoringResult:
    """The result of `autorisk.monitor`.

    Attributes:
        run_name: Name of the run directory.
        fingerprint: Identifies the pretrained model, as in the evaluation report.
        scorer_metadata: None if the run has no target.
        drift: Ordered by month, with the score first in each month.
        outcomes: By month, for the months that have matured labels.
        excluded: By month, for all months. Empty if the run has no target.
    """

    run_name: str
    fingerprint: str
    scorer_metadata: ScorerMetadata | None
    drift: list[DriftResult]
    outcomes: dict[str, OutcomeMetrics]
    excluded: dict[str, ExcludedCounts]

    def __repr__(self) -> str:
        return self.summary

    @property
    def status(self) -> DriftStatus:
        """The most severe status of any subject in any month."""
        return max((result.status for result in self.drift), key=lambda status: status.severity)

    @property
    def metric_name(self) -> str:
        """The name of the back-test's metric: `auc` or `r2`."""
        return "auc" if self.scorer_metadata and self.scorer_metadata.classes else "r2"

    @property
    def rows(self) -> list[dict[str, Any]]:
        """The content of monitor.json: a row for each month and subject."""
        rows = []
        for result in self.drift:
            row = result.to_record()
            if result.subject == SCORE_SUBJECT and result.period in self.outcomes:
                row |= self.outcomes[result.period].to_dict(self.metric_name)
            if result.subject == SCORE_SUBJECT:
                row["excluded"] = self.excluded[result.period]._asdict()
            rows.append(row)
        return rows

    @property
    def diagnoses(self) -> list[Diagnosis]:
        """What is wrong, since when and what to do, most urgent first."""
        return diagnose_drift(self.drift)

    @property
    def summary(self) -> str:
        """One line of text for each diagnosis, and one if outcomes were excluded for lack of the training keys."""
        lines = []
        for diagnosis in self.diagnoses:
            episode = diagnosis.episode
            later_count = sum(period > episode.worst_period for period in episode.periods)
            months = f"{episode.worst_period} and {later_count} more" if later_count else episode.worst_period
            state = "Ongoing" if episode.is_ongoing else f"Last seen in {episode.periods[-1]}"
            lines.append(
                f"{episode.status}: {episode.subject}, {months}: {episode.message}. {state}. {diagnosis.action}."
            )
        lines = lines or ["ok: nothing needs attention"]
        if unverified_count := sum(counts.unverified for counts in self.excluded.values()):
            lines.append(
                f"note: {unverified_count:,} samples may be training rows, so their outcomes are excluded; "
                "pass the run directory to test those that are not"
            )
        return "\n".join(lines)
