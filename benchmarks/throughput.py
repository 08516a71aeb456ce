"""Events per second of `train` and `embed`, beside CoLES in its fastest setting, on the CPU or on a GPU.

python -m benchmarks.throughput CONFIG... [--device cuda] [--synthetic-users 200000]

Each config must have one source in a Parquet file. Both models count an event each time that a step encodes it.
"""

import argparse
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import torch
import yaml

import autorisk
from autorisk.config import load_config
from autorisk.data.event_store import DiskEventStore
from autorisk.model.inputs.feature_cache import open_feature_cache
from autorisk.model.settings import resolve_tasks
from autorisk.training.pretrain_module import PretrainModule
from autorisk.training.samplers.causal import CausalSampler
from autorisk.training.scaling import DEVICE_SCALES
from autorisk.utils.devices import select_precision
from benchmarks.coles import Coles, Records, Setting

COLES_BATCH_SIZES = {"cpu": (32, 128), "cuda": (256, 1024)}
COLES_WORKER_COUNTS = {"cpu": 0, "cuda": 12}
MAX_SLICE_LENGTH = 64
MAX_COLES_USERS = 50_000  # Its speed does not depend on their number, but building its records is slow.
HOST_BATCH_COUNT = 8
SYNTHETIC_EVENTS_PER_USER = 180


def measure_coles_training(source: dict, events: pd.DataFrame, device: str, seconds: float) -> float:
    """Return the best events per second over batch sizes, with the softmax loss and slices of the median length."""
    users = events[source["user"]].drop_duplicates().iloc[:MAX_COLES_USERS]
    records = Records(source, events[events[source["user"]].isin(users)])
    histories = list(records.by_user.values())
    length = int(min(MAX_SLICE_LENGTH, np.median([len(history["gap"]) for history in histories])))
    setting = replace(create_coles_setting(device), min_slice_length=length, max_slice_length=length)
    return max(
        Coles(records.sizes, records.scalers, replace(setting, batch_size=size), device=device).train(
            histories, seconds
        )
        for size in COLES_BATCH_SIZES[device]
    )


def create_coles_setting(device: str) -> Setting:
    use_bf16 = select_precision(torch.device(device)) == "bf16"
    return Setting(bf16=use_bf16, use_softmax_loss=True, worker_count=COLES_WORKER_COUNTS[device])


def measure_embedding_seconds(run: autorisk.Run, source: dict, device: str) -> tuple[float, float]:
    """Return the seconds of autorisk and of CoLES from the Parquet file to an embedding of every user."""
    start_time = time.perf_counter()
    autorisk.load(run.model_directory).embed({"sources": {"events": source}}, allow_drift=True)
    split_time = time.perf_counter()
    records = Records(source, pd.read_parquet(source["path"]))
    setting = create_coles_setting(device)
    Coles(records.sizes, records.scalers, setting, device=device).embed(list(records.by_user.values()), setting.bf16)
    return split_time - start_time, time.perf_counter() - split_time


def measure_host_rate(run: autorisk.Run) -> float:
    """Return the events per second at which one thread builds padded batches of a GPU's largest size."""
    config = load_config(run.read_table_config(), [f"train.batch_events={DEVICE_SCALES['cuda'].max_batch_slots}"])
    store = DiskEventStore(run.run_directory.store_directory)
    featurizer = run.model.temporal_featurizer
    tasks = list(PretrainModule(run.model, resolve_tasks(config), []).tasks.values())
    users = np.random.default_rng(0).permutation(np.flatnonzero(store.training_event_counts.any(axis=1)))
    with open_feature_cache(store, featurizer) as cache:
        sampler = CausalSampler(store, users, config, tasks, 0, None, featurizer, store.training_cutoffs[:, 0], cache)
        sampler.enable_static_shapes()
        start_time = time.perf_counter()
        event_count = sum(int(sampler[index].length.sum()) for index in range(HOST_BATCH_COUNT))
        return event_count / (time.perf_counter() - start_time)


def write_synthetic_config(directory: Path, user_count: int) -> Path:
    """Write random transactions, which measure speed only, and return their config."""
    rng = np.random.default_rng(0)
    size = user_count * SYNTHETIC_EVENTS_PER_USER
    events = {
        "user": np.repeat(np.arange(user_count), SYNTHETIC_EVENTS_PER_USER),
        "at": np.datetime64("2024-01-01", "s") + rng.integers(365 * 86_400, size=size).astype("timedelta64[s]"),
        "type": rng.integers(12, size=size, dtype=np.int8),
        "merchant": (rng.zipf(1.3, size) % 20_000).astype(np.int32),
        "amount": rng.lognormal(3, 1, size).round(2),
    }
    directory.mkdir()
    pd.DataFrame(events).to_parquet(directory / "events.parquet")
    fields = {"type": "category", "merchant": "category", "amount": "amount"}
    source = {"path": "events.parquet", "user": "user", "time": "at", "fields": fields}
    (directory / "config.yaml").write_text(yaml.safe_dump({"sources": {"events": source}}))
    return directory / "config.yaml"


def measure_config(config_path: Path, run_path: Path, arguments: argparse.Namespace) -> dict[str, str]:
    """Return one row of the table."""
    [source] = yaml.safe_load(config_path.read_text())["sources"].values()
    source["path"] = config_path.parent / source["path"]
    overrides = [f"train.device={arguments.device}", f"train.max_steps={arguments.steps}", *arguments.overrides]
    run = autorisk.train({"sources": {"events": source}}, run_path, overrides)
    summary = run.summary
    # The median interval between two points of the curve excludes the start-up and the validations.
    points = pd.DataFrame(summary["curve"]).dropna(subset="events_per_second")
    rate = ((points.events_per_second * points.seconds).diff() / points.seconds.diff()).median()
    coles_rate = measure_coles_training(source, pd.read_parquet(source["path"]), arguments.device, arguments.seconds)
    row = {
        "data": config_path.parent.name,
        "train steps, events/s": f"{rate:,.0f}",
        "CoLES steps, events/s": f"{coles_rate:,.0f}",
        "ratio": f"{rate / coles_rate:.1f}",
        "other seconds of train": f"{summary['train_seconds'] - summary['events_seen'] / rate:.1f}",
    }
    if "host" in arguments.also:
        row["one host thread, events/s"] = f"{measure_host_rate(run):,.0f}"
    if "embed" in arguments.also:
        seconds, coles_seconds = measure_embedding_seconds(run, source, arguments.device)
        row |= {"embed, s": f"{seconds:.1f}", "CoLES embed, s": f"{coles_seconds:.1f}"}
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("configs", nargs="*", type=Path)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--steps", type=int, default=100, help="of autorisk")
    parser.add_argument("--seconds", type=float, default=2, help="of each CoLES setting")
    parser.add_argument("--synthetic-users", type=int, default=0, help="also measure this many random histories")
    parser.add_argument("--also", nargs="*", choices=["host", "embed"], default=["host", "embed"])
    parser.add_argument("--overrides", nargs="*", default=[])
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        config_paths = [path.absolute() for path in arguments.configs]
        if arguments.synthetic_users:
            config_paths.append(write_synthetic_config(Path(directory, "synthetic"), arguments.synthetic_users))
        for index, config_path in enumerate(config_paths):
            row = measure_config(config_path, Path(directory, f"run{index}"), arguments)
            if not index:
                print("|", " | ".join(row), "|\n" + "|---" * len(row) + "|")
            print("|", " | ".join(row.values()), "|", flush=True)


if __name__ == "__main__":
    main()
