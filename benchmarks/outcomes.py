"""Test AUC of `autorisk score` against LightGBM on hand-made features, with all training labels and with few."""

import tempfile
from collections import defaultdict
from functools import cache, partial
from pathlib import Path

import numpy as np

import autorisk
from benchmarks.arguments import create_parser
from benchmarks.baselines import hand_made
from benchmarks.cache import load_or_compute
from benchmarks.datasets import OUTCOME_DATASETS, SMALL_OUTCOME_DATASETS, Dataset, load_dataset
from benchmarks.evaluation import bootstrap_auc, compute_embeddings, format_auc_table, predict_linear_probe

HAND_MADE = "hand-made"
WITHOUT_NETWORK = "without the network"
UNTRAINED_PROBE = "untrained embeddings"
PROBE = "embeddings"
FINETUNED = "fine-tuned network"
SCORE = "`score`"
DIFFERENCES = [(SCORE, HAND_MADE), (SCORE, WITHOUT_NETWORK), (PROBE, UNTRAINED_PROBE)]


def predict_autorisk(dataset: Dataset, labeled_indices: np.ndarray, overrides: list[str]) -> dict[str, np.ndarray]:
    """Train with the labels at `labeled_indices` only, and return each model's scores for the test samples."""
    config = dataset.build_config(labeled_indices)
    with tempfile.TemporaryDirectory() as directory:
        run = autorisk.train(config, Path(directory, "trained"), overrides)
        untrained_run = autorisk.train(config, Path(directory, "untrained"), [*overrides, "train.max_steps=0"])
        predictions = autorisk.evaluate(run, report=False).targets[0].predictions
        if not np.array_equal(predictions.sample_indices, np.flatnonzero(dataset.test_mask)):
            raise ValueError(f"{dataset.name}: `evaluate` did not predict exactly the test samples")
        return {
            WITHOUT_NETWORK: predictions.by_method["without_network"][:, 1],
            UNTRAINED_PROBE: predict_linear_probe(dataset, compute_embeddings(untrained_run), labeled_indices),
            PROBE: predict_linear_probe(dataset, compute_embeddings(run), labeled_indices),
            FINETUNED: predictions.by_method["finetuned"][:, 1],
            SCORE: predictions.selected[:, 1],
        }


def measure_dataset(
    dataset: Dataset, label_counts: list[int | None], seed_count: int, overrides: list[str], cache_directory: Path
) -> dict[int | None, dict[str, np.ndarray]]:
    """Return the bootstrapped AUCs by label count, in which None means all labels, and then by model."""
    get_features = cache(partial(hand_made.compute_dataset_features, dataset))

    def predict_hand_made(labeled_indices: np.ndarray) -> np.ndarray:
        return hand_made.predict_test_logits(dataset, get_features(), labeled_indices)

    aucs = {}
    for label_count in label_counts:
        scores_by_model = defaultdict(list)
        for seed in range(seed_count):
            indices = dataset.draw_labeled_indices(label_count, seed)
            key = [dataset.name, label_count, seed]
            scores = {HAND_MADE: load_or_compute(cache_directory, key, partial(predict_hand_made, indices))}
            predict = partial(predict_autorisk, dataset, indices, [*overrides, f"train.seed={seed}"])
            scores |= load_or_compute(cache_directory, [*key, overrides], predict)
            for model, values in scores.items():
                scores_by_model[model].append(values)
        aucs[label_count] = {model: bootstrap_auc(dataset, scores) for model, scores in scores_by_model.items()}
    return aucs


def main() -> None:
    """Print one table for all labels and one for few."""
    parser = create_parser(__doc__, OUTCOME_DATASETS, SMALL_OUTCOME_DATASETS)
    parser.add_argument("--work", type=Path, default=Path("runs/outcomes"), help="the cache from which a run resumes")
    parser.add_argument("--labels", type=int, default=300, help="the number of training labels of the second table")
    parser.add_argument("--seeds", type=int, default=3, help="the number of seeds")
    parser.add_argument("--overrides", nargs="+", default=["train.max_minutes=1"], help="changes to the config")
    arguments = parser.parse_args()
    titles = {None: "all labels", arguments.labels: f"{arguments.labels:,} labels"}
    aucs = {
        name: measure_dataset(
            load_dataset(name, arguments.data), list(titles), arguments.seeds, arguments.overrides, arguments.work
        )
        for name in arguments.datasets
    }
    for label_count, title in titles.items():
        print(format_auc_table(title, {name: aucs[name][label_count] for name in aucs}, DIFFERENCES))


if __name__ == "__main__":
    main()
