"""Measure the peak memory and the time of the first `score` without the network.

    python -m benchmarks.scorer_memory CONFIG RUN

`RUN` is trained for one step if it does not exist. Its scorers and cached fits are deleted.
"""

import argparse
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pyarrow.parquet as pq

_MAXRSS_BYTES = 1 if sys.platform == "darwin" else 1024
_COMMAND = [sys.executable, "-m", "autorisk"]


def measure_first_score(run_directory: Path) -> str:
    """Fit and apply the `without_network` scorer in a new process, and return a row of a Markdown table."""
    for name in ("fits", "scorers", "model/scorers"):
        shutil.rmtree(run_directory / name, ignore_errors=True)
    output_path = run_directory / "scores.parquet"
    arguments = [*_COMMAND, "score", str(run_directory), "--method", "without_network", "--out", str(output_path)]
    start_time = time.monotonic()
    _, status, usage = os.wait4(os.posix_spawn(sys.executable, arguments, os.environ), 0)
    if status:
        raise subprocess.CalledProcessError(os.waitstatus_to_exitcode(status), arguments)
    elapsed_seconds = time.monotonic() - start_time
    trained_on = pq.read_table(output_path)["trained_on"].to_numpy()
    peak_gigabytes = usage.ru_maxrss * _MAXRSS_BYTES / 1e9
    cpu_seconds = usage.ru_utime + usage.ru_stime
    cells = [f"{len(trained_on):,}", f"{trained_on.sum():,}", f"{peak_gigabytes:.2f}", f"{cpu_seconds:.0f}"]
    return f"| {' | '.join(cells)} | {elapsed_seconds:.0f} |"


def main() -> None:
    """Parse the command line, and print the table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=Path)
    parser.add_argument("run", type=Path)
    options = parser.parse_args()
    if not options.run.exists():
        subprocess.run([*_COMMAND, "train", options.config, "--out", options.run, "train.max_steps=1"], check=True)
    print("| samples | labels | peak RSS, GB | CPU seconds | seconds |\n|---|---|---|---|---|")
    print(measure_first_score(options.run))


if __name__ == "__main__":
    main()
