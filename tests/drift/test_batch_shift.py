from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest
from scipy.special import expit

from autorisk.drift.batch_shift import find_reversal_error, find_shifts, warn_if_scores_shifted
from autorisk.drift.fitting import fit_references
from autorisk.drift.measurement import measure_user_features
from autorisk.drift.sampling import WeightedSample
from autorisk.drift.statistics import RAW_VALUES


def draw_probabilities(count, seed):
    return expit(np.random.default_rng(seed).normal(-1.6, 1.4, count))


def measure_baseline(values):
    """Return the measurements of a baseline `pd`, and a sample of equal weights in one month."""
    measurements = measure_user_features({"baseline": {"pd": None}}, {"baseline": values[:, None]})
    count = len(values)
    return measurements, WeightedSample(np.ones(count), np.arange(count), np.full(count, "2024-01", "datetime64[M]"))


def find_error(training_values, values):
    measurements, sample = measure_baseline(values)
    reference = fit_references(*measure_baseline(training_values))["pd"]
    return find_reversal_error(reference, measurements.observations["pd"], sample)


@pytest.mark.parametrize("count", [100, 1000])
@pytest.mark.parametrize(("scale", "offset"), [(1, 1), (100, 100), (1, 0)])
def test_find_reversal_error_detects_reversed_baseline(count, scale, offset):
    training_values = scale * draw_probabilities(2000, 0)
    values = scale * draw_probabilities(count, 1)
    assert find_error(training_values, values) is None
    assert f"{offset} minus its value" in find_error(training_values, offset - values)


@pytest.mark.parametrize("quantile", [0.5, 0.8, 0.9, 0.99])
def test_find_reversal_error_accepts_riskiest_rows(quantile):
    values = draw_probabilities(3000, 1)
    assert find_error(draw_probabilities(2000, 0), values[values > np.quantile(values, quantile)]) is None


def test_find_shifts_tests_latest_month():
    references = fit_references(*measure_baseline(draw_probabilities(2000, 0)))
    values = draw_probabilities(1000, 1)
    values[-150:] = values[-150:] ** 0.4
    measurements, sample = measure_baseline(values)
    assert not find_shifts(references, measurements, sample)
    sample.periods[-150:] += np.timedelta64(1, "M")
    assert find_shifts(references, measurements, sample)["pd"].endswith(" in 2024-02")


def test_find_shifts_counts_zeros_of_sparse_feature():
    is_nonzero = np.arange(1000) % 25 == 0
    references = fit_references(*measure_baseline(1.0 * is_nonzero))
    assert "about 7 for 4% of the samples" in find_shifts(references, *measure_baseline(7.0 * is_nonzero))["pd"]


@pytest.mark.parametrize(
    ("exponent", "trained_on", "is_reported"), [(1, False, False), (3, False, True), (3, True, False)]
)
def test_warn_if_scores_shifted_tests_unseen_rows(caplog, monkeypatch, exponent, trained_on, is_reported):
    reference = fit_references(*measure_baseline(draw_probabilities(2000, 0)))["pd"].histograms[RAW_VALUES]
    scores = draw_probabilities(500, 1) ** exponent
    monkeypatch.setattr(WeightedSample, "from_dataset", lambda _: measure_baseline(scores)[1])
    table = pa.table({"probability": scores, "trained_on": [trained_on] * 500})
    chunks = [table[:200], table[200:]]
    assert list(warn_if_scores_shifted(iter(chunks), reference, SimpleNamespace(samples=scores))) == chunks
    assert ("score distribution has shifted" in caplog.text) == is_reported
