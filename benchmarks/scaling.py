"""Wall time and peak memory of each command as the data grows. Requires Linux and an otherwise idle machine."""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

import duckdb
import yaml

import autorisk
from benchmarks.tables import format_columns, format_table

GROWTH_FACTOR = 10
EVENTS_PER_USER = 300
MAX_POLL_SECONDS = 0.2
# In time order, so that every user's events are spread over the whole file.
_EVENTS_QUERY = """
COPY (
    SELECT
        hash(i) % $user_count + 1000000 AS user,
        TIMESTAMP '2024-01-01' + to_seconds(i * 31536000 // $row_count) AS time,
        'kind' || hash(i, 1) % 20 AS kind,
        'shop ' || hash(i::VARCHAR) % 5000 AS merchant,
        round(exp(hash(i, i) % 8000 / 1000), 2) AS amount
    FROM range($row_count) AS numbers(i)
) TO $path (FORMAT csv)
"""


class ResourceUsage(NamedTuple):
    """The cost of one process."""

    seconds: float
    peak_gigabytes: float  # Anonymous resident memory, which excludes memory-mapped files.

    def __str__(self) -> str:
        return f"{self.seconds:.1f} s, {self.peak_gigabytes:.1f} GB"


def read_anonymous_gigabytes(pid: int) -> float:
    """Return the anonymous resident memory of a child process, or 0 if it has exited."""
    match = re.search(r"RssAnon:\s+(\d+) kB", Path(f"/proc/{pid}/status").read_text())
    return int(match[1]) / 2**20 if match else 0.0


def measure_command(arguments: Sequence[object], expected_statuses: Collection[int] = (0,)) -> ResourceUsage:
    """Run `autorisk` with `arguments` in a new process that has an empty compilation cache."""
    command = [sys.executable, "-m", "autorisk", *map(str, arguments)]
    with tempfile.TemporaryDirectory() as cache_directory, tempfile.TemporaryFile("w+") as output:
        environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": cache_directory}
        peak_gigabytes = 0.0
        start_time = time.perf_counter()
        with subprocess.Popen(command, stdout=output, stderr=output, env=environment) as process:
            while process.poll() is None:
                peak_gigabytes = max(peak_gigabytes, read_anonymous_gigabytes(process.pid))
                # Polling competes for a core, so the interval grows with the elapsed time.
                time.sleep(min(MAX_POLL_SECONDS, (time.perf_counter() - start_time) / 100))
        elapsed_seconds = time.perf_counter() - start_time
        if process.returncode not in expected_statuses:
            output.seek(0)
            raise RuntimeError(f"{command} exited with status {process.returncode}:\n{output.read()}")
    return ResourceUsage(elapsed_seconds, peak_gigabytes)


def measure_workflow(user_count: int, directory: Path) -> dict[str, ResourceUsage]:
    """Run each command on a synthetic lender. Step counts are fixed, so that no time limit masks the growth."""
    config_path = autorisk.synth(directory / "data", user_count)
    run_path = directory / "run"
    output_option = ["--out", directory / "output.parquet"]
    commands = {
        "`init`": ["init", *map(config_path.with_name, ["transactions.parquet", "sms.parquet", "loans.csv"])],
        "`check`": ["check", config_path],
        "`train`, 20 steps": ["train", config_path, "--out", run_path, "train.max_steps=20"],
        "`embed`": ["embed", run_path, *output_option],
        "`finetune`, 5 steps": ["finetune", run_path, "--max-steps", 5],
        "`evaluate`": ["evaluate", run_path],
        "`score`, first call": ["score", run_path, *output_option],
        "`score`": ["score", run_path, *output_option],
        "`score --reasons 3`": ["score", run_path, *output_option, "--reasons", 3],
    }
    usages = {name: measure_command(arguments) for name, arguments in commands.items()}
    # `monitor` exits with status 1 if it raises an alert.
    usages["`monitor`"] = measure_command(["monitor", run_path, "--out", directory / "monitor"], (0, 1))
    return usages


def measure_preparation(row_count: int, directory: Path) -> tuple[float, float]:
    """Train on a generated CSV file. Return the seconds to build the event store, and the process's peak GB."""
    events_path = directory / "events.csv"
    user_count = max(1, row_count // EVENTS_PER_USER)
    duckdb.execute(_EVENTS_QUERY, {"row_count": row_count, "user_count": user_count, "path": str(events_path)})
    fields = {"kind": "category", "merchant": "category", "amount": "amount"}
    source = {"path": events_path.name, "user": "user", "time": "time", "fields": fields}
    config_path = directory / "config.yaml"
    config_path.write_text(yaml.safe_dump({"sources": {"events": source}}), encoding="utf-8")
    usage = measure_command(["train", config_path, "--out", directory / "run", "train.max_steps=200"])
    return autorisk.load(directory / "run").summary["prepare_seconds"], usage.peak_gigabytes


def main() -> None:
    """Print the table of commands and the table of data preparation."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--users", type=int, default=500, help="the size of the smaller synthetic lender")
    parser.add_argument("--rows", type=int, default=3_000_000, help="the size of the smaller CSV file")
    arguments = parser.parse_args()

    usages = {}
    for user_count in (arguments.users, GROWTH_FACTOR * arguments.users):
        with tempfile.TemporaryDirectory() as directory:
            usages[f"{user_count:,} users"] = measure_workflow(user_count, Path(directory))
    print(format_columns("command", usages))

    rows = []
    for row_count in (arguments.rows, GROWTH_FACTOR * arguments.rows):
        with tempfile.TemporaryDirectory() as directory:
            seconds, gigabytes = measure_preparation(row_count, Path(directory))
        rows.append([f"{row_count:,}", f"{seconds:.1f}", f"{gigabytes:.1f}"])
    print(format_table(["CSV rows", "seconds to prepare", "peak GB of `train`"], rows))


if __name__ == "__main__":
    main()
