"""Monthly back-tests of predictions against matured labels: discrimination (AUC or R²) and calibration."""

import numpy as np
from scipy.special import stdtr

from autorisk.drift.results import NO_FINDING, DriftStatus, DriftTest, Finding
from autorisk.drift.sampling import WeightedSample, subsample_indices
from autorisk.estimators.intervals import (
    Interval,
    compute_normal_interval,
    compute_percentile_interval,
    compute_wilson_interval,
    iter_bootstrap_weights,
)
from autorisk.estimators.metrics import compute_primary_metric
from autorisk.monitoring.results import OutcomeMetrics

_RESAMPLE_COUNT = 200
_MAX_BOOTSTRAP_ROWS = 20_000  # a larger month is subsampled, and its interval is rescaled to the full size
_MIN_CLASS_COUNT = 10  # with fewer samples, the bootstrap interval of the AUC is too narrow

# Drop from the training metric to the upper end of the month's confidence interval.
_WATCH_METRIC_DROP = 0.02
_ALERT_METRIC_DROP = 0.05

# Calibration error, relative to the predicted rate or to a numeric target's standard deviation.
_WATCH_RELATIVE_ERROR = 0.1
_ALERT_RELATIVE_ERROR = 0.2

# For the mean of a numeric target, which is tested once a month.
_WATCH_P_VALUE = 0.01
_ALERT_P_VALUE = 0.001

# The alternative hypotheses of the CUSUM test. A class becomes more frequent either because every sample's odds are
# multiplied, as in a recession, or because a fraction of the other class flips regardless of its score.
_ODDS_FACTORS = np.array([1.15, 1.4, 2, 4])
_FLIP_RATES = np.array([0.03, 0.1, 0.3])

_WATCH_LIKELIHOOD_RATIO = 10  # false alarms in about 3 of 100 months
_ALERT_LIKELIHOOD_RATIO = 50  # false alarms in about 1 of 1,000 months
_MAX_SAMPLE_LIKELIHOOD_RATIO = 20  # so that a single unexpected label cannot raise an alert
_MAX_LOG_LIKELIHOOD_RATIO = 100  # prevents overflow

# Without these limits, one bad month would raise alerts in the normal months after it.
_MAX_CARRIED_RATIO = 100
_MAX_CARRIED_RATIO_AFTER_ALERT = 10


class RateCusumTest:
    """Page's CUSUM test of whether either class of a binary target has become more frequent than predicted.

    Each label's likelihood ratio depends on its own prediction, so a few defaults among the safest samples are stronger
    evidence than their count suggests. Evidence that is insufficient in one month carries over to the next.
    """

    def __init__(self) -> None:
        self._carried_ratios = np.ones((2, len(_ODDS_FACTORS) + len(_FLIP_RATES)))  # [class, hypothesis]

    def update(
        self, y: np.ndarray, probabilities: np.ndarray, sample: WeightedSample
    ) -> tuple[Finding, OutcomeMetrics]:
        """Test the next month.

        Args:
            y: Labels, 0 or 1, shape [row_count].
            probabilities: Predicted probability of label 1, shape [row_count].
            sample: Weights and clusters of the rows.
        """
        effective_size = sample.compute_effective_size()
        predicted_rate = float(np.average(probabilities, weights=sample.weights))
        observed_rate = float(np.average(y, weights=sample.weights))
        interval = compute_wilson_interval(observed_rate, effective_size)
        metrics = OutcomeMetrics(
            len(y),
            predicted=predicted_rate,
            observed=observed_rate,
            observed_low=interval.low,
            observed_high=interval.high,
        )

        weights = sample.weights * effective_size / sample.weights.sum()
        log_ratios = [
            weights @ _compute_log_likelihood_ratios(y == 0, 1 - probabilities),
            weights @ _compute_log_likelihood_ratios(y == 1, probabilities),
        ]
        month_ratios = np.exp(np.minimum(log_ratios, _MAX_LOG_LIKELIHOOD_RATIO))
        cumulative_ratios = self._carried_ratios * month_ratios
        increased_class = int(observed_rate > predicted_rate)
        # Bayes factors, with a uniform prior over both classes and all hypotheses.
        month_evidence = month_ratios[increased_class].mean() / 2
        cumulative_evidence = cumulative_ratios[increased_class].mean() / 2

        relative_error = abs(observed_rate - predicted_rate) / max(min(predicted_rate, 1 - predicted_rate), 1e-9)
        # Open loans bias the bad rate of recent months downwards, so a gradual decrease is at most WATCH.
        minority_class = int(predicted_rate < 0.5)
        alert_evidence = cumulative_evidence if increased_class == minority_class else month_evidence
        if relative_error >= _ALERT_RELATIVE_ERROR and alert_evidence >= _ALERT_LIKELIHOOD_RATIO:
            status = DriftStatus.ALERT
        elif relative_error >= _WATCH_RELATIVE_ERROR and cumulative_evidence >= _WATCH_LIKELIHOOD_RATIO:
            status = DriftStatus.WATCH
        else:
            status = DriftStatus.OK

        is_alert = status is DriftStatus.ALERT
        max_carried_ratio = _MAX_CARRIED_RATIO_AFTER_ALERT if is_alert else _MAX_CARRIED_RATIO
        self._carried_ratios = cumulative_ratios.clip(1, max_carried_ratio)
        message = f"the bad rate is {observed_rate:.1%}, against a mean predicted PD of {predicted_rate:.1%}"
        if month_evidence < (_ALERT_LIKELIHOOD_RATIO if is_alert else _WATCH_LIKELIHOOD_RATIO):
            message += ", after earlier months that deviated in the same direction"
        return Finding(status, message), metrics


class OutcomeBacktest:
    """Back-tests one scorer. The months must be passed to `update` in chronological order.

    Args:
        classes: The target's classes, which is empty for a numeric target.
        training_metric: Out-of-fold AUC or R² in training, if it is known.
    """

    def __init__(self, classes: list[str], training_metric: float | None) -> None:
        self._class_count = len(classes)
        self._training_metric = training_metric
        self._rate_test = RateCusumTest()

    def update(
        self, y: np.ndarray, predictions: np.ndarray, sample: WeightedSample
    ) -> tuple[dict[DriftTest, Finding], OutcomeMetrics]:
        """Test the labelled samples of the next month. A test that cannot be run has no finding.

        Args:
            y: Class indices or numeric labels, shape [row_count].
            predictions: Shape [row_count, class_count], or [row_count, 1] for a numeric target.
            sample: Weights and clusters of the rows.
        """
        metrics = OutcomeMetrics(len(y))
        if not sample.weights.any():
            return {}, metrics
        findings = {}
        if not self._class_count:
            findings[DriftTest.CALIBRATION], metrics = _check_mean_calibration(y, predictions[:, -1], sample)
        elif self._class_count <= 2:
            findings[DriftTest.CALIBRATION], metrics = self._rate_test.update(y, predictions[:, -1], sample)
        if not self._has_enough_labels(y):
            return findings, metrics

        metric, interval = _bootstrap_metric(y, predictions, sample)
        metrics.metric = metric
        metrics.metric_low = interval.low
        metrics.metric_high = interval.high
        if self._training_metric:
            if not self._class_count:  # a constant bias lowers R², but it is a fault of calibration
                bias = np.average(y - predictions[:, -1], weights=sample.weights)
                metric, interval = _bootstrap_metric(y, predictions + bias, sample)
            findings = {DriftTest.DISCRIMINATION: self._check_metric_drop(metric, interval)} | findings
        return findings, metrics

    def _has_enough_labels(self, y: np.ndarray) -> bool:
        if not self._class_count:
            return bool(np.ptp(y) > 0) and len(y) >= _MIN_CLASS_COUNT
        second_largest_count = np.sort(np.bincount(y, minlength=2))[-2]
        return bool(second_largest_count >= _MIN_CLASS_COUNT)

    def _check_metric_drop(self, metric: float, interval: Interval) -> Finding:
        assert self._training_metric
        drop = self._training_metric - interval.high
        metric_name = "AUC" if self._class_count else "R² without the mean error"
        message = f"{metric_name} is {metric:.3f}, against {self._training_metric:.3f} in training"
        if drop >= _ALERT_METRIC_DROP:
            return Finding(DriftStatus.ALERT, message)
        if drop >= _WATCH_METRIC_DROP:
            return Finding(DriftStatus.WATCH, message)
        return NO_FINDING


def _compute_log_likelihood_ratios(is_class: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    """Return each label's log likelihood ratio under each hypothesis that one class has become more frequent.

    Args:
        is_class: Whether each label is that class, shape [row_count].
        probabilities: Predicted probability of that class, shape [row_count].

    Returns:
        Shape [row_count, hypothesis_count].
    """
    null = probabilities.clip(1e-9, 1 - 1e-9).astype(np.float64)[:, None]
    odds_scaled = null * _ODDS_FACTORS / (1 + null * (_ODDS_FACTORS - 1))
    flipped = null + (1 - null) * _FLIP_RATES
    alternative = np.hstack([odds_scaled, flipped])
    ratios = np.where(is_class[:, None], alternative / null, (1 - alternative) / (1 - null))
    return np.log(np.minimum(ratios, _MAX_SAMPLE_LIKELIHOOD_RATIO))


def _bootstrap_metric(y: np.ndarray, predictions: np.ndarray, sample: WeightedSample) -> tuple[float, Interval]:
    """Return the AUC or R², and its 95% cluster-bootstrap interval."""
    metric = float(compute_primary_metric(y, predictions, sample.weights[:, None])[0])
    indices = subsample_indices(np.arange(len(y)), _MAX_BOOTSTRAP_ROWS)
    weight_chunks = iter_bootstrap_weights(sample.clusters[indices], sample.weights[indices], 0, _RESAMPLE_COUNT)
    resampled = np.concatenate(
        [compute_primary_metric(y[indices], predictions[indices], weights) for weights in weight_chunks]
    )
    # Centre the subsample's interval on the full-sample metric, and shrink it by the ratio of the standard errors.
    low, high = compute_percentile_interval(resampled)
    median = np.nanquantile(resampled.astype(np.float64), 0.5)
    scale = np.sqrt(len(indices) / len(y))
    return metric, Interval(float(metric + (low - median) * scale), float(metric + (high - median) * scale))


def _check_mean_calibration(
    y: np.ndarray, predictions: np.ndarray, sample: WeightedSample
) -> tuple[Finding, OutcomeMetrics]:
    """Test whether a numeric target's mean differs from the mean prediction (paired t-test)."""
    effective_size = sample.compute_effective_size()
    predicted_mean = float(np.average(predictions, weights=sample.weights))
    observed_mean = float(np.average(y, weights=sample.weights))
    metrics = OutcomeMetrics(len(y), predicted=predicted_mean, observed=observed_mean)
    if effective_size < _MIN_CLASS_COUNT or not np.ptp(y):
        return NO_FINDING, metrics

    label_std = float(np.cov(y, aweights=sample.weights)) ** 0.5
    residual_std = float(np.cov(y - predictions, aweights=sample.weights)) ** 0.5
    interval = compute_normal_interval(observed_mean, label_std / effective_size**0.5)
    metrics.observed_low = interval.low
    metrics.observed_high = interval.high
    absolute_error = abs(observed_mean - predicted_mean)
    t_statistic = absolute_error / max(residual_std, 1e-12) * np.sqrt(effective_size)
    p_value = 2 * stdtr(effective_size - 1, -t_statistic)
    relative_error = absolute_error / label_std
    message = f"the mean outcome is {observed_mean:,.4g}, against a mean prediction of {predicted_mean:,.4g}"
    if relative_error >= _ALERT_RELATIVE_ERROR and p_value < _ALERT_P_VALUE:
        return Finding(DriftStatus.ALERT, message), metrics
    if relative_error >= _WATCH_RELATIVE_ERROR and p_value < _WATCH_P_VALUE:
        return Finding(DriftStatus.WATCH, message), metrics
    return NO_FINDING, metrics
