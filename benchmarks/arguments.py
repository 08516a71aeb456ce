"""The command-line options that the benchmarks share."""

import argparse
from collections.abc import Collection, Sequence
from pathlib import Path


def create_parser(
    description: str | None, datasets: Collection[str], default_datasets: Sequence[str] | None = None
) -> argparse.ArgumentParser:
    """Return a parser with `--data` and `--datasets`, which defaults to `default_datasets` or else to all."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, default=Path("data"), help="the parent directory of all datasets")
    parser.add_argument("--datasets", nargs="+", choices=datasets, default=list(default_datasets or datasets))
    return parser
