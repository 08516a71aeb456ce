"""Test AUC of a warm start (`train --from`) with a third of the steps, against retraining from scratch.

The previous model is trained on the oldest events. The metric is that of a linear probe on the embeddings, because
the aggregates would mask any difference between networks.
"""

import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

import autorisk
from benchmarks.arguments import create_parser
from benchmarks.datasets import OUTCOME_DATASETS, Dataset, load_dataset
from benchmarks.evaluation import bootstrap_auc, compute_embeddings, format_auc_table, predict_linear_probe

PREVIOUS_EVENT_FRACTION = 0.7
FULL = "full retraining"
REFRESH = "refresh"
SHORT = "short retraining"


def measure_dataset(dataset: Dataset, step_count: int, directory: Path) -> dict[str, np.ndarray]:
    """Return the bootstrapped AUC of each way to update the model. A full training has `step_count` steps."""

    def train(name: str, data: Dataset, max_steps: int, start_from: autorisk.Run | None = None) -> autorisk.Run:
        return autorisk.train(data.build_config(), directory / name, [f"train.max_steps={max_steps}"], start_from)

    end_time = dataset.events["at"].quantile(PREVIOUS_EVENT_FRACTION)
    previous_dataset = replace(
        dataset,
        events=dataset.events[dataset.events["at"] < end_time],
        samples=dataset.samples[dataset.samples.as_of < end_time],
    )
    previous_run = train("previous", previous_dataset, step_count)
    runs = {
        FULL: train("full", dataset, step_count),
        REFRESH: train("refresh", dataset, step_count // 3, previous_run),
        SHORT: train("short", dataset, step_count // 3),
    }
    training_indices = np.flatnonzero(~dataset.test_mask)
    return {
        name: bootstrap_auc(dataset, [predict_linear_probe(dataset, compute_embeddings(run), training_indices)])
        for name, run in runs.items()
    }


def main() -> None:
    """Print the table."""
    parser = create_parser(__doc__, OUTCOME_DATASETS, ["paygo", "stepik"])
    parser.add_argument("--steps", type=int, default=300, help="the number of steps of a full training")
    arguments = parser.parse_args()
    aucs = {}
    for name in arguments.datasets:
        with tempfile.TemporaryDirectory() as directory:
            aucs[name] = measure_dataset(load_dataset(name, arguments.data), arguments.steps, Path(directory))
    print(format_auc_table("test AUC", aucs, [(REFRESH, FULL), (REFRESH, SHORT)]))


if __name__ == "__main__":
    main()
