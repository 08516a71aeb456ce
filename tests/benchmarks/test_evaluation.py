"""The metric of the outcome benchmarks, and the labels that each model is given."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from benchmarks.datasets import Dataset
from benchmarks.evaluation import RESAMPLE_COUNT, bootstrap_auc, format_auc_table


@pytest.fixture
def dataset():
    indices = np.arange(200)
    samples = pd.DataFrame({"user": indices // 2, "bad": (indices % 3 == 0).astype(int), "test": indices >= 100})
    return Dataset("generated", pd.DataFrame(), {}, samples)


def test_bootstrap_auc_matches_sklearn(dataset):
    labels = dataset.labels[dataset.test_mask]
    scores_by_seed = (labels + np.random.default_rng(0).normal(size=(2, len(labels)))).round(1)
    aucs = bootstrap_auc(dataset, scores_by_seed)
    assert aucs.shape == (1 + RESAMPLE_COUNT,)
    assert aucs[0] == pytest.approx(np.mean([roc_auc_score(labels, scores) for scores in scores_by_seed]))
    assert 0.01 < aucs[1:].std() < 0.1


def test_format_auc_table_paired_difference(dataset):
    scores = np.random.default_rng(0).normal(size=100)
    aucs = {"first": bootstrap_auc(dataset, [scores]) + 0.01, "second": bootstrap_auc(dataset, [scores])}
    table = format_auc_table("AUC", {"generated": aucs}, [("first", "second")])
    assert "| first − second | +0.010 (+0.010 to +0.010) |" in table


def test_build_config_hides_undrawn_labels(dataset):
    indices = dataset.draw_labeled_indices(10, seed=0)
    samples = dataset.build_config(indices)["samples"]["path"]
    assert indices.max() < 100
    assert np.flatnonzero(samples.bad.notna()).tolist() == [*sorted(indices), *range(100, 200)]
