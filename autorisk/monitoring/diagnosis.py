"""Turn the monthly test results into diagnoses: what is wrong, since when, and what to do."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum

from autorisk.drift.results import SCORE_SUBJECT, SOURCE_LEVEL_FIELD, DriftResult, DriftStatus, DriftTest

_FEED_TESTS = (DriftTest.OUTAGE, DriftTest.RANGE, DriftTest.NEW_VALUES)  # in descending order of precedence
_INPUT_TESTS = (*_FEED_TESTS, DriftTest.DISTRIBUTION)
_SCORE_TEST_NAMES = {
    DriftTest.DISCRIMINATION: "discrimination",
    DriftTest.CALIBRATION: "calibration",
    DriftTest.DISTRIBUTION: "the score distribution",
}
_SCORE_TITLES = {
    DriftTest.DISCRIMINATION: "The model's discrimination has fallen",
    DriftTest.CALIBRATION: "The model is miscalibrated",
    DriftTest.DISTRIBUTION: "The score distribution has shifted",
}
_INPUT_TITLES = {
    DriftTest.OUTAGE: "{} has no recent events",
    DriftTest.RANGE: "{} is outside its development range",
    DriftTest.NEW_VALUES: "{} has unseen categories",
    DriftTest.DISTRIBUTION: "The distribution of {} has shifted",
}


class Action(StrEnum):
    """The recommended response to a finding, in descending order of precedence."""

    FIX_FEED = "Fix the feed"
    RETRAIN = "Retrain"
    RECALIBRATE = "Recalibrate"
    INVESTIGATE = "Find the cause"
    REVIEW = "Review the affected months"
    WATCH = "Keep monitoring"


@dataclass(frozen=True)
class Episode:
    """The months in which one test of one subject was not OK.

    Attributes:
        subject: As in `DriftResult`.
        test: The failed test.
        status: Its most severe status.
        message: Its message in `worst_period`.
        worst_period: The first month with `status`.
        periods: All months in which it was not OK, in ascending order.
        last_tested_period: The latest month in which it could be run. An outcome test needs matured labels.
    """

    subject: str
    test: DriftTest
    status: DriftStatus
    message: str
    worst_period: str
    periods: list[str]
    last_tested_period: str

    @property
    def is_ongoing(self) -> bool:
        """Whether the test also failed in the latest month in which it could be run."""
        return self.periods[-1] == self.last_tested_period

    @property
    def title(self) -> str:
        """A headline that states what is wrong."""
        if self.subject == SCORE_SUBJECT:
            return _SCORE_TITLES[self.test]
        return _INPUT_TITLES[self.test].format(self.subject.removesuffix(f".{SOURCE_LEVEL_FIELD}"))

    def overlaps(self, other: Episode) -> bool:
        """Return whether both episodes have a month in common."""
        return not set(self.periods).isdisjoint(other.periods)


@dataclass(frozen=True)
class Diagnosis:
    """An episode with its context and the recommended response.

    Attributes:
        episode: What is wrong, and when.
        stable: Noun phrases for what was tested and OK in all months of the episode.
        action: The type of response.
        advice: The response in sentences. Commands are in backticks.
    """

    episode: Episode
    stable: list[str]
    action: Action
    advice: str


def diagnose_drift(drift: Sequence[DriftResult]) -> list[Diagnosis]:
    """Return one diagnosis for each input that is not OK and for each failed test of the score, most urgent first.

    Args:
        drift: The results of all subjects, in chronological order.
    """
    results_by_subject = defaultdict(list)
    for result in drift:
        results_by_subject[result.subject].append(result)
    episodes = []
    for subject, results in results_by_subject.items():
        tests = _SCORE_TEST_NAMES if subject == SCORE_SUBJECT else _INPUT_TESTS
        found = [episode for test in tests if (episode := _find_episode(results, test))]
        if subject != SCORE_SUBJECT:  # one cause fails several tests of an input
            found = sorted(found, key=_get_urgency_key)[:1]
        episodes += found
    diagnoses = [
        Diagnosis(episode, _list_stable(episode, results_by_subject), *_choose_action(episode, episodes))
        for episode in episodes
    ]

    def get_sort_key(diagnosis: Diagnosis) -> tuple:
        episode = diagnosis.episode
        action_index = list(Action).index(diagnosis.action)
        return _get_urgency_key(episode), action_index, episode.test not in _FEED_TESTS, episode.periods[0]

    return sorted(diagnoses, key=get_sort_key)


def _get_urgency_key(episode: Episode) -> tuple[int, bool]:
    return -episode.status.severity, not episode.is_ongoing


def _find_episode(results: Sequence[DriftResult], test: DriftTest) -> Episode | None:
    findings = {result.period: result.findings[test] for result in results if test in result.findings}
    periods = [period for period, finding in findings.items() if finding.status is not DriftStatus.OK]
    if not periods:
        return None
    worst_period = max(periods, key=lambda period: findings[period].status.severity)
    status, message = findings[worst_period]
    return Episode(results[0].subject, test, status, message, worst_period, periods, list(findings)[-1])


def _list_stable(episode: Episode, results_by_subject: Mapping[str, list[DriftResult]]) -> list[str]:
    concurrent = {
        subject: [result for result in results if result.period in episode.periods]
        for subject, results in results_by_subject.items()
    }
    score_results = concurrent.pop(SCORE_SUBJECT, [])
    stable = [
        name
        for test, name in _SCORE_TEST_NAMES.items()
        if {result.findings[test].status for result in score_results if test in result.findings} == {DriftStatus.OK}
    ]
    stable_count = sum(all(result.status is DriftStatus.OK for result in results) for results in concurrent.values())
    if stable_count:
        stable.append(f"{stable_count} of {len(concurrent)} characteristics")
    return stable


def _choose_action(episode: Episode, episodes: Sequence[Episode]) -> tuple[Action, str]:
    """Return the response to `episode`, given all `episodes`. A feed fault explains a concurrent score finding."""
    if episode.status is DriftStatus.WATCH:
        return Action.WATCH, "The evidence does not justify a change. Run the monitor again next month."
    if not episode.is_ongoing:
        return Action.REVIEW, (
            "The latest test passed, so no change is needed unless the finding returns. "
            "Check the decisions that were made in the affected months."
        )
    if episode.test is DriftTest.OUTAGE:
        return Action.FIX_FEED, "Restore the source, backfill it, and score the affected applicants again."
    if episode.test in _FEED_TESTS:
        return Action.FIX_FEED, (
            "Look for a change of unit, sign, coding or completeness upstream, correct it, and score the affected "
            "applicants again. If the new values are correct, retrain on data that includes them."
        )

    alerts = [other for other in episodes if other.status is DriftStatus.ALERT and other.overlaps(episode)]
    if episode.subject != SCORE_SUBJECT:
        return Action.INVESTIGATE, (
            "Check whether the feed or the applicant population changed. Fix the feed in the first case. In the "
            "second, retrain if discrimination falls, and recalibrate if only calibration fails."
        )
    if broken_inputs := [other.subject for other in alerts if other.test in _FEED_TESTS]:
        return Action.FIX_FEED, (
            f"This coincides with the fault in {', '.join(broken_inputs)}. Correct that and run the monitor again "
            "before you recalibrate or retrain."
        )
    if any(other.test is DriftTest.DISCRIMINATION and other.is_ongoing for other in alerts):
        return Action.RETRAIN, (
            "Recalibration cannot restore the ranking. Train a challenger on recent outcomes with "
            "`autorisk train CONFIG --from RUN`, and test it with `autorisk compare`."
        )
    if episode.test is DriftTest.CALIBRATION:
        return Action.RECALIBRATE, (
            "No alert shows a feed fault or a loss of discrimination. Confirm that the outcomes are complete. Then "
            "adjust the level of the predictions, and review the cut-offs, prices and provisions that depend on it."
        )
    return Action.INVESTIGATE, (
        "No alert shows a feed fault. Look for a change in marketing or policy, and review the approval rate at your "
        "cut-off. Matured outcomes will show whether the model still holds."
    )
