"""The business effect of replacing the reference with the selected method: bad rates, cutoffs and losses.

"Bad" is the positive class, "old" is the reference method, and "new" is the selected method.
"""

from dataclasses import dataclass, field, replace
from enum import Enum

import numpy as np

from autorisk.estimators.intervals import Lift, compute_percentile_interval, format_signed, iter_bootstrap_weights
from autorisk.evaluation.approval import (
    SwapSets,
    compute_approvals,
    compute_bad_rates,
    compute_swap_sets,
    divide_or_none,
)
from autorisk.evaluation.predictions import TargetPredictions
from autorisk.evaluation.verdict import Outcome
from autorisk.scoring.scorecard import Scorecard

PRIMARY_APPROVAL_RATE = 0.8  # Used by the summary and by the fairness analysis.
_TABLE_APPROVAL_RATES = np.array([0.5, 0.6, 0.7, PRIMARY_APPROVAL_RATE, 0.9, 0.95])
_CURVE_APPROVAL_RATES = np.arange(10, 101) / 100
_TOP_DECILE = 0.1


class Recommendation(Enum):
    """The next action for the user. Each value is the text that is displayed."""

    VALIDATE_NEW_MODEL = "Submit the challenger for validation, and run it in shadow mode before it makes decisions."
    CHECK_APPROVAL_RATE = (
        "The challenger ranks better overall, but its bad rate is not significantly lower at this approval rate. "
        "Look up your own approval rate in the report before you submit it for validation."
    )
    REFIT_OWN_MODEL = (
        "The uplift comes from your features, and not significantly from the events. "
        "Redevelop the champion on those features before you adopt a new model."
    )
    KEEP_MODEL_NO_LIFT = "Keep the champion. The test sample does not show that the challenger is better."
    KEEP_MODEL_WORSE = "Keep the champion. The challenger performed worse on the test sample."
    COLLECT_LABELS = "Base no decision on these figures. Evaluate again when more outcomes have matured."
    FIX_INVALID_COMPARISON = "Base no decision on these figures. Resolve the cause that the verdict names."
    REFIT_STALE_SCORER = "Run `autorisk score --refit` and evaluate again, unless the saved scorer is to stay in use."
    PROVIDE_REFERENCE = (
        "No champion was given, so this does not compare the challenger with your model. "
        "Add its score as `samples.baseline`, or its inputs as `samples.features`, and train again."
    )


@dataclass(frozen=True)
class CreditLoss:
    """The loss on the rows that one model approves, assuming no recovery. Amounts are in the unit of the exposure.

    Attributes:
        exposure: Total approved exposure.
        expected: The sum of exposure times the model's probability.
        observed: The exposure of the approved rows that are bad.
        expected_rate: `expected` as a fraction of `exposure`, or None if that is 0.
        observed_rate: `observed` as a fraction of `exposure`, or None if that is 0.
    """

    exposure: float
    expected: float
    observed: float
    expected_rate: float | None
    observed_rate: float | None


@dataclass(frozen=True)
class PolicyComparison:
    """The old and the new model at one approval rate.

    Attributes:
        swaps: The approval rate, the bad rates and the swap sets.
        bad_rate_change: The new bad rate minus the old one.
        old_cutoff_points: The lowest approved points of the old model, on the default scorecard.
        new_cutoff_points: The same for the new model.
        baseline_cutoff: The riskiest approved value of `samples.baseline`, in its own unit.
        old_loss: None without `samples.exposure`.
        new_loss: None without `samples.exposure`.
    """

    swaps: SwapSets
    bad_rate_change: Lift
    old_cutoff_points: float
    new_cutoff_points: float
    baseline_cutoff: float | None
    old_loss: CreditLoss | None
    new_loss: CreditLoss | None


@dataclass(frozen=True)
class BadRateCurve:
    """The bad rate of the approved rows as a function of the approval rate."""

    approval_rates: list[float]
    old_bad_rates: list[float]
    new_bad_rates: list[float]


@dataclass(frozen=True)
class PolicyAnalysis:
    """The verdict in business terms. Only a valid comparison on a binary target has `policies` and a `curve`."""

    summary: str
    recommendation: Recommendation
    policies: list[PolicyComparison] = field(default_factory=list)
    curve: BadRateCurve | None = None
    missing_exposure_count: int = 0


def analyze_policy(
    predictions: TargetPredictions, outcome: Outcome, has_event_gain: bool, is_stale: bool = False
) -> PolicyAnalysis:
    """Simulate replacing the reference method with the selected method on the test rows.

    Args:
        predictions: The test rows and their predictions.
        outcome: The outcome of the verdict.
        has_event_gain: Whether the selected method is significantly better than the user's inputs combined.
        is_stale: Whether the target's saved scorer is stale.
    """
    if is_stale and outcome.is_conclusive:
        analysis = analyze_policy(predictions, outcome, has_event_gain)
        return replace(analysis, recommendation=Recommendation.REFIT_STALE_SCORER)
    if outcome is Outcome.INVALID or predictions.is_multiclass:
        return PolicyAnalysis("", _select_recommendation(predictions, outcome, has_event_gain))
    if predictions.is_regression:
        summary = _format_regression_summary(predictions)
        return PolicyAnalysis(summary, _select_recommendation(predictions, outcome, has_event_gain))

    policies = _compare_policies(predictions)
    primary_policy = next(policy for policy in policies if policy.swaps.approval_rate == PRIMARY_APPROVAL_RATE)
    return PolicyAnalysis(
        summary=_format_policy_summary(primary_policy) if outcome.is_conclusive else "",
        recommendation=_select_recommendation(predictions, outcome, has_event_gain, primary_policy),
        policies=policies,
        curve=_compute_bad_rate_curve(predictions),
        missing_exposure_count=0 if predictions.exposure is None else int(np.isnan(predictions.exposure).sum()),
    )


def _compute_bad_rate_curve(predictions: TargetPredictions) -> BadRateCurve:
    def compute_rates(probabilities: np.ndarray) -> list[float]:
        weights = predictions.weights[:, None]
        return compute_bad_rates(predictions.y, probabilities[:, -1], weights, _CURVE_APPROVAL_RATES)[:, 0].tolist()

    return BadRateCurve(
        approval_rates=_CURVE_APPROVAL_RATES.tolist(),
        old_bad_rates=compute_rates(predictions.reference),
        new_bad_rates=compute_rates(predictions.selected),
    )


def _compare_policies(predictions: TargetPredictions) -> list[PolicyComparison]:
    old_risk = predictions.reference[:, -1]
    new_risk = predictions.selected[:, -1]
    resampled_changes = np.hstack(  # [rate_count, resample_count]
        [
            compute_bad_rates(predictions.y, new_risk, weights, _TABLE_APPROVAL_RATES)
            - compute_bad_rates(predictions.y, old_risk, weights, _TABLE_APPROVAL_RATES)
            for weights in iter_bootstrap_weights(predictions.clusters, predictions.weights, seed=0)
        ]
    )
    policies = []
    for approval_rate, changes in zip(_TABLE_APPROVAL_RATES.tolist(), resampled_changes, strict=True):
        swaps = compute_swap_sets(predictions.y, old_risk, new_risk, predictions.weights, approval_rate)
        old_approvals = compute_approvals(old_risk, predictions.weights, approval_rate)
        new_approvals = compute_approvals(new_risk, predictions.weights, approval_rate)
        policies.append(
            PolicyComparison(
                swaps=swaps,
                bad_rate_change=Lift(swaps.new_bad_rate - swaps.old_bad_rate, *compute_percentile_interval(changes)),
                old_cutoff_points=float(Scorecard().points(old_risk[old_approvals > 0]).min()),
                new_cutoff_points=float(Scorecard().points(new_risk[new_approvals > 0]).min()),
                baseline_cutoff=_find_baseline_cutoff(predictions, old_risk, old_approvals),
                old_loss=_compute_loss(predictions, old_risk, old_approvals),
                new_loss=_compute_loss(predictions, new_risk, new_approvals),
            )
        )
    return policies


def _find_baseline_cutoff(predictions: TargetPredictions, risk: np.ndarray, approvals: np.ndarray) -> float | None:
    """Return the raw baseline score that approves the same fraction as `approvals`, among the rows that have one."""
    if predictions.baseline_scores is None:
        return None
    is_scored = np.isfinite(predictions.baseline_scores)
    if not approvals[is_scored].any():
        return None
    scores = predictions.baseline_scores[is_scored]
    weights = predictions.weights[is_scored]
    risk = risk[is_scored]
    sign = 1 if risk[scores.argmax()] >= risk[scores.argmin()] else -1  # -1 if a higher score is safer.
    signed_scores = sign * scores
    is_approved = compute_approvals(signed_scores, weights, np.average(approvals[is_scored], weights=weights)) > 0
    return float(sign * signed_scores[is_approved].max())


def _compute_loss(predictions: TargetPredictions, risk: np.ndarray, approvals: np.ndarray) -> CreditLoss | None:
    if predictions.exposure is None:
        return None
    approved_exposure = np.nan_to_num(predictions.exposure) * predictions.weights * approvals
    total = float(approved_exposure.sum())
    expected = float(approved_exposure @ risk)
    observed = float(approved_exposure @ predictions.y)
    return CreditLoss(total, expected, observed, divide_or_none(expected, total), divide_or_none(observed, total))


def _format_policy_summary(policy: PolicyComparison) -> str:
    swaps = policy.swaps
    change = policy.bad_rate_change
    value, low, high = format_signed(1000 * change.value, 1000 * change.low, 1000 * change.high, decimals=1)
    summary = (
        f"At an approval rate of {swaps.approval_rate:.0%}, the bad rate goes from {swaps.old_bad_rate:.2%} to "
        f"{swaps.new_bad_rate:.2%}, a change of {value} bads per 1,000 approved "
        f"(95% interval {low} to {high})."
    )
    if policy.old_loss and policy.new_loss and policy.old_loss.exposure > 0 and policy.new_loss.exposure > 0:
        summary += (
            f" The share of the approved exposure that went bad goes from {policy.old_loss.observed_rate:.2%} to "
            f"{policy.new_loss.observed_rate:.2%}."
        )
    return summary


def _format_regression_summary(predictions: TargetPredictions) -> str:
    def compute_top_decile_mean(values: np.ndarray) -> float:
        membership = compute_approvals(-values[:, -1], predictions.weights, _TOP_DECILE)
        return float(np.average(predictions.y, weights=predictions.weights * membership))

    old_mean = compute_top_decile_mean(predictions.reference)
    new_mean = compute_top_decile_mean(predictions.selected)
    overall_mean = np.average(predictions.y, weights=predictions.weights)
    format_spec = ",.0f" if max(abs(new_mean), abs(old_mean)) >= 100 else ".3g"
    return (
        f"The challenger's top decile has a mean of {new_mean:{format_spec}}, against "
        f"{old_mean:{format_spec}} for the reference's top decile and {overall_mean:{format_spec}} for all rows."
    )


def _select_recommendation(
    predictions: TargetPredictions, outcome: Outcome, has_event_gain: bool, policy: PolicyComparison | None = None
) -> Recommendation:
    if outcome is Outcome.TOO_FEW_LABELS:
        return Recommendation.COLLECT_LABELS
    if outcome is Outcome.INVALID:
        return Recommendation.FIX_INVALID_COMPARISON
    if not predictions.has_user_reference:
        return Recommendation.PROVIDE_REFERENCE
    if outcome is Outcome.WORSE:
        return Recommendation.KEEP_MODEL_WORSE
    if outcome is Outcome.NO_LIFT:
        return Recommendation.KEEP_MODEL_NO_LIFT
    if not has_event_gain:
        return Recommendation.REFIT_OWN_MODEL
    if policy and not policy.bad_rate_change.is_loss:
        return Recommendation.CHECK_APPROVAL_RATE
    return Recommendation.VALIDATE_NEW_MODEL
