"""The hand-made baseline."""

import numpy as np
import pandas as pd

from benchmarks.baselines.hand_made import compute_features


def test_compute_features_point_in_time():
    days = pd.date_range("2020-01-01", periods=6)
    events = pd.DataFrame({"user": 1, "at": days, "type": list("ababab"), "amount": np.arange(6.0)})
    samples = pd.DataFrame({"user": [1, 2], "as_of": days[4]})
    features = {count: compute_features(events[:count], samples, ["type"], ["amount"], [2]) for count in (6, 4, 3)}
    assert np.array_equal(features[6], features[4], equal_nan=True)
    assert not np.array_equal(features[6], features[3], equal_nan=True)
    assert np.isnan(features[6][1]).all()
