"""Test AUC of a linear probe on the frozen embeddings, for the default config and for variants of it."""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np

import autorisk
from benchmarks.arguments import create_parser
from benchmarks.cache import load_or_compute
from benchmarks.datasets import OUTCOME_DATASETS, Dataset, load_dataset
from benchmarks.evaluation import bootstrap_auc, compute_embeddings, format_auc_table, predict_linear_probe

FEW_LABEL_COUNT = 300
DRAW_COUNT = 5
TITLES = ("all labels", f"{FEW_LABEL_COUNT} labels")


def measure_variant(dataset: Dataset, overrides: list[str]) -> list[np.ndarray]:
    """Return the bootstrapped AUC with all labels, and the mean over the draws of few labels."""
    with tempfile.TemporaryDirectory() as directory:
        embeddings = compute_embeddings(autorisk.train(dataset.build_config(), Path(directory, "run"), overrides))
    aucs = []
    for label_count, draw_count in [(None, 1), (FEW_LABEL_COUNT, DRAW_COUNT)]:
        draws = [dataset.draw_labeled_indices(label_count, seed) for seed in range(draw_count)]
        aucs.append(bootstrap_auc(dataset, [predict_linear_probe(dataset, embeddings, indices) for indices in draws]))
    return aucs


def main() -> None:
    """Print one table for all labels and one for few."""
    parser = create_parser(__doc__, OUTCOME_DATASETS, ["paygo", "physionet2012"])
    parser.add_argument("--work", type=Path, default=Path("runs/ablation"), help="the cache from which a run resumes")
    parser.add_argument("--overrides", nargs="+", default=["train.max_minutes=0.5"], help="changes to every config")
    parser.add_argument("--variants", nargs="+", required=True, help="each is one override, such as tasks.mlm=0")
    arguments = parser.parse_args()
    variants = {"default": []} | {f"`{override}`": [override] for override in arguments.variants}
    tables = {title: {name: {} for name in arguments.datasets} for title in TITLES}
    for name in arguments.datasets:
        dataset = load_dataset(name, arguments.data)
        for variant, variant_overrides in variants.items():
            overrides = [*arguments.overrides, *variant_overrides]
            aucs = load_or_compute(arguments.work, [name, overrides], partial(measure_variant, dataset, overrides))
            for title, values in zip(TITLES, aucs, strict=True):
                tables[title][name][variant] = values
    for title, aucs_by_dataset in tables.items():
        print(format_auc_table(title, aucs_by_dataset))


if __name__ == "__main__":
    main()
