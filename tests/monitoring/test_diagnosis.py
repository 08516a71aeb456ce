import pytest

from autorisk.drift.results import DriftResult, DriftStatus, DriftTest, Finding
from autorisk.monitoring.diagnosis import Action, diagnose_drift

STATUS_BY_SYMBOL = {".": DriftStatus.OK, "w": DriftStatus.WATCH, "A": DriftStatus.ALERT}


def diagnose(**histories):
    """Diagnose three months. Each history has a symbol for each month, in which "-" means not tested."""
    histories = {"range": "...", "distribution": "...", "calibration": "...", "discrimination": "..."} | histories
    drift = []
    for index in range(3):
        score, amount = (DriftResult(f"2024-0{index + 1}", subject, 100) for subject in ("score", "bank.amount"))
        for test, history in histories.items():
            if history[index] != "-":
                result = amount if test == "range" else score
                result.add_finding(DriftTest(test), Finding(STATUS_BY_SYMBOL[history[index]], f"month {index + 1}"))
        drift += [score, amount]
    return diagnose_drift(drift)


@pytest.mark.parametrize(
    ("histories", "expected"),
    [
        ({}, []),
        ({"calibration": ".AA"}, [Action.RECALIBRATE]),
        ({"calibration": ".A-"}, [Action.RECALIBRATE]),
        ({"calibration": ".A."}, [Action.REVIEW]),
        ({"calibration": ".ww"}, [Action.WATCH]),
        ({"calibration": ".AA", "discrimination": "..A"}, [Action.RETRAIN] * 2),
        ({"discrimination": "..A", "range": "..A"}, [Action.FIX_FEED] * 2),
        ({"discrimination": "..A", "range": "A.."}, [Action.RETRAIN, Action.REVIEW]),
        ({"distribution": "..A"}, [Action.INVESTIGATE]),
    ],
)
def test_diagnose_drift_chooses_action(histories, expected):
    assert [diagnosis.action for diagnosis in diagnose(**histories)] == expected


def test_diagnose_drift_reports_onset_and_stable_tests():
    [diagnosis] = diagnose(calibration="wA-", discrimination="---")
    episode = diagnosis.episode
    assert (episode.periods, episode.message, episode.is_ongoing) == (["2024-01", "2024-02"], "month 2", True)
    assert diagnosis.stable == ["the score distribution", "1 of 1 characteristics"]
