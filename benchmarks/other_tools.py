"""Test AUC of CoLES and featuretools, on the splits and label draws of `benchmarks.outcomes`."""

from functools import partial
from pathlib import Path

import numpy as np
import torch
from sklearn.metrics import roc_auc_score
from threadpoolctl import threadpool_limits

from benchmarks.arguments import create_parser
from benchmarks.baselines.estimators import predict_lightgbm, predict_logistic, split_by_user
from benchmarks.baselines.histories import Histories
from benchmarks.cache import load_or_compute
from benchmarks.datasets import OUTCOME_DATASETS, SMALL_OUTCOME_DATASETS, Dataset, load_dataset
from benchmarks.tables import format_columns

# Lazy, so that each tool runs without the other's packages.
lazy from benchmarks.baselines.coles_embeddings import compute_coles_embeddings
lazy from benchmarks.baselines.feature_synthesis import synthesize_features

COLES = "CoLES"
TOOLS = (COLES, "featuretools")
FEW_LABEL_COUNT = 300
DRAW_COUNT = 3


def measure_tool(dataset: Dataset, tool: str, cpu_seconds: float) -> dict[str, float]:
    """Return the test AUC with all labels, and the mean over the draws of few labels."""
    histories = Histories(dataset)
    features = compute_coles_embeddings(histories, cpu_seconds) if tool == COLES else synthesize_features(histories)

    def compute_auc(label_count: int | None, seed: int) -> float:
        indices = dataset.draw_labeled_indices(label_count, seed)
        logits = predict_lightgbm(dataset, features, split_by_user(dataset, indices))
        if tool == COLES:
            logits = (logits + predict_logistic(dataset, features, indices)) / 2
        return roc_auc_score(dataset.labels[dataset.test_mask], logits)

    return {
        "all labels": compute_auc(None, 0),
        f"{FEW_LABEL_COUNT} labels": np.mean([compute_auc(FEW_LABEL_COUNT, seed) for seed in range(DRAW_COUNT)]),
    }


def main() -> None:
    """Print the table. The process is single-threaded, so that a budget in CPU seconds is well defined."""
    parser = create_parser(__doc__, OUTCOME_DATASETS, SMALL_OUTCOME_DATASETS)
    parser.add_argument("--work", type=Path, default=Path("runs/other_tools"), help="the cache of finished results")
    parser.add_argument("--tools", nargs="+", choices=TOOLS, default=TOOLS)
    parser.add_argument("--seconds", type=float, default=60, help="CPU seconds of pretraining for CoLES")
    arguments = parser.parse_args()
    threadpool_limits(1)
    torch.set_num_threads(1)
    columns = {name: {} for name in arguments.datasets}
    for name, column in columns.items():
        dataset = load_dataset(name, arguments.data)
        for tool in arguments.tools:
            measure = partial(measure_tool, dataset, tool, arguments.seconds)
            aucs = load_or_compute(arguments.work, [name, tool, arguments.seconds], measure)
            column |= {f"{tool}, {labels}": f"{auc:.3f}" for labels, auc in aucs.items()}
    print(format_columns("test AUC", columns))


if __name__ == "__main__":
    main()
