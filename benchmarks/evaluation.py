"""Linear probes, and test AUCs with a paired bootstrap over users."""

from collections.abc import Mapping, Sequence

import numpy as np

import autorisk
from autorisk.estimators.intervals import Lift
from autorisk.estimators.linear import LinearEstimator
from autorisk.estimators.metrics import compute_primary_metric
from autorisk.evaluation.bootstrap import PairedBootstrap
from benchmarks.datasets import Dataset
from benchmarks.tables import format_columns

RESAMPLE_COUNT = 500


def compute_embeddings(run: autorisk.Run) -> np.ndarray:
    """Return the embeddings of the run's own samples, shape [sample_count, width]."""
    return np.stack(run.embed()["vector"].to_numpy())


def predict_linear_probe(dataset: Dataset, embeddings: np.ndarray, labeled_indices: np.ndarray) -> np.ndarray:
    """Fit a logistic regression on the embeddings at `labeled_indices`, and return the test samples' logits."""
    groups = dataset.samples.user.factorize()[0][labeled_indices]
    probe = LinearEstimator.fit(embeddings[labeled_indices], dataset.labels[labeled_indices], groups, 2, seed=0)
    return np.diff(probe.predict_logits(embeddings[dataset.test_mask]))[:, 0]


def bootstrap_auc(dataset: Dataset, scores_by_seed: Sequence[np.ndarray]) -> np.ndarray:
    """Return the mean AUC of several score arrays, each of shape [test_sample_count].

    Returns:
        Shape [1 + RESAMPLE_COUNT]: the AUC on the test samples, then on each resample of their users. Every call for
        one dataset uses the same resamples, so differences between results are paired.
    """
    labels = dataset.labels[dataset.test_mask]
    users = dataset.samples.user[dataset.test_mask].factorize()[0]
    bootstrap = PairedBootstrap(labels, np.ones(len(labels)), users, seed=0, resample_count=RESAMPLE_COUNT)
    class_scores = [np.column_stack([-scores, scores]) for scores in scores_by_seed]
    chunks = [
        np.mean([compute_primary_metric(labels, scores, weights) for scores in class_scores], axis=0)
        for weights in bootstrap.iter_weights()
    ]
    return np.concatenate(chunks)


def format_auc_table(
    title: str, aucs: Mapping[str, Mapping[str, np.ndarray]], differences: Sequence[tuple[str, str]] = ()
) -> str:
    """Return a table with a column for each dataset and one for their mean.

    Args:
        title: The first header cell.
        aucs: The results of `bootstrap_auc`, by dataset and then by model.
        differences: Pairs of models. Each adds a row with the first's AUC minus the second's, and its 95% interval.
    """
    models = next(iter(aucs.values()))
    mean_aucs = {model: np.mean([by_model[model] for by_model in aucs.values()], axis=0) for model in models}
    columns = {}
    for name, by_model in {**aucs, "mean": mean_aucs}.items():
        columns[name] = {model: f"{values[0]:.3f}" for model, values in by_model.items()}
        for model, reference in differences:
            columns[name][f"{model} − {reference}"] = str(Lift.from_bootstrap(by_model[model] - by_model[reference]))
    return format_columns(title, columns)
