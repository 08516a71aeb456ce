import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from autorisk.reporting.segments import build_segmentations, segment_by_period
from tests.fixtures.evaluations import make_predictions, make_random_vectors


def test_build_segmentations_computes_weighted_auc_except_for_single_class_month():
    weights = np.arange(1.0, 201)
    predictions = make_predictions(make_random_vectors(200), weights=weights)
    as_of = np.full(200, np.datetime64("2024-01-15", "us"))
    as_of[np.flatnonzero(predictions.y == 0)[:30]] = "2024-02-15"
    by_month, *_ = build_segmentations(predictions, as_of, event_counts=np.ones(200, int))
    is_january = as_of < np.datetime64("2024-02")
    expected_auc = roc_auc_score(
        predictions.y[is_january], predictions.reference[is_january, 1], sample_weight=weights[is_january]
    )
    assert by_month["names"] == ["2024-01", "2024-02"]
    assert by_month["row_counts"] == [170, 30]
    assert by_month["metrics"]["baseline"] == [pytest.approx(expected_auc), None]


@pytest.mark.parametrize(
    ("day_count", "minority_count", "expected_last_periods"),
    [(360, 180, {}), (360, 18, {"By quarter": "2024 Q4"}), (1080, 54, {"By year": "2026"})],
)
def test_segment_by_period_adds_longer_periods_for_sparse_months(day_count, minority_count, expected_last_periods):
    as_of = np.datetime64("2024-01-01") + np.arange(day_count).astype("timedelta64[D]")
    segmentations = segment_by_period(as_of, minority_count)
    for segmentation in segmentations.values():
        assert (sum(segmentation.values()) == 1).all()
    assert len(segmentations.pop("By month")) == day_count // 30
    assert {title: list(segmentation)[-1] for title, segmentation in segmentations.items()} == expected_last_periods
