"""Approve the lowest-risk fraction of the rows, and compare who is approved under two scores.

"Bad" is the positive class. Rows that tie at the threshold are each approved by the same fraction, so that a coarse
score meets every approval rate exactly.
"""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class SwapSets:
    """The rows whose decision changes when a new score replaces an old one. Fractions and rates are weighted.

    Attributes:
        approval_rate: The fraction of rows that each score approves.
        old_bad_rate: The bad rate of the rows that the old score approves.
        new_bad_rate: The bad rate of the rows that the new score approves.
        swapped_share: The fraction of all rows that is swapped in. The same fraction is swapped out.
        swapped_in_rows: The number of rows that only the new score approves.
        swapped_in_bad_rate: Their bad rate, or None if there are none.
        swapped_out_rows: The number of rows that only the old score approves.
        swapped_out_bad_rate: Their bad rate, or None if there are none.
    """

    approval_rate: float
    old_bad_rate: float
    new_bad_rate: float
    swapped_share: float
    swapped_in_rows: int
    swapped_in_bad_rate: float | None
    swapped_out_rows: int
    swapped_out_bad_rate: float | None


def compute_approvals(risk: np.ndarray, weights: np.ndarray, approval_rate: float) -> np.ndarray:
    """Approve the `approval_rate` of the total weight that has the lowest `risk`.

    Returns:
        For each row, 1 if it is approved, 0 if it is declined, or a fraction if it ties at the threshold.
    """
    _, risk_ranks = np.unique(risk, return_inverse=True)
    rank_weights = np.bincount(risk_ranks, weights)
    remaining_capacity = approval_rate * weights.sum() - (rank_weights.cumsum() - rank_weights)
    return (remaining_capacity / rank_weights).clip(0, 1).round(9)[risk_ranks]


def compute_swap_sets(
    is_bad: np.ndarray, old_risk: np.ndarray, new_risk: np.ndarray, weights: np.ndarray, approval_rate: float
) -> SwapSets:
    """Compare two risk scores that each approve `approval_rate` of the rows. All arrays have shape [row_count]."""
    old_approvals = compute_approvals(old_risk, weights, approval_rate)
    new_approvals = compute_approvals(new_risk, weights, approval_rate)
    approval_changes = (new_approvals - old_approvals).round(9)
    swapped_in = approval_changes.clip(0)
    swapped_out = (-approval_changes).clip(0)
    return SwapSets(
        approval_rate=approval_rate,
        old_bad_rate=float(np.average(is_bad, weights=weights * old_approvals)),
        new_bad_rate=float(np.average(is_bad, weights=weights * new_approvals)),
        swapped_share=float(np.average(swapped_in, weights=weights)),
        swapped_in_rows=round(swapped_in.sum()),
        swapped_in_bad_rate=divide_or_none(is_bad @ (weights * swapped_in), weights @ swapped_in),
        swapped_out_rows=round(swapped_out.sum()),
        swapped_out_bad_rate=divide_or_none(is_bad @ (weights * swapped_out), weights @ swapped_out),
    )


def compute_bad_rates(
    is_bad: np.ndarray, risk: np.ndarray, weights: np.ndarray, approval_rates: np.ndarray
) -> np.ndarray:
    """Return the bad rate of the approved rows, at several approval rates and under several sets of weights.

    Args:
        is_bad: Labels, shape [row_count].
        risk: Scores, shape [row_count]. The lowest are approved first.
        weights: Shape [row_count, resample_count].
        approval_rates: Shape [rate_count].

    Returns:
        Shape [rate_count, resample_count].
    """
    order = np.argsort(risk)
    _, tie_starts = np.unique(risk[order], return_index=True)
    sorted_weights = weights[order].astype(np.float64)

    def accumulate(values: np.ndarray) -> np.ndarray:
        """Return cumulative sums from 0 over the distinct scores, shape [resample_count, 1 + distinct_count]."""
        return np.pad(np.add.reduceat(values, tie_starts).cumsum(axis=0), [(1, 0), (0, 0)]).T

    cumulative_weights = accumulate(sorted_weights)
    cumulative_bad_weights = accumulate(sorted_weights * is_bad[order, None])
    approved_bad_weights = [
        np.interp(approval_rates * total_weights[-1], total_weights, bad_weights)
        for total_weights, bad_weights in zip(cumulative_weights, cumulative_bad_weights, strict=True)
    ]
    return (np.array(approved_bad_weights) / np.outer(cumulative_weights[:, -1], approval_rates)).T


def divide_or_none(numerator: float, denominator: float) -> float | None:
    """Return the quotient, or None if `denominator` is 0."""
    return float(numerator / denominator) if denominator else None
