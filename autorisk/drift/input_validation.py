"""Input validation: reject a batch that differs grossly from training, and flag single rows that are out of range.

A valid batch may differ from training by selection, as when it holds only the riskiest decile. Selection can make an
out-of-range value ten times as frequent, so a batch is rejected only for a significant excess over that rate.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
from scipy.special import bdtrc

from autorisk.clock import MAX_TIMESTAMP, MICROSECONDS_PER_DAY, MIN_TIMESTAMP
from autorisk.data.dataset import Dataset
from autorisk.drift.batch_shift import find_reversal_error, find_shifts, log_shifts
from autorisk.drift.measurement import get_last_event_times, measure_events, measure_user_features
from autorisk.drift.reference import ReferenceRange, References
from autorisk.drift.sampling import WeightedSample, subsample_indices
from autorisk.drift.statistics import STATISTIC_SPECS, Measurements, Statistic, StatisticType
from autorisk.errors import InputError
from autorisk.features.user_features import UserFeatureSpecs

MAX_VALIDATED_USERS = 1000  # a larger batch is subsampled
FLAG_SEPARATOR = "; "
_REJECTION_P_VALUE = 1e-6
_MAX_SELECTION_FACTOR = 10  # by which a selection of rows may multiply an out-of-range rate
_RARE_RATE = 0.05  # a row is flagged only for a condition with a lower rate in training
_REJECTION_MARGIN = 0.2  # fraction of the samples, on top of what selection explains
_UPPER_BOUND_FACTOR = 10
_MIN_SAMPLES_FOR_MAGNITUDE_TEST = 30  # the riskiest dozen may all be extreme
_MIN_UNIT_CHANGE_FACTOR = 1.5  # a smaller change of the median is left to monitoring
_MIN_STALE_DAYS = 7
_MIN_LINKED_USER_RATIO = 0.02  # of the number of users that training predicts for a source
_MAX_REPORTED_ERRORS = 3


@dataclass
class BatchSummary:
    """Everything that validation needs from a batch. Its size is bounded, and the summaries of shards can be merged.

    Attributes:
        events: Statistics and values of the sources and fields, for one sample of each subsampled user.
        features: Statistics and values of the user features, for the same samples.
        cutoff_times: `as_of` of the same samples.
        weights: Their sample weights.
        periods: Their months, as in `WeightedSample`.
        last_event_times: Timestamp of each source's last event, shape [source_count].
        linked_user_counts: Number of each source's users who also occur in the samples or in another source.
    """

    events: Measurements
    features: Measurements
    cutoff_times: np.ndarray
    weights: np.ndarray
    periods: np.ndarray
    last_event_times: np.ndarray
    linked_user_counts: np.ndarray

    @classmethod
    def merge(cls, shards: Sequence[Self]) -> Self:
        """Merge the summaries of shards with disjoint users."""
        nonempty_shards = [shard for shard in shards if len(shard.cutoff_times)] or shards[:1]
        return cls(
            events=Measurements.concatenate([shard.events for shard in nonempty_shards]),
            features=Measurements.concatenate([shard.features for shard in nonempty_shards]),
            cutoff_times=np.concatenate([shard.cutoff_times for shard in shards]),
            weights=np.concatenate([shard.weights for shard in shards]),
            periods=np.concatenate([shard.periods for shard in shards]),
            last_event_times=np.max([shard.last_event_times for shard in shards], axis=0),
            linked_user_counts=np.sum([shard.linked_user_counts for shard in shards], axis=0),
        )


class _MeasuredStatistic(NamedTuple):
    """The per-sample values of one statistic of one subject, with its reference range."""

    subject: str
    name: Statistic
    range: ReferenceRange
    values: np.ndarray


class InputValidator:
    """Compares inputs with the reference distributions of a model and, optionally, of a scorer.

    In all methods, `user_features` has the encoded matrix of each role in `user_columns`, with a row for each sample.

    Args:
        source_names: The model's sources, in the order of its schema.
        event_references: Reference distributions of the sources and fields. If empty, events are not validated.
        feature_references: Reference distributions of the user features.
        user_columns: Encoding of the user features that the scorer reads.
    """

    def __init__(
        self,
        source_names: Sequence[str],
        event_references: References,
        feature_references: References | None = None,
        user_columns: UserFeatureSpecs | None = None,
    ) -> None:
        self._source_names = source_names
        self._event_references = event_references
        self._feature_references = feature_references or {}
        self._user_columns = user_columns or {}

    def validate_batch(self, dataset: Dataset, user_features: dict[str, np.ndarray]) -> None:
        """Raise `InputError` if the batch differs grossly from training, and log a warning if it has shifted."""
        if len(dataset.samples) == 1:
            self.validate_request(user_features)
        else:
            self.validate_summary(self.summarize_batch(dataset, user_features))

    def summarize_batch(
        self, dataset: Dataset, user_features: dict[str, np.ndarray], max_user_count: int = MAX_VALIDATED_USERS
    ) -> BatchSummary:
        """Measure up to `max_user_count` users, with one sample each because a user's samples share events."""
        candidates = subsample_indices(np.arange(len(dataset.samples)), max_user_count)
        candidates = np.random.default_rng(0).permutation(candidates)
        _, first_positions = np.unique(dataset.samples.select(candidates).factorize_users(), return_index=True)
        indices = np.sort(candidates[first_positions])
        subset = dataset.select(indices)
        events = Measurements()
        features = Measurements()
        sample = WeightedSample(np.zeros(0), indices, np.zeros(0, "datetime64[M]"))
        if len(indices):
            sample = WeightedSample.from_dataset(subset)
            events = self._measure_events(subset, keep_observations=True)
            features = self._measure_features({role: user_features[role][indices] for role in self._user_columns})

        has_events = np.array([np.diff(source.offsets) > 0 for source in dataset.store.sources])
        has_sample = np.zeros(len(dataset.store.user_ids), bool)
        has_sample[dataset.user_indices[dataset.user_indices >= 0]] = True
        is_linked = has_sample | (has_events.sum(axis=0) > 1)
        return BatchSummary(
            events=events,
            features=features,
            cutoff_times=subset.samples.cutoff_times,
            weights=sample.weights,
            periods=sample.periods,
            last_event_times=np.array(list(get_last_event_times(dataset.store).values())),
            linked_user_counts=(has_events & is_linked).sum(axis=1),
        )

    def validate_summary(self, summary: BatchSummary) -> None:
        """Raise `InputError` if the summarised batch differs grossly from training, and warn if it has shifted."""
        sample = WeightedSample(summary.weights, np.arange(len(summary.weights)), summary.periods)
        errors = self._find_source_errors(summary) | self._find_reversal_errors(summary.features, sample)
        for statistic in self._match_all_ranges(summary.events, summary.features):
            if statistic.subject not in errors and (message := _find_batch_error(statistic)):
                errors[statistic.subject] = message
        _raise_if_any(errors | self._find_scale_errors(summary.features))
        event_shifts = find_shifts(self._event_references, summary.events, sample)
        log_shifts(event_shifts | find_shifts(self._feature_references, summary.features, sample))

    def validate_request(self, user_features: dict[str, np.ndarray]) -> None:
        """Raise `InputError` if a feature is on a different scale. A single row supports no other test."""
        _raise_if_any(self._find_scale_errors(self._measure_features(user_features)))

    def compute_flags(self, dataset: Dataset, user_features: dict[str, np.ndarray]) -> pa.Array:
        """Return each sample's flags, such as `sms: stale`, joined by `FLAG_SEPARATOR`. Null without references."""
        sample_count = len(dataset.samples)
        if not self._event_references and not self._feature_references:
            return pa.nulls(sample_count, pa.string())
        statistics = self._match_all_ranges(self._measure_events(dataset), self._measure_features(user_features))
        mask_by_flag: dict[str, np.ndarray] = {}
        for flag, mask in _iter_flag_masks(statistics):
            mask_by_flag[flag] = mask_by_flag.get(flag, False) | mask
        if not mask_by_flag or sample_count == 1:
            return pa.repeat(FLAG_SEPARATOR.join(mask_by_flag), sample_count)

        # Build the string once for each distinct combination of flags.
        masks = np.column_stack(list(mask_by_flag.values()))
        flags = np.array(list(mask_by_flag))
        _, first_rows, inverse = np.unique(np.packbits(masks, axis=1), axis=0, return_index=True, return_inverse=True)
        combinations = pa.array([FLAG_SEPARATOR.join(flags[masks[row]]) for row in first_rows], pa.string())
        return combinations.take(inverse.ravel())

    def _measure_events(self, dataset: Dataset, keep_observations: bool = False) -> Measurements:
        return measure_events(dataset, keep_observations) if self._event_references else Measurements()

    def _measure_features(self, user_features: dict[str, np.ndarray]) -> Measurements:
        if not self._feature_references or not user_features:
            return Measurements()
        return measure_user_features(self._user_columns, user_features)

    def _match_all_ranges(self, events: Measurements, features: Measurements) -> list[_MeasuredStatistic]:
        return _match_ranges(self._event_references, events) + _match_ranges(self._feature_references, features)

    def _find_source_errors(self, summary: BatchSummary) -> dict[str, str]:
        """Test each source's entire table, which does not depend on the selection of samples."""
        errors: dict[str, str] = {}
        if not self._event_references:
            return errors
        for name, last_event_time, linked_user_count in zip(
            self._source_names, summary.last_event_times, summary.linked_user_counts, strict=True
        ):
            ranges = self._event_references[name].ranges
            staleness_error = _find_staleness_error(
                ranges.get(Statistic.RECENCY_DAYS), last_event_time, summary.cutoff_times
            )
            coverage_error = _find_coverage_error(
                ranges.get(Statistic.EMPTY_RATE), linked_user_count, len(summary.cutoff_times)
            )
            if message := staleness_error or coverage_error:
                errors[name] = message
        return errors

    def _find_reversal_errors(self, features: Measurements, sample: WeightedSample) -> dict[str, str]:
        """Find a baseline whose direction is the opposite of that in training."""
        return {
            name: message
            for name in self._user_columns.get("baseline", ())
            if name in features.observations
            and name in self._feature_references
            and (message := find_reversal_error(self._feature_references[name], features.observations[name], sample))
        }

    def _find_scale_errors(self, features: Measurements) -> dict[str, str]:
        """Find the features with a majority of values far above the training maximum, however small the batch."""
        errors = {}
        for subject, name, range_, values in _match_ranges(self._feature_references, features):
            if name is not Statistic.MAGNITUDE:
                continue
            if (values > _UPPER_BOUND_FACTOR * range_.upper_bound).sum() > len(values) / 2:
                median = np.nanmedian(values)
                errors[subject] = f"is {median:,.12g}, and no value in training was over {range_.upper_bound:,.12g}"
        return errors


def _match_ranges(references: References, measurements: Measurements) -> list[_MeasuredStatistic]:
    """Pair each measured statistic with its reference range, and skip those without one."""
    return [
        _MeasuredStatistic(subject, name, range_, statistics[name])
        for subject, statistics in measurements.statistics.items()
        if subject in references
        for name, range_ in references[subject].ranges.items()
        if name in statistics
    ]


def _iter_flag_masks(statistics: list[_MeasuredStatistic]) -> Iterator[tuple[str, np.ndarray]]:
    """Yield each flag that any sample raises, with a mask of those samples. A flag may be yielded more than once."""
    statistics = [statistic for statistic in statistics if statistic.range.outside_rate < _RARE_RATE]
    if not statistics:
        return
    # A limit of None becomes NaN, with which every comparison is false.
    highs = np.array([statistic.range.high for statistic in statistics], float)
    lows = np.array([statistic.range.low for statistic in statistics], float)
    values = np.array([statistic.values for statistic in statistics])
    is_outside = np.stack([values > highs[:, None], values < lows[:, None]], axis=1)  # [statistic, side, sample]
    for index, is_low in np.argwhere(is_outside.any(axis=2)).tolist():
        statistic = statistics[index]
        spec = STATISTIC_SPECS[statistic.name]
        yield f"{statistic.subject}: {spec.low_flag if is_low else spec.high_flag}", is_outside[index, is_low]


def _find_coverage_error(empty_range: ReferenceRange | None, linked_user_count: int, user_count: int) -> str | None:
    """Return a message if almost none of a source's user ids occur in the other tables."""
    # A source that few users have, such as coupons, may validly have nobody from the riskiest decile.
    if empty_range is None or 1 - empty_range.center <= _REJECTION_MARGIN:
        return None
    is_unlinked = linked_user_count <= _MIN_LINKED_USER_RATIO * (1 - empty_range.outside_rate) * user_count
    if not is_unlinked or empty_range.outside_rate**user_count >= _REJECTION_P_VALUE:
        return None
    return (
        f"has events of {linked_user_count} of the samples' {user_count:,} users checked, and "
        f"{1 - empty_range.center:.0%} of the samples had events in training"
    )


def _find_staleness_error(
    recency_range: ReferenceRange | None, last_event_time: int, cutoff_times: np.ndarray
) -> str | None:
    """Return a message if a source's last event is long before many of `cutoff_times`."""
    if recency_range is None or last_event_time == MIN_TIMESTAMP:
        return None
    lag_days = (cutoff_times[cutoff_times != MAX_TIMESTAMP] - last_event_time) / MICROSECONDS_PER_DAY
    stale_lag_days = lag_days[lag_days > max(_MIN_STALE_DAYS, 2 * recency_range.upper_quartile)]
    p_value = 0.25 ** len(stale_lag_days)  # each of these lags is above the upper quartile of training
    if len(stale_lag_days) <= _REJECTION_MARGIN * len(cutoff_times) or p_value >= _REJECTION_P_VALUE:
        return None
    return (
        f"is stale: its newest event is {stale_lag_days.max():,.0f} days before the last observation date, "
        f"against {recency_range.center:g} for a typical sample in training"
    )


def _find_batch_error(statistic: _MeasuredStatistic) -> str | None:
    """Return a message if the batch's values of one statistic differ grossly from training."""
    range_ = statistic.range
    values = statistic.values[~np.isnan(statistic.values)]
    if _has_excess_outliers(statistic.name, range_, values):
        return range_.describe_outliers(statistic.name, statistic.values)
    if statistic.name is not Statistic.MAGNITUDE or len(values) < _MIN_SAMPLES_FOR_MAGNITUDE_TEST:
        return None

    median = float(np.median(values))
    if range_.mode_rate < _RARE_RATE and np.allclose(values, median, rtol=1e-9, atol=0):  # filled with a default
        return (
            f"is {median:,.6g} for all {len(values):,} users checked, "
            f"and varied around {range_.center:,.12g} in training"
        )
    central_low, central_high = range_.central_range
    min_median = min(central_low, range_.center / _MIN_UNIT_CHANGE_FACTOR)
    max_median = max(central_high, range_.center * _MIN_UNIT_CHANGE_FACTOR)
    if min_median <= median <= max_median:
        return None
    return f"the typical size is about {median:,.4g}, against {range_.center:,.12g} in training"


def _has_excess_outliers(name: Statistic, range_: ReferenceRange, values: np.ndarray) -> bool:
    """Test whether more `values` are out of range than selection can explain (one-sided binomial test)."""
    spec = STATISTIC_SPECS[name]
    outlier_count = int(range_.is_outside(values).sum())
    if not outlier_count:
        return False
    null_rate = max(_RARE_RATE, _MAX_SELECTION_FACTOR * range_.outside_rate)
    # A column that is entirely missing or unknown is broken, even if that is frequent among single rows. An empty
    # source is tested on its entire table instead, because the riskiest users may be those without events.
    is_saturated = spec.is_rate and name is not Statistic.EMPTY_RATE and (values == 1).all()
    if is_saturated and min(null_rate, max(0.5, range_.outside_rate)) ** outlier_count < _REJECTION_P_VALUE:
        return True
    if spec.type is StatisticType.RECENT_RATE or outlier_count < (null_rate + _REJECTION_MARGIN) * len(values):
        return False
    return bool(bdtrc(outlier_count - 1, len(values), null_rate) < _REJECTION_P_VALUE)


def _raise_if_any(errors: dict[str, str]) -> None:
    """Raise one `InputError` for the messages in `errors`, which are keyed by subject."""
    if not errors:
        return
    sentences = [f"{subject}: {message}" for subject, message in errors.items()][:_MAX_REPORTED_ERRORS]
    if len(errors) > _MAX_REPORTED_ERRORS:
        sentences.append(f"{len(errors) - _MAX_REPORTED_ERRORS} more inputs differ from training")
    sentences.append("Check the data, or pass --allow-drift to use it as it is")
    raise InputError(". ".join(sentences))
