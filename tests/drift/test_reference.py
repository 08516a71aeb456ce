import json

import numpy as np
import pytest

from autorisk import InputError
from autorisk.drift.fitting import fit_references
from autorisk.drift.histogram import Histogram
from autorisk.drift.reference import ReferenceRange, load_references, save_references
from autorisk.drift.sampling import WeightedSample
from autorisk.drift.statistics import Measurements, Observations, Statistic


def test_save_references_round_trip(tmp_path):
    values = np.random.default_rng(0).lognormal(size=100)
    statistics = {Statistic.MAGNITUDE: values, Statistic.MISSING_RATE: np.zeros(100)}
    measurements = Measurements({"income": statistics}, {"income": Observations.from_column(values)})
    sample = WeightedSample(np.ones(100), np.arange(100), np.full(100, "NaT", "datetime64[M]"))
    references = fit_references(measurements, sample)
    save_references(tmp_path, references)
    assert load_references(tmp_path, format_version=3) == references


def test_load_references_migrates_format_2(tmp_path):
    limits = {"low": None, "high": 9, "outside": 0.01, "typical": 2, "upper_quartile": 3}
    limits |= {"bulk": [1, 4], "commonest": 0.1, "ceiling": 10}
    histogram = {"edges": [2], "tokens": [], "shares": [0, 0.5, 0.5], "samples": 80, "usual_shift": 0.2}
    content = {"sms": {"ranges": {"silence": limits}, "histograms": {"silence": histogram}, "turns_over": True}}
    (tmp_path / "profile.json").write_text(json.dumps(content))
    reference = load_references(tmp_path, format_version=2)["sms"]
    assert reference.ranges == {Statistic.RECENCY_DAYS: ReferenceRange(None, 9, 0.01, 2, 3, (1, 4), 0.1, 10)}
    assert reference.histograms == {Statistic.RECENCY_DAYS: Histogram([2], [], [0, 0.5, 0.5], 80, 0.2)}
    assert reference.has_value_churn


def test_load_references_without_file(tmp_path):
    assert load_references(tmp_path, format_version=1) == {}


def test_load_references_rejects_malformed_file(tmp_path):
    (tmp_path / "profile.json").write_text('{"sms": {"ranges": []}}')
    with pytest.raises(InputError, match=r"profile\.json: is not a valid profile"):
        load_references(tmp_path, format_version=3)
