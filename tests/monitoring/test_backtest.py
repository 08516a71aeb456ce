import numpy as np
from scipy.special import expit

from autorisk.drift.sampling import WeightedSample
from autorisk.monitoring.backtest import RateCusumTest


def compute_findings(months):
    cusum = RateCusumTest()
    return [
        cusum.update(y, predicted, WeightedSample(np.ones(len(y)), np.arange(len(y)), y))[0] for y, predicted in months
    ]


def compute_statuses(months):
    return [status for status, _ in compute_findings(months)]


def make_month(positive_indices, predicted):
    return np.isin(np.arange(len(predicted)), positive_indices).astype(int), np.array(predicted)


def test_rate_cusum_false_alarm_rate():
    rng = np.random.default_rng(0)
    for size in (15, 500):
        predicted = expit(rng.normal(-2.5, 1.5, (2000, size)))
        month_statuses = np.array(
            compute_statuses(zip((rng.random(predicted.shape) < predicted).astype(int), predicted, strict=True))
        )
        assert (month_statuses == "alert").mean() < 0.004
        assert (month_statuses == "watch").mean() < 0.04


def test_rate_cusum_weights_labels_by_prediction():
    predicted = [0.6] * 4 + [0.01] * 12
    assert compute_statuses([make_month([0, 1, 2, 3, 4], predicted)]) == ["ok"]
    assert compute_statuses([make_month([0, 1, 4, 5, 6, 7], predicted)]) == ["alert"]
    assert compute_statuses([make_month([0], [0.0])]) == ["ok"]


def test_rate_cusum_accumulates_evidence_across_months():
    predicted = [0.1] * 20
    findings = compute_findings([make_month(range(6), predicted)] * 2 + [make_month(range(2), predicted)] * 2)
    assert [status for status, _ in findings] == ["ok", "alert", "ok", "ok"]
    assert (
        findings[1].message == "the bad rate is 30.0%, against a mean predicted PD of 10.0%, "
        "after earlier months that deviated in the same direction"
    )


def test_rate_cusum_requires_relative_error():
    predicted = [0.1] * 50_000
    assert [
        compute_statuses([make_month(range(positive_count), predicted)])[0] for positive_count in (3500, 5400, 5600)
    ] == ["alert", "ok", "watch"]
    assert set(compute_statuses([make_month([], [0.1] * 20)] * 12)) == {"ok", "watch"}
