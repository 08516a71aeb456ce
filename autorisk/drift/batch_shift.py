"""Apply the distribution tests of `monitor` to one batch that is being scored or embedded.

A shift is a warning, because a valid batch may differ from training by selection. A reversed baseline is an error.
"""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np
import pyarrow as pa

from autorisk.data.dataset import Dataset
from autorisk.drift.detection import ALERT_PSI, check_histogram_shift, iter_subject_drift
from autorisk.drift.histogram import WATCH_P_VALUE, Histogram
from autorisk.drift.reference import ReferenceDistribution, References
from autorisk.drift.results import DriftStatus
from autorisk.drift.sampling import WeightedSample, group_by_period
from autorisk.drift.statistics import RAW_VALUES, Measurements, Observations, Statistic

_MAX_REPORTED_SHIFTS = 3
_MIN_REVERSAL_PSI_RATIO = 5  # by which reversing a baseline must reduce its PSI

logger = logging.getLogger(__name__)


def find_shifts(references: References, measurements: Measurements, sample: WeightedSample) -> dict[str, str]:
    """Return the message of each subject that has an alert in the whole batch or in its latest month."""
    if not references:
        return {}
    shifts: dict[str, str] = {}
    for suffix, subset in _iter_tested_subsets(sample):
        for result in iter_subject_drift(references, measurements, subset, "", len(sample.weights)):
            if result.status is DriftStatus.ALERT:
                shifts.setdefault(result.subject, result.finding + suffix)
    return shifts


def log_shifts(shifts: Mapping[str, str]) -> None:
    """Log one warning for the messages in `shifts`, which are keyed by subject."""
    if not shifts:
        return
    sentences = [f"{subject}: {message}" for subject, message in shifts.items()][:_MAX_REPORTED_SHIFTS]
    if len(shifts) > _MAX_REPORTED_SHIFTS:
        sentences.append(f"{len(shifts) - _MAX_REPORTED_SHIFTS} more inputs have shifted")
    logger.warning(
        "warning: this batch differs from training. %s. Unless the rows were selected that way, run `autorisk monitor`",
        ". ".join(sentences),
    )


def warn_if_scores_shifted(
    tables: Iterator[pa.Table], reference: Histogram | None, dataset: Dataset
) -> Iterator[pa.Table]:
    """Yield `tables` unchanged, and then log a warning if the scores of the unseen samples have shifted.

    Args:
        tables: Chunks of the output of `score`, in the order of the samples of `dataset`.
        reference: The histogram of the out-of-fold training scores, if the scorer has one.
        dataset: The scored samples.
    """
    score_chunks = []
    unseen_chunks = []
    for table in tables:
        names = [name for name in table.column_names if name.startswith(("probability", "prediction"))]
        score_chunks.append(np.max([table[name].to_numpy() for name in names], axis=0))
        unseen_chunks.append(~table["trained_on"].fill_null(True).to_numpy())
        yield table
    if reference is None or not len(dataset.samples):
        return
    scores = Observations.from_column(np.concatenate(score_chunks).astype(np.float64))
    sample = WeightedSample.from_dataset(dataset)
    sample = replace(sample, weights=sample.weights * np.concatenate(unseen_chunks))
    for suffix, subset in _iter_tested_subsets(sample):
        _, finding = check_histogram_shift(reference, scores, subset, "the score distribution")
        if finding.status is DriftStatus.ALERT:
            log_shifts({"score": finding.message + suffix})
            return


def find_reversal_error(
    reference: ReferenceDistribution, observations: Observations, sample: WeightedSample
) -> str | None:
    """Return a message if a baseline has shifted, and `offset - value` restores its training distribution.

    The offsets tried are those of a negated logit (0), a complementary probability or percentage (the training upper
    bound), and a reversed scale (the sum of its ends). A selection of high-risk rows lacks one tail of the training
    distribution, so no offset restores it.
    """
    histogram = reference.histograms.get(RAW_VALUES)
    magnitude = reference.ranges.get(Statistic.MAGNITUDE)
    if histogram is None or magnitude is None or observations.is_categorical:
        return None
    psi, finding = check_histogram_shift(histogram, observations, sample, "")
    if finding.status is not DriftStatus.ALERT:
        return None
    for offset in (0, magnitude.upper_bound, sum(magnitude.central_range)):
        reversed_values = (offset - observations.values).astype(np.float32).astype(np.float64)
        shift = histogram.compare(histogram.count(observations._replace(values=reversed_values), sample))
        is_restored = shift.psi < ALERT_PSI or shift.p_value >= WATCH_P_VALUE
        if is_restored and _MIN_REVERSAL_PSI_RATIO * shift.psi < psi:
            return (
                f"is reversed: its PSI against training is {psi:.2f}, and that of {offset:g} minus its value is "
                f"{shift.psi:.2f}"
            )
    return None


def _iter_tested_subsets(sample: WeightedSample) -> Iterator[tuple[str, WeightedSample]]:
    """Yield a message suffix and the weights of the whole batch and, if it spans several months, of the latest."""
    yield "", sample
    *earlier_months, (period, indices) = group_by_period(sample.periods).items()
    if earlier_months:
        weights = np.zeros_like(sample.weights)
        weights[indices] = sample.weights[indices]
        yield f" in {period}", replace(sample, weights=weights)
