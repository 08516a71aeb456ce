import numpy as np
import pandas as pd
import pytest

from autorisk.artifacts.embedder import TorchEmbedder
from autorisk.downstream.cross_fit import cross_fit
from autorisk.downstream.labeled_dataset import open_labeled_dataset
from autorisk.downstream.sample_selection import select_targets
from autorisk.downstream.training_features import TrainingFeatures
from autorisk.estimators.ensembles import MatrixName
from autorisk.estimators.linear import RankRidge
from tests.fixtures.builders import train_labeled_run

pytestmark = [
    pytest.mark.integration,
    pytest.mark.filterwarnings("error:::autorisk", "error:::sklearn", "error:::scipy"),
]


def make_samples():
    return pd.DataFrame({"user": [f"u{index}" for index in range(60)], "y": np.arange(60) % 2})


def test_estimator_cache_invalidation(tmp_path, monkeypatch):
    run = train_labeled_run(tmp_path, make_samples())
    fit_calls = []
    original_fit = RankRidge.fit

    def record_fit(*arguments):
        fit_calls.append(arguments)
        return original_fit(*arguments)

    monkeypatch.setattr(RankRidge, "fit", record_fit)
    with open_labeled_dataset(run) as labeled:
        features = TrainingFeatures(labeled)
        [labels] = select_targets(labeled)
        folds = labeled.make_folds()

        def compute_logits():
            result = cross_fit(labeled, features, labels, folds, ["aggregates_ridge"], nested=False)
            return folds.compute_out_of_fold_logits(result.logits["aggregates_ridge"])

        np.testing.assert_array_equal(compute_logits(), compute_logits())
        assert len(fit_calls) == folds.count
        for dependency in (labels.class_indices, features[MatrixName.RANKS], labeled.sample_weight):
            dependency[0] = 1 - dependency[0]
            fit_calls.clear()
            compute_logits()
            assert len(fit_calls) == folds.count

        expected = compute_logits()
        [cache_path] = (run.path / "fits").glob("*/*.safetensors")
        content = cache_path.read_bytes()
        middle = len(content) // 2
        for damaged in (content[:10], content[:middle] + b"\xff" * 8 + content[middle + 8 :]):
            cache_path.write_bytes(damaged)
            np.testing.assert_array_equal(compute_logits(), expected)
            assert cache_path.read_bytes() == content


def test_embedding_cache_invalidation(tmp_path, monkeypatch):
    samples = make_samples().assign(at="2024-06-01")
    run = train_labeled_run(tmp_path, samples, as_of="at")
    embed_calls = []
    original_embed = TorchEmbedder.embed

    def record_embed(embedder, dataset):
        embed_calls.append(dataset)
        return original_embed(embedder, dataset)

    def assert_embed_count(expected_count):
        with open_labeled_dataset(run) as labeled:
            expected = original_embed(run.embedder, labeled.dataset)
            np.testing.assert_array_equal(labeled.embeddings, expected.vectors)
            np.testing.assert_array_equal(labeled.event_counts, expected.event_counts)
        assert len(embed_calls) == expected_count

    monkeypatch.setattr(TorchEmbedder, "embed", record_embed)
    assert_embed_count(1)
    assert_embed_count(1)

    samples.assign(at="2024-05-01").to_csv(tmp_path / "samples.csv", index=False)
    assert_embed_count(2)

    [cache_path] = (run.path / "fits/vectors").iterdir()
    cache_path.write_bytes(cache_path.read_bytes()[:-10])
    assert_embed_count(3)

    events_path = run.read_table_config().sources["s"].path
    pd.read_parquet(events_path)[::2].to_parquet(events_path)
    assert_embed_count(4)
