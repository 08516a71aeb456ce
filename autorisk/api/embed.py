"""`autorisk embed`: write the embedding of each sample to a file."""

import os
from collections.abc import Mapping
from datetime import date
from typing import Any

from autorisk.api.output_path import validate_output_path, write_output
from autorisk.api.run import RunLike, load, open_embedding_tables
from autorisk.config import ConfigLike
from autorisk.data.dataset import DataSelection
lazy from autorisk.spark.driver import write_with_spark
lazy from autorisk.spark.tasks import EmbedTask


def embed(
    run: RunLike,
    out: str | os.PathLike[str],
    config: ConfigLike | None = None,
    *,
    sources: Mapping[str, Any] | None = None,
    samples: Any = None,
    as_of: str | date | None = None,
    precision: str = "fp32",
    target: str | None = None,
    allow_drift: bool = False,
    spark: str | None = None,
) -> int:
    """Write the result of `Run.embed` to a file, one chunk at a time. That method documents the other arguments.

    Args:
        run: A run directory, a model directory or a loaded `Run`.
        out: The Parquet file to write.
        spark: URL of a Spark master. Its executors then do the work, and `out` becomes a directory of part files.

    Returns:
        The number of rows written.
    """
    run = load(run)
    selection = DataSelection(config, sources, samples, as_of)
    validate_output_path(out, (".parquet",), run.run_directory, selection, uses_spark=bool(spark))
    if spark:
        return write_with_spark(spark, run, selection, EmbedTask(target, precision, allow_drift), out)
    with open_embedding_tables(run, selection, precision, target, allow_drift) as tables:
        return write_output(tables, out)
