from dataclasses import asdict, replace

import numpy as np
import pandas as pd
import pytest

from autorisk import Scorecard
from autorisk.evaluation.policy_analysis import Recommendation, analyze_policy
from autorisk.evaluation.verdict import Outcome
from tests.fixtures.evaluations import make_predictions, make_random_vectors


def get_policy(analysis, approval_rate):
    return next(policy for policy in analysis.policies if policy.swaps.approval_rate == approval_rate)


def test_analyze_policy_matches_brute_force():
    predictions = make_predictions(make_random_vectors(1000))
    old_risk = predictions.reference[:, 1]
    baseline_scores = np.where(np.arange(1000) % 10, 700 - 200 * old_risk, np.nan)  # A higher score is safer.
    analysis = analyze_policy(replace(predictions, baseline_scores=baseline_scores), Outcome.LIFT, has_event_gain=True)
    policy = get_policy(analysis, 0.7)

    loans = pd.DataFrame(
        {
            "is_bad": predictions.y,
            "old_risk": old_risk,
            "new_risk": predictions.selected[:, 1],
            "exposure": predictions.exposure,
            "baseline": baseline_scores,
        }
    )
    old_approved = loans.nsmallest(700, "old_risk")
    new_approved = loans.nsmallest(700, "new_risk")
    swapped_in = new_approved.drop(old_approved.index, errors="ignore")
    swapped_out = old_approved.drop(new_approved.index, errors="ignore")
    old_bad_rate = old_approved.is_bad.mean()
    new_bad_rate = new_approved.is_bad.mean()
    assert asdict(policy.swaps) == pytest.approx(
        {
            "approval_rate": 0.7,
            "old_bad_rate": old_bad_rate,
            "new_bad_rate": new_bad_rate,
            "swapped_share": len(swapped_in) / 1000,
            "swapped_in_rows": len(swapped_in),
            "swapped_in_bad_rate": swapped_in.is_bad.mean(),
            "swapped_out_rows": len(swapped_out),
            "swapped_out_bad_rate": swapped_out.is_bad.mean(),
        }
    )
    assert policy.bad_rate_change.low < new_bad_rate - old_bad_rate < policy.bad_rate_change.high < 0
    assert policy.new_cutoff_points == pytest.approx(Scorecard().points(new_approved.new_risk.max()))
    assert policy.baseline_cutoff == old_approved.baseline.min()
    assert policy.new_loss.exposure == pytest.approx(new_approved.exposure.sum())
    assert policy.new_loss.expected == pytest.approx(new_approved.exposure @ new_approved.new_risk)
    assert policy.old_loss.observed == pytest.approx(old_approved.exposure @ old_approved.is_bad)
    curve_index = analysis.curve.approval_rates.index(0.7)
    assert analysis.curve.old_bad_rates[curve_index] == pytest.approx(old_bad_rate)
    assert analysis.curve.new_bad_rates[curve_index] == pytest.approx(new_bad_rate)


def test_analyze_policy_interval_ignores_duplicate_user_rows():
    original = make_predictions(make_random_vectors(400), exposure=None, baseline_scores=None)
    rows = np.repeat(np.arange(400), 9)
    duplicated = replace(
        original,
        y=original.y[rows],
        weights=original.weights[rows],
        clusters=original.clusters[rows],
        by_method={method: probabilities[rows] for method, probabilities in original.by_method.items()},
    )
    expected, actual = (
        get_policy(analyze_policy(predictions, Outcome.LIFT, has_event_gain=True), 0.8).bad_rate_change
        for predictions in (original, duplicated)
    )
    assert asdict(actual) == pytest.approx(asdict(expected))


@pytest.mark.parametrize(
    ("outcome", "selected_method", "has_event_gain", "expected", "has_summary"),
    [
        (Outcome.LIFT, "everything", True, Recommendation.VALIDATE_NEW_MODEL, True),
        (Outcome.LIFT, "baseline", True, Recommendation.CHECK_APPROVAL_RATE, True),
        (Outcome.LIFT, "everything", False, Recommendation.REFIT_OWN_MODEL, True),
        (Outcome.NO_LIFT, "everything", True, Recommendation.KEEP_MODEL_NO_LIFT, True),
        (Outcome.WORSE, "everything", True, Recommendation.KEEP_MODEL_WORSE, True),
        (Outcome.TOO_FEW_LABELS, "everything", True, Recommendation.COLLECT_LABELS, False),
        (Outcome.INVALID, "everything", True, Recommendation.FIX_INVALID_COMPARISON, False),
    ],
)
def test_analyze_policy_selects_recommendation(outcome, selected_method, has_event_gain, expected, has_summary):
    predictions = make_predictions(make_random_vectors(1000), selected_method=selected_method)
    analysis = analyze_policy(predictions, outcome, has_event_gain)
    assert analysis.recommendation is expected
    assert bool(analysis.summary) == has_summary


def test_analyze_policy_requests_user_reference_when_absent():
    predictions = make_predictions(make_random_vectors(300), reference_method="aggregates")
    predictions.by_method["aggregates"] = predictions.by_method.pop("baseline")
    analysis = analyze_policy(predictions, Outcome.LIFT, has_event_gain=True)
    assert analysis.recommendation is Recommendation.PROVIDE_REFERENCE
