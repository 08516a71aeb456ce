"""Monthly drift tests against the reference distributions, for `monitor` and for the evaluation report.

Each subject has two kinds of test: whether a histogram has shifted (PSI and G-test), and whether more samples than in
training are out of range (binomial test). A test raises the status only if the effect is both large and significant,
so the noisy PSI of a month with a dozen samples does not.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.special import betainc

from autorisk.clock import MICROSECONDS_PER_DAY
from autorisk.data.dataset import Dataset
from autorisk.data.event_store import StoredSource
from autorisk.drift.histogram import WATCH_P_VALUE, Histogram
from autorisk.drift.measurement import measure_events
from autorisk.drift.reference import ReferenceDistribution, ReferenceRange, References
from autorisk.drift.results import NO_FINDING, SOURCE_LEVEL_FIELD, DriftResult, DriftStatus, DriftTest, Finding
from autorisk.drift.sampling import (
    MAX_MEASURED_SAMPLES,
    WeightedSample,
    get_periods,
    group_by_period,
    subsample_indices,
)
from autorisk.drift.statistics import (
    RAW_VALUES,
    RECENT_WINDOW_MICROSECONDS,
    STATISTIC_SPECS,
    Measurements,
    Observations,
    Statistic,
)
from autorisk.fields.category import CategoryField
from autorisk.fields.tokens import UNKNOWN_TOKEN
from autorisk.utils.ragged import search_sorted_ranges

# The conventional PSI thresholds.
WATCH_PSI = 0.1
ALERT_PSI = 0.25
_ALERT_P_VALUE = 1e-5  # thirty subjects over twelve months make about a thousand tests

# The out-of-range rate must exceed the null rate, which is twice the training rate, by these margins.
_MIN_NULL_RATE = 0.01
_WATCH_MARGIN = 0.03
_ALERT_MARGIN = 0.1

_MIN_OUTAGE_DAYS = 7
_ALERT_OUTAGE_DAYS = 27
_GAP_HISTORY_DAY_COUNT = 60  # the number of recent active days from which a source's normal gap is estimated
_MAX_NEGLIGIBLE_UNKNOWN_RATE = 0.015
_MIN_USERS_WITH_UNKNOWN_VALUE = 5
_EVENT_CHUNK_SIZE = 4_000_000


class _UnknownValueEvents(NamedTuple):
    """The rows of a source in which one categorical field is out of vocabulary."""

    source: StoredSource
    row_indices: np.ndarray


def detect_event_drift(references: References, dataset: Dataset) -> list[DriftResult]:
    """Return a result for each month and each source and field, including sources without events."""
    if not references:
        return []
    sources = {source.fitted.name: source for source in dataset.store.sources}
    active_days = {name: _find_active_days(source) for name, source in sources.items() if source.read_options.has_time}
    unknown_events: dict[str, _UnknownValueEvents] = {}
    for source in sources.values():
        unknown_events |= _find_unknown_value_events(source, references)

    results = []
    for period, indices in group_by_period(get_periods(dataset)).items():
        month = dataset.select(subsample_indices(indices, MAX_MEASURED_SAMPLES))
        cutoff_times = month.samples.as_of
        measurements = measure_events(month, keep_observations=True)
        sample = WeightedSample.from_dataset(month)
        for result in iter_subject_drift(references, measurements, sample, period, len(indices)):
            subject = result.subject
            if subject in sources:
                result.subject = f"{subject}.{SOURCE_LEVEL_FIELD}"
                if subject in active_days and cutoff_times is not None:
                    finding = _check_source_outage(active_days[subject], cutoff_times, references[subject])
                    if finding.status is DriftStatus.ALERT:  # all other findings are consequences of the outage
                        result.clear_findings()
                    result.add_finding(DriftTest.OUTAGE, finding)
            elif subject in unknown_events and cutoff_times is not None:
                finding = _check_new_values(unknown_events[subject], int(cutoff_times.max()))
                result.add_finding(DriftTest.NEW_VALUES, finding)
            results.append(result)
    return results


def iter_subject_drift(
    references: References, measurements: Measurements, sample: WeightedSample, period: str, sample_count: int
) -> Iterator[DriftResult]:
    """Test each measured subject of one month.

    Args:
        references: Reference distributions. A subject without one is skipped.
        measurements: Statistics and observations of the month's measured samples.
        sample: Weights and clusters of the same samples.
        period: Name of the month.
        sample_count: Number of samples in the month, before subsampling.
    """
    for subject, statistics in measurements.statistics.items():
        if subject not in references:
            continue
        reference = references[subject]
        result = DriftResult(period, subject, sample_count)
        for name, range_ in reference.ranges.items():
            if name in statistics:
                result.add_finding(DriftTest.RANGE, _check_out_of_range_rate(range_, name, statistics[name], sample))
        for key, observations in measurements.get_histogram_inputs(subject).items():
            if key in reference.histograms:
                description = "the distribution" if key == RAW_VALUES else STATISTIC_SPECS[Statistic(key)].description
                histogram = reference.histograms[key]
                psi, finding = check_histogram_shift(
                    histogram, observations, sample, description, reference.has_value_churn
                )
                result.psi = max(result.psi, psi)
                result.add_finding(DriftTest.DISTRIBUTION, finding)

        result.missing = _compute_first_mean(
            statistics, sample, Statistic.RECENT_MISSING_RATE, Statistic.MISSING_RATE, Statistic.EMPTY_RATE
        )
        result.unknown = _compute_first_mean(statistics, sample, Statistic.RECENT_UNKNOWN_RATE, Statistic.UNKNOWN_RATE)
        result.volume = _compute_first_mean(statistics, sample, Statistic.RECENT_EVENT_COUNT)
        if _compute_first_mean(statistics, sample, Statistic.RECENCY_DAYS) is not None:
            result.staleness = float(np.nanmedian(statistics[Statistic.RECENCY_DAYS]))
        yield result


def check_histogram_shift(
    reference: Histogram,
    observations: Observations,
    sample: WeightedSample,
    description: str,
    is_shift_expected: bool = False,
) -> tuple[float, Finding]:
    """Test whether `observations` have shifted from `reference`, and return their PSI with the finding.

    Args:
        reference: The training histogram.
        observations: The values to test.
        sample: Weights and clusters of the samples that `observations` index.
        description: The subject of the message, such as "the score distribution".
        is_shift_expected: Limit the status to WATCH.
    """
    psi, p_value = reference.compare(reference.count(observations, sample))
    message = f"{description} has shifted (PSI {psi:.2f})"
    if psi >= ALERT_PSI + reference.max_training_psi and p_value < _ALERT_P_VALUE and not is_shift_expected:
        return psi, Finding(DriftStatus.ALERT, message)
    if psi >= WATCH_PSI and p_value < WATCH_P_VALUE:
        return psi, Finding(DriftStatus.WATCH, message)
    return psi, NO_FINDING


def _compute_first_mean(
    statistics: dict[Statistic, np.ndarray], sample: WeightedSample, *names: Statistic
) -> float | None:
    """Return the weighted mean of the first of `names` that was measured, or None if none was."""
    for name in names:
        if name in statistics:
            return sample.compute_mean(statistics[name])
    return None


def _check_out_of_range_rate(
    range_: ReferenceRange, statistic: Statistic, values: np.ndarray, sample: WeightedSample
) -> Finding:
    """Test whether more non-NaN `values` are outside `range_` than expected (one-sided binomial test)."""
    values = np.where(sample.weights > 0, values, np.nan)
    is_defined = ~np.isnan(values)
    observed_rate = sample.compute_mean(np.where(is_defined, range_.is_outside(values), np.nan))
    training_rate = range_.outside_rate
    null_rate = max(_MIN_NULL_RATE, 2 * training_rate)
    if observed_rate is None or observed_rate <= training_rate or observed_rate < min(null_rate + _WATCH_MARGIN, 1):
        return NO_FINDING
    if null_rate + _ALERT_MARGIN > 1:  # no rate could reach the alert threshold, so test against the training rate
        null_rate = training_rate

    p_value = _compute_binomial_p_value(observed_rate, sample.compute_effective_size(is_defined), null_rate)
    if observed_rate >= null_rate + _ALERT_MARGIN and p_value < _ALERT_P_VALUE:
        return Finding(DriftStatus.ALERT, range_.describe_outliers(statistic, values[sample.weights > 0]))
    if p_value < WATCH_P_VALUE:
        return Finding(DriftStatus.WATCH, range_.describe_outliers(statistic, values[sample.weights > 0]))
    return NO_FINDING


def _compute_binomial_p_value(observed_rate: float, sample_size: float, null_rate: float) -> float:
    """Return the upper tail probability of the binomial distribution. `sample_size` may be fractional."""
    if not observed_rate:
        return 1.0
    return float(betainc(observed_rate * sample_size, (1 - observed_rate) * sample_size + 1, null_rate))


def _find_unknown_value_events(source: StoredSource, references: References) -> dict[str, _UnknownValueEvents]:
    """Return, by subject, the out-of-vocabulary events of each category with a negligible unknown rate in training."""
    events_by_subject = {}
    for field, codes in zip(source.fitted.declared_fields, source.codes, strict=False):
        subject = f"{source.fitted.name}.{field.name}"
        if not (isinstance(field.plugin, CategoryField) and source.read_options.has_time and subject in references):
            continue
        range_ = references[subject].ranges.get(Statistic.RECENT_UNKNOWN_RATE)  # its limit allows for value churn
        if range_ and max(range_.high or 0, 2 * (field.unk_rate or 0)) <= _MAX_NEGLIGIBLE_UNKNOWN_RATE:
            events_by_subject[subject] = _UnknownValueEvents(source, np.flatnonzero(codes.values == UNKNOWN_TOKEN))
    return events_by_subject


def _check_new_values(unknown_events: _UnknownValueEvents, cutoff_time: int) -> Finding:
    """Test the unknown rate of the 30 days before `cutoff_time`.

    The test covers all users of the source, because a month's own samples may be too few to show a new value.
    """
    source = unknown_events.source
    window_start = cutoff_time - RECENT_WINDOW_MICROSECONDS
    times = source.time[unknown_events.row_indices]
    row_indices = unknown_events.row_indices[(window_start <= times) & (times < cutoff_time)]
    user_count = len(np.unique(np.searchsorted(source.offsets, row_indices, "right")))
    if user_count < _MIN_USERS_WITH_UNKNOWN_VALUE:
        return NO_FINDING

    window = np.array([[window_start], [cutoff_time]])
    starts, ends = search_sorted_ranges(source.time, source.offsets[:-1], source.offsets[1:], window)
    event_count = int((ends - starts).sum())
    unknown_rate = len(row_indices) / event_count
    p_value = _compute_binomial_p_value(unknown_rate, event_count, _MAX_NEGLIGIBLE_UNKNOWN_RATE)
    if unknown_rate < _WATCH_MARGIN or p_value >= _ALERT_P_VALUE:
        return NO_FINDING
    return Finding(
        DriftStatus.ALERT,
        f"{unknown_rate:.0%} of all users' events in 30 days have unknown values, against next to none in training",
    )


def _find_active_days(source: StoredSource) -> np.ndarray:
    """Return the days since the epoch on which any user has an event, in ascending order."""
    day_chunks = [
        np.unique(source.time[start : start + _EVENT_CHUNK_SIZE] // MICROSECONDS_PER_DAY)
        for start in range(0, len(source.time), _EVENT_CHUNK_SIZE)
    ]
    return np.unique(np.concatenate([np.zeros(0, np.int64), *day_chunks]))


def _check_source_outage(
    active_days: np.ndarray, cutoff_times: np.ndarray, reference: ReferenceDistribution
) -> Finding:
    """Test whether a source stopped receiving events before the last of `cutoff_times`.

    `active_days` covers all users of the source, because a month's own samples may be too few to show an outage.
    """
    last_visible_day = (cutoff_times.max() - 1) // MICROSECONDS_PER_DAY
    recent_days = active_days[active_days <= last_visible_day][-_GAP_HISTORY_DAY_COUNT:]
    if not len(recent_days):
        return Finding(DriftStatus.ALERT, "has no events")
    gap_days = cutoff_times / MICROSECONDS_PER_DAY - recent_days[-1] - 1
    outage_days = gap_days.max()
    recency = reference.histograms.get(Statistic.RECENCY_DAYS, Histogram(proportions=[1]))
    # Even the most recent events in training may have been old, as with statements that arrive a month late.
    normal_gap_days = max(np.diff(recent_days).max(initial=0), min(recency.bin_edges, default=0))
    if outage_days <= max(_MIN_OUTAGE_DAYS, 1.5 * normal_gap_days):
        return NO_FINDING

    # A table with only these samples' events becomes sparse towards its end, so a short outage must be significant.
    recency_cdf = np.cumsum([0, *recency.proportions[1:]])[np.searchsorted(recency.bin_edges, gap_days)]
    p_value = np.prod(1 - recency_cdf.clip(max=1))
    is_alert = p_value < WATCH_P_VALUE or outage_days >= _ALERT_OUTAGE_DAYS
    message = f"has no new events in the {outage_days:,.0f} days before the last observation date"
    return Finding(DriftStatus.ALERT if is_alert else DriftStatus.WATCH, message)
