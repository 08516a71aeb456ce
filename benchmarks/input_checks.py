"""How often input validation rejects a valid batch of real data, or accepts a corrupted one."""

import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import autorisk
from benchmarks.arguments import create_parser
from benchmarks.datasets import LOADERS, Dataset, load_dataset
from benchmarks.tables import format_table

DEFAULT_DATASETS = (
    *("berka", "paygo", "bpic2012", "stepik", "taiwan", "physionet2012"),
    *("complete_journey", "copenhagen", "nus_sms", "steam"),
)
SMALL_BATCH_SIZE = 12
LARGE_BATCH_SIZE = 300
STALE_DAYS = 120
METHOD = "without_network"
# Validation and monitoring do not depend on the network, so it is minimal and untrained.
UNTRAINED_OVERRIDES = [
    "model.hidden=8",
    "model.blocks=1",
    "model.max_events=256",
    "model.sketch=false",
    "train.max_steps=0",
]


def get_rejection(command: Callable[..., Any], **arguments: Any) -> str | None:
    """Return the message of the `InputError` that `command` raises, or None if it succeeds."""
    try:
        command(**arguments)
    except autorisk.InputError as error:
        return str(error)
    return None


def iter_corruptions(
    dataset: Dataset, events: pd.DataFrame, samples: pd.DataFrame
) -> Iterator[tuple[str, pd.DataFrame]]:
    """Yield the name of each corruption that applies to the dataset's columns, and the corrupted events."""
    yield "duplicated file", pd.concat([events, events])
    for amount in dataset.list_fields("amount")[:1]:
        for name, factor in {"cents": 100, "flipped sign": -1, "empty column": np.nan}.items():
            yield name, events.assign(**{amount: events[amount] * factor})
    for category in dataset.list_fields("category")[:1]:
        yield "renamed categories", events.assign(**{category: events[category].astype("string") + "_"})
    if dataset.is_labeled:
        end_times = samples.groupby("user").as_of.min() - pd.Timedelta(days=STALE_DAYS)
        yield "stale feed", events[events["at"] < events.user.map(end_times)]


def select_batch(dataset: Dataset, indices: np.ndarray) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the events of the users of the samples at `indices`, and those samples."""
    samples = dataset.samples.iloc[indices]
    return dataset.events[dataset.events.user.isin(samples.user)], samples


def check_valid_batches(
    dataset: Dataset, run: autorisk.Run, draw_count: int, rng: np.random.Generator
) -> list[str | None]:
    """Return the rejection, if any, of each valid batch: random test samples, and those with extreme scores."""
    test_indices = np.flatnonzero(dataset.test_mask)
    batches = [test_indices, *(rng.choice(test_indices, SMALL_BATCH_SIZE, replace=False) for _ in range(draw_count))]
    if not dataset.is_labeled:
        return [get_rejection(run.embed, samples=dataset.samples.iloc[indices]) for indices in batches]

    score = partial(run.score, method=METHOD)
    probabilities = score(samples=dataset.samples.iloc[test_indices], allow_drift=True)["probability"].to_numpy()
    riskiest_first = test_indices[np.argsort(-probabilities)]
    top_decile = riskiest_first[: len(riskiest_first) // 10]
    batches += [top_decile, riskiest_first[-len(top_decile) :], riskiest_first[:SMALL_BATCH_SIZE]]
    batches += [rng.choice(top_decile, SMALL_BATCH_SIZE, replace=False) for _ in range(draw_count)]
    rejections = [get_rejection(score, samples=dataset.samples.iloc[indices]) for indices in batches]
    events, samples = select_batch(dataset, top_decile)
    return [*rejections, get_rejection(run.embed, sources=dataset.build_sources(events), samples=samples)]


def measure_dataset(dataset: Dataset, run: autorisk.Run, draw_count: int) -> list[str]:
    """Return the cells of one row of the table. The message of each false rejection goes to stderr."""
    rng = np.random.default_rng(0)
    rejections = check_valid_batches(dataset, run, draw_count, rng)
    false_rejections = list(filter(None, rejections))
    for message in false_rejections:
        print(message, file=sys.stderr)
    cells = [f"{len(false_rejections)} of {len(rejections)}"]

    test_indices = np.flatnonzero(dataset.test_mask)
    missed_corruptions = set()
    for batch_size in (min(LARGE_BATCH_SIZE, len(test_indices)), SMALL_BATCH_SIZE):
        events, samples = select_batch(dataset, rng.choice(test_indices, batch_size, replace=False))
        corruptions = dict(iter_corruptions(dataset, events, samples))
        accepted = {
            name
            for name, corrupted_events in corruptions.items()
            if not get_rejection(run.embed, sources=dataset.build_sources(corrupted_events), samples=samples)
        }
        cells.append(f"{len(corruptions) - len(accepted)} of {len(corruptions)}")
        missed_corruptions |= accepted
    return [*cells, ", ".join(sorted(missed_corruptions))]


def main() -> None:
    """Print the table."""
    parser = create_parser(__doc__, LOADERS, DEFAULT_DATASETS)
    parser.add_argument("--draws", type=int, default=200, help="the number of random small batches of each kind")
    arguments = parser.parse_args()
    rows = []
    for name in arguments.datasets:
        dataset = load_dataset(name, arguments.data)
        with tempfile.TemporaryDirectory() as directory:
            run = autorisk.train(dataset.build_config(), Path(directory, "run"), UNTRAINED_OVERRIDES)
            rows.append([name, *measure_dataset(dataset, run, arguments.draws)])
    corruption_headers = [f"corruptions rejected, {size} rows" for size in (LARGE_BATCH_SIZE, SMALL_BATCH_SIZE)]
    print(format_table(["dataset", "valid batches rejected", *corruption_headers, "missed"], rows))


if __name__ == "__main__":
    main()
