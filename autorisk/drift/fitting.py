"""Fit reference distributions on the training samples."""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from autorisk.clock import MIN_TIMESTAMP
from autorisk.config import Config
from autorisk.data.cutoffs import load_samples
from autorisk.data.dataset import Dataset, has_cutoffs
from autorisk.data.event_store import DiskEventStore
from autorisk.data.samples import SampleKeys
from autorisk.data.splits import get_oot_start
from autorisk.drift.histogram import MAX_STORED_VALUE, fit_histogram, round_finite
from autorisk.drift.measurement import measure_events
from autorisk.drift.reference import ReferenceDistribution, ReferenceRange, References
from autorisk.drift.sampling import MAX_MEASURED_SAMPLES, WeightedSample, subsample_indices
from autorisk.drift.statistics import (
    STATISTIC_SPECS,
    Measurements,
    Observations,
    Statistic,
    StatisticSpec,
    StatisticType,
)
from autorisk.fields.tokens import RESERVED_TOKEN_COUNT

_TAIL_PROBABILITY = 0.005  # on each side of the central range
_RATE_MARGIN = 0.35
_MIN_MAGNITUDE_FACTOR = 1.3
_MAX_MAGNITUDE_FACTOR = 2
_COUNT_FACTOR = 3
_MAX_STABLE_CHURN_RATE = 0.2


def fit_event_references(config: Config, store: DiskEventStore) -> References:
    """Fit the reference distribution of each source and field. Held-out samples and events are excluded."""
    dataset = _build_training_dataset(config, store)
    dataset = dataset.select(subsample_indices(np.arange(len(dataset.samples)), MAX_MEASURED_SAMPLES))
    # The vocabulary was fitted on these same users, so new users have a higher unknown rate even without drift.
    marginal_token_rates = {
        f"{source.name}.{field.name}": field.marginal_token_rate
        for source in store.schema
        for field in source.declared_fields
    }
    measurements = measure_events(dataset, keep_observations=True)
    references = fit_references(measurements, WeightedSample.from_dataset(dataset), marginal_token_rates)
    if not has_cutoffs(config) or dataset.samples.timestamp_kind is None:
        # These statistics are relative to a cut-off, and the samples have none of their own.
        for reference in references.values():
            for name in (Statistic.RECENCY_DAYS, Statistic.RECENT_EVENT_COUNT):
                reference.ranges.pop(name, None)
                reference.histograms.pop(name, None)
    return references


def fit_references(
    measurements: Measurements, sample: WeightedSample, marginal_token_rates: Mapping[str, float] | None = None
) -> References:
    """Fit the reference distribution of each measured subject.

    Args:
        measurements: Statistics and observations of the training samples.
        sample: Weights, clusters and months of the same samples.
        marginal_token_rates: By subject, the unknown rate to expect for new users on top of the measured rate.
    """
    marginal_token_rates = marginal_token_rates or {}
    references = {}
    for subject, statistics in measurements.statistics.items():
        observations = measurements.observations.get(subject)
        churn_rate = _compute_churn_rate(observations) if observations and observations.is_categorical else 0.0
        has_value_churn = churn_rate > _MAX_STABLE_CHURN_RATE
        ranges = {}
        for name, values in statistics.items():
            is_unknown_rate = name in (Statistic.UNKNOWN_RATE, Statistic.RECENT_UNKNOWN_RATE)
            if np.isnan(values).all() or (is_unknown_rate and has_value_churn):
                continue
            expected_increase = churn_rate + marginal_token_rates.get(subject, 0) if is_unknown_rate else 0
            ranges[name] = _fit_range(STATISTIC_SPECS[name], values, sample, expected_increase)
        histograms = {
            name: fit_histogram(histogram_input, sample)
            for name, histogram_input in measurements.get_histogram_inputs(subject).items()
        }
        references[subject] = ReferenceDistribution(ranges, histograms, has_value_churn)
    return references


def _build_training_dataset(config: Config, store: DiskEventStore) -> Dataset:
    """Return the training samples or, if every sample is held out, one sample for each training user."""
    samples = load_samples(config, store) if config.samples else SampleKeys(store.user_ids)
    oot_start = get_oot_start(config, store.timestamp_kinds, samples)
    training_mask = ~samples.get_held_out_mask(oot_start)
    if not training_mask.any():
        samples = SampleKeys(store.user_ids)
        training_mask = store.training_event_counts.sum(axis=1) > 0
    if samples.as_of is None and oot_start is not None:
        # This cut-off only hides the held-out events, so `timestamp_kind` stays None.
        samples = replace(samples, as_of=np.full(len(samples), oot_start))
    return Dataset(config, store, samples).select(np.flatnonzero(training_mask))


def _fit_range(
    spec: StatisticSpec, column: np.ndarray, sample: WeightedSample, expected_increase: float
) -> ReferenceRange:
    """Fit the range of one statistic. `expected_increase` is added to the mean of a rate."""
    is_defined = ~np.isnan(column)
    values = column[is_defined]
    weights = sample.weights[is_defined] + 1e-12
    central_low = np.quantile(values, _TAIL_PROBABILITY, method="lower")
    central_high = np.quantile(values, 1 - _TAIL_PROBABILITY, method="higher")
    if spec.is_rate:
        center = np.average(values, weights=weights)
        expected_rate = min(1.0, center + expected_increase)
        low = expected_rate - _RATE_MARGIN
        high = min(expected_rate + _RATE_MARGIN, (1 + expected_rate) / 2)
        if spec.type is StatisticType.RECENT_RATE:
            high = min(high, 2 * expected_rate + 0.01)
    else:
        center = np.median(values)
        factor: float = _COUNT_FACTOR
        if spec.type is StatisticType.MAGNITUDE:  # with little dispersion, a small factor is already anomalous
            dispersion = np.sqrt(central_high) / np.sqrt(central_low)
            factor = np.clip(dispersion, _MIN_MAGNITUDE_FACTOR, _MAX_MAGNITUDE_FACTOR)
        low = central_low / factor
        high = min(central_high, MAX_STORED_VALUE) * factor

    _, value_counts = np.unique(values, return_counts=True)
    range_ = ReferenceRange(
        low=round_finite(low, 2) if spec.low_flag else None,
        high=round_finite(high, 2) if spec.high_flag else None,
        outside_rate=0,
        center=round_finite(center, 2),
        upper_quartile=round_finite(np.quantile(values, 0.75), 2),
        central_range=(round_finite(central_low, 2), round_finite(central_high, 2)),
        mode_rate=round_finite(value_counts.max() / len(values), 2),
        upper_bound=10.0 ** math.ceil(math.log10(min(values.max(), MAX_STORED_VALUE) or 1)),
    )
    outside_rate = np.average(range_.is_outside(values), weights=weights)
    effective_size = sample.compute_effective_size(is_defined)
    # Add-one smoothing: the next sample may be the first one outside the range.
    smoothed_rate = (outside_rate * effective_size + 1) / (effective_size + 1)
    return replace(range_, outside_rate=round_finite(smoothed_rate, 3))


def _compute_churn_rate(observations: Observations) -> float:
    """Return the fraction of the tokens in the last quartile of time that never occur before it.

    One campaign may fill that entire quartile, so an earlier split time is used if most tokens after it are new.
    """
    times = observations.times
    if not len(times) or times.max() == MIN_TIMESTAMP:
        return 0.0
    new_token_rates = []
    for split_time in np.quantile(times, [0.75, 0.5, 0.25, 0.1], method="lower"):
        tokens_before = observations.values[times <= split_time]
        tokens_after = observations.values[times > split_time]
        is_new = ~np.isin(tokens_after, tokens_before, kind="table") & (tokens_after >= RESERVED_TOKEN_COUNT)
        new_token_rates.append(float(is_new.mean()) if len(tokens_after) else 0.0)
    max_rate = max(new_token_rates)
    return max_rate if max_rate > 0.5 else new_token_rates[0]
