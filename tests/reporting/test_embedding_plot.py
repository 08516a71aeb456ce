from types import SimpleNamespace

import numpy as np
import pytest

from autorisk.reporting.embedding_plot import (
    compute_boundary_polygon,
    compute_linear_auc,
    project_to_3d,
    select_plot_samples,
)
from tests.fixtures.evaluations import make_evaluation, make_predictions, make_random_vectors


def test_select_plot_samples_limits_total_preferring_first_samples():
    vectors = make_random_vectors(9000, width=4)
    predictions = [make_predictions(vectors, "abc", np.arange(start, 9000, 3)) for start in range(3)]
    predictions[2].is_returning[50:] = True
    predictions[2].clusters[50:] = 0
    targets = [SimpleNamespace(name=str(index), predictions=item) for index, item in enumerate(predictions)]
    sample_indices, plot_samples = select_plot_samples(make_evaluation(vectors, targets))
    assert 2500 < len(sample_indices) <= 3000
    assert [plot_sample.has_repeated_users for plot_sample in plot_samples] == [False, False, True]
    assert set(plot_samples[0].sample_indices) <= set(predictions[0].sample_indices[~predictions[0].is_returning])
    assert np.array_equal(plot_samples[1].y, predictions[1].y[plot_samples[1].sample_indices // 3])


def compute_auc(x, is_positive):
    return compute_linear_auc(x, is_positive[:, None], folds=np.arange(len(x)) % 5, weights=np.ones(len(x)))


@pytest.mark.integration
def test_project_to_3d_preserves_only_dominant_structure():
    rng = np.random.default_rng(0)
    is_in_cluster = rng.random(300) < 0.5
    vectors = rng.normal(size=(300, 40))
    vectors[:, :20] += 4 * is_in_cluster[:, None]
    weak_signal = vectors[:, -1] > 0
    points = project_to_3d(vectors)
    assert compute_auc(points, is_in_cluster) > 0.99
    assert compute_auc(vectors, weak_signal) > compute_auc(points, weak_signal) + 0.1


def test_compute_linear_auc_gives_chance_on_wide_noise():
    rng = np.random.default_rng(0)
    assert compute_auc(rng.normal(size=(300, 250)), rng.random(300) < 0.5) < 0.6


def test_compute_boundary_polygon_separates_clusters():
    rng = np.random.default_rng(0)
    is_in_cluster = rng.random(300) < 0.5
    points = rng.normal(size=(300, 3)) + 8 * is_in_cluster[:, None]
    vertices = compute_boundary_polygon(points, is_in_cluster)
    normal = np.cross(vertices[1] - vertices[0], vertices[2] - vertices[0])
    assert np.allclose((vertices - vertices[0]) @ normal, 0, atol=1e-6)
    is_above_plane = (points - vertices[0]) @ normal > 0
    assert np.mean(is_above_plane == is_in_cluster) in (0, 1)
