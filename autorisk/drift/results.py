"""Result types of drift detection."""

from dataclasses import asdict, dataclass, field
from enum import StrEnum
from typing import Any, NamedTuple

SCORE_SUBJECT = "score"
SOURCE_LEVEL_FIELD = "(events)"  # replaces the field name in the subject of a result for an entire source
_MESSAGE_SEPARATOR = "; "


class DriftStatus(StrEnum):
    """The result of a drift test, in ascending order of severity."""

    OK = "ok"
    WATCH = "watch"
    ALERT = "alert"

    @property
    def severity(self) -> int:
        """0 for OK, 1 for WATCH and 2 for ALERT."""
        return list(DriftStatus).index(self)


class DriftTest(StrEnum):
    """A type of test. The values are keys of `findings` in monitor.json."""

    DISTRIBUTION = "distribution"  # PSI and G-test of a histogram
    RANGE = "range"  # rate of samples outside a reference range
    NEW_VALUES = "new_values"  # rate of out-of-vocabulary events
    OUTAGE = "outage"  # time since a source's last event
    CALIBRATION = "calibration"  # mean prediction against mean outcome
    DISCRIMINATION = "discrimination"  # AUC or R² against training


class Finding(NamedTuple):
    """The status and message of one test. The message is ignored if the status is OK."""

    status: DriftStatus
    message: str = ""


NO_FINDING = Finding(DriftStatus.OK)


@dataclass
class DriftResult:
    """The drift of one subject in one month. The attribute names are the documented keys of monitor.json.

    Attributes:
        period: Month of the samples' `as_of`, such as `2025-03`.
        subject: `score`, a feature name, `SOURCE.FIELD`, or `SOURCE.(events)` for an entire source.
        samples: Number of samples in the month.
        psi: Highest PSI among the subject's histograms.
        status: Most severe status among the tests.
        finding: Messages of the tests whose status is not OK.
        missing: Missing rate of the recent values. For a source, the fraction of samples without events.
        unknown: Out-of-vocabulary rate of the recent values.
        volume: For a source, the mean number of events in the 30 days before a sample's `as_of`.
        staleness: For a source, the median age of a sample's last event, in days.
        findings: The most severe result of each type of test that was run.
    """

    period: str
    subject: str
    samples: int
    psi: float = 0.0
    status: DriftStatus = DriftStatus.OK
    finding: str = ""
    missing: float | None = None
    unknown: float | None = None
    volume: float | None = None
    staleness: float | None = None
    findings: dict[DriftTest, Finding] = field(default_factory=dict)

    def add_finding(self, test: DriftTest, finding: Finding) -> None:
        """Merge the result of one test.

        A more severe finding sets the status and its message is prepended. Any other message is appended only if
        there is a single one so far.
        """
        if test not in self.findings or finding.status.severity > self.findings[test].status.severity:
            self.findings[test] = finding
        if finding.status.severity > self.status.severity:
            self.status = finding.status
            self.finding = _MESSAGE_SEPARATOR.join(filter(None, [finding.message, self.finding]))
        elif finding.status is not DriftStatus.OK and _MESSAGE_SEPARATOR not in self.finding:
            self.finding += _MESSAGE_SEPARATOR + finding.message

    def clear_findings(self) -> None:
        """Reset the status to OK and discard the messages."""
        self.status = DriftStatus.OK
        self.finding = ""
        self.findings = {}

    def to_record(self) -> dict[str, Any]:
        """Return the row of monitor.json, whose `findings` omit the tests that passed."""
        findings = {
            test.value: {"status": status.value, "message": message}
            for test, (status, message) in self.findings.items()
            if status is not DriftStatus.OK
        }
        return asdict(self) | {"status": self.status.value, "findings": findings}
