"""The 3-D plot of the embeddings, with a linear decision boundary and the AUC that the projection loses."""

import os
import subprocess
import sys
from importlib.util import find_spec
from itertools import combinations, product
from typing import Any, NamedTuple

import numpy as np
from sklearn.linear_model import RidgeCV
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler

from autorisk.estimators.cross_validation import assign_folds
from autorisk.evaluation.predictions import TargetPredictions
from autorisk.evaluation.results import Evaluation
from autorisk.reporting.rankings import find_charted_classes
from autorisk.utils.temporary_directory import create_temporary_directory

_MIN_POINTS = 20
_MAX_POINTS_PER_TARGET = 2000
_MAX_TOTAL_POINTS = 3000
_MIN_FIRST_SAMPLES = 100
_FOLD_COUNT = 5
_UMAP_MODULE = "autorisk.reporting.umap_process"


class PlotSample(NamedTuple):
    """The test rows of one target that are plotted. A numeric target is split at its median into two classes."""

    sample_indices: np.ndarray
    y: np.ndarray
    weights: np.ndarray
    classes: list[str]
    has_repeated_users: bool


def build_embedding_plots(evaluation: Evaluation) -> dict[str, Any]:
    """Return `plots`, one for each target, or an `unavailable_reason`."""
    if not find_spec("umap"):
        hint = 'Run `pip install ".[report]"` in a clone of autorisk and evaluate again.'
        return {"unavailable_reason": f"This plot needs umap-learn. {hint}", "plots": []}
    sample_indices, plot_samples = select_plot_samples(evaluation)
    vectors = evaluation.vectors[sample_indices]
    if len(np.unique(vectors, axis=0)) < _MIN_POINTS:
        return {"unavailable_reason": f"This plot needs {_MIN_POINTS} judged rows with different vectors.", "plots": []}
    points = project_to_3d(vectors)
    plots = []
    for target, plot_sample in zip(evaluation.targets, plot_samples, strict=True):
        positions = np.searchsorted(sample_indices, plot_sample.sample_indices)
        plots.append({"target": target.name} | _build_plot(plot_sample, vectors[positions], points[positions]))
    return {"unavailable_reason": None, "plots": plots}


def project_to_3d(vectors: np.ndarray) -> np.ndarray:
    """Return the UMAP layout of `vectors`, shape [row_count, 3]. Equal vectors get the same point.

    Importing umap JIT-compiles its kernels and those of pynndescent, which takes most of a minute in a new
    environment. With exact neighbors precomputed, a few thousand points take far less in plain Python. The variable
    that disables the JIT applies to an entire process, so UMAP runs in a subprocess.
    """
    unique_vectors, inverse_indices = np.unique(vectors, axis=0, return_inverse=True)
    with create_temporary_directory() as directory:
        path = directory / "points.npy"
        np.save(path, unique_vectors)
        command = [sys.executable, "-P", "-W", "ignore", "-m", _UMAP_MODULE, str(path)]
        subprocess.run(command, env=os.environ | {"NUMBA_DISABLE_JIT": "1"}, check=True)
        return np.load(path)[inverse_indices.ravel()].astype(np.float64)


def select_plot_samples(evaluation: Evaluation) -> tuple[np.ndarray, list[PlotSample]]:
    """Subsample the test rows of all targets by one random priority, so that one projection serves all targets.

    Returns:
        The sorted union of the sample indices, and the rows of each target.
    """
    priorities = np.random.default_rng(0).permutation(len(evaluation.vectors))
    max_points = _MAX_POINTS_PER_TARGET
    while True:
        plot_samples = [_sample_target(target.predictions, priorities, max_points) for target in evaluation.targets]
        sample_indices = np.unique(np.concatenate([plot_sample.sample_indices for plot_sample in plot_samples]))
        if len(sample_indices) <= _MAX_TOTAL_POINTS:
            return sample_indices, plot_samples
        max_points = max_points * 9 // 10


def compute_linear_auc(x: np.ndarray, membership: np.ndarray, folds: np.ndarray, weights: np.ndarray) -> float:
    """Return the cross-validated AUC of a ridge classifier, averaged over folds and classes.

    Args:
        x: Features, shape [row_count, width].
        membership: Boolean one-vs-rest labels, shape [row_count, class_count].
        folds: Fold of each row, from 0 to 4.
        weights: Sample weights for the AUC, shape [row_count].
    """
    aucs = []
    for fold in range(_FOLD_COUNT):
        is_test = folds == fold
        scores = _fit_ridge(x[~is_test], membership[~is_test]).predict(x[is_test]).reshape(is_test.sum(), -1)
        for is_positive, class_scores in zip(membership[is_test].T, scores.T, strict=True):
            aucs.append(roc_auc_score(is_positive, class_scores, sample_weight=weights[is_test]))
    return float(np.mean(aucs))


def compute_boundary_polygon(points: np.ndarray, is_positive: np.ndarray) -> np.ndarray:
    """Intersect a ridge classifier's decision plane with the bounding box of `points`, shape [row_count, 3].

    The plane is midway between the mean scores of the two classes.

    Returns:
        The vertices in angular order, shape [vertex_count, 3].
    """
    model = _fit_ridge(points, is_positive)
    threshold = (model.predict(points[is_positive]).mean() + model.predict(points[~is_positive]).mean()) / 2
    corners = np.array(list(product(*zip(points.min(axis=0), points.max(axis=0), strict=True))))
    margins = model.predict(corners) - threshold
    intersections = []
    for start, end in combinations(range(len(corners)), 2):
        is_edge = (start ^ end).bit_count() == 1  # Each bit of a corner's index is one coordinate.
        if is_edge and margins[start] * margins[end] < 0:
            edge = corners[end] - corners[start]
            intersections.append(corners[start] + edge * margins[start] / (margins[start] - margins[end]))
    vertices = np.array(intersections).reshape(-1, 3)
    if len(vertices) < 3:
        return vertices
    plane_coordinates = np.linalg.svd(vertices - vertices.mean(axis=0)).U
    return vertices[np.argsort(np.arctan2(plane_coordinates[:, 0], plane_coordinates[:, 1]))]


def _sample_target(predictions: TargetPredictions, priorities: np.ndarray, max_points: int) -> PlotSample:
    """Select the `max_points` test rows with the lowest `priorities`.

    If enough rows remain, only each user's first sample is eligible: a user in several folds inflates the AUC of a
    high-dimensional model.
    """
    classes = predictions.classes
    y = predictions.y
    if predictions.is_regression:
        classes = ["up to the median", "above the median"]
        y = (y > np.median(y)).astype(np.int64)
    is_first_sample = ~predictions.is_returning
    has_enough_first_samples = (
        is_first_sample.sum() >= _MIN_FIRST_SAMPLES and (np.bincount(y[is_first_sample]) >= 2 * _FOLD_COUNT).sum() >= 2
    )
    eligible_rows = np.flatnonzero(is_first_sample) if has_enough_first_samples else np.arange(len(y))
    rows = eligible_rows[np.argsort(priorities[predictions.sample_indices[eligible_rows]])[:max_points]]
    return PlotSample(
        sample_indices=predictions.sample_indices[rows],
        y=y[rows],
        weights=predictions.weights[rows],
        classes=classes,
        has_repeated_users=len(np.unique(predictions.clusters[rows])) < len(rows),
    )


def _build_plot(plot_sample: PlotSample, vectors: np.ndarray, points: np.ndarray) -> dict[str, Any]:
    """Return the point cloud and decision plane of each class, with coordinates scaled to [-1, 1]."""
    points = points - (points.min(axis=0) + points.max(axis=0)) / 2
    points /= np.abs(points).max(axis=0).clip(1e-9)
    y = plot_sample.y
    is_binary = len(plot_sample.classes) == 2
    class_counts = np.bincount(y, minlength=len(plot_sample.classes))
    plotted_classes = [0, 1] if is_binary else find_charted_classes(y)
    boundary_classes = [
        class_index
        for class_index in ([1] if is_binary else plotted_classes)
        if _FOLD_COUNT <= class_counts[class_index] <= len(y) - _FOLD_COUNT
    ]
    clouds = []
    for class_index in plotted_classes:
        class_mask = y == class_index
        has_plane = class_index in boundary_classes
        plane = compute_boundary_polygon(points, class_mask).round(3) if has_plane else np.empty(0)
        clouds.append(
            {"class": plot_sample.classes[class_index], "points": points[class_mask].round(3), "plane": plane}
        )
    is_other_class = ~np.isin(y, plotted_classes)
    if is_other_class.any():
        clouds.append({"class": None, "points": points[is_other_class].round(3), "plane": []})
    return {
        "row_count": len(points),
        "width": vectors.shape[1],
        "has_repeated_users": plot_sample.has_repeated_users,
        "auc": _compare_aucs(plot_sample, boundary_classes, vectors, points) if boundary_classes else None,
        "clouds": clouds,
    }


def _compare_aucs(
    plot_sample: PlotSample, class_indices: list[int], vectors: np.ndarray, points: np.ndarray
) -> dict[str, float]:
    """Return the linear AUC for `class_indices` on the full `vectors` and on their 3-D `points`."""
    membership = plot_sample.y[:, None] == class_indices
    strata = np.where(membership.any(axis=1), plot_sample.y, -1)[:, None]
    folds = assign_folds(np.arange(len(points)), strata, _FOLD_COUNT, seed=0)
    full_auc = round(compute_linear_auc(vectors, membership, folds, plot_sample.weights), 3)
    reduced_auc = round(compute_linear_auc(points, membership, folds, plot_sample.weights), 3)
    return {
        "full": full_auc,
        "reduced": reduced_auc,
        "difference": round(full_auc - reduced_auc, 3),
        "min_class_count": min(membership.sum(axis=0).min(), (~membership).sum(axis=0).min()),
    }


def _fit_ridge(x: np.ndarray, membership: np.ndarray) -> Pipeline:
    """Fit with a cross-validated penalty, so that the comparison is fair to both the full and the reduced width."""
    model = make_pipeline(StandardScaler(), RidgeCV(np.logspace(-1, 5, 7), alpha_per_target=True))
    return model.fit(x.astype(np.float64), membership.astype(np.float64))
