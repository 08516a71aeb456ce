"""`autorisk score`: write the score of each sample to a file."""

import os
from collections.abc import Mapping
from datetime import date
from typing import Any

from autorisk.api.output_path import validate_output_path, write_output
from autorisk.api.run import RunLike, load
from autorisk.config import ConfigLike
from autorisk.data.dataset import DataSelection
from autorisk.downstream.batch_scoring import open_score_tables
from autorisk.errors import InputError
from autorisk.estimators.ensembles import BEST
from autorisk.scoring.explain.wording import WordingLike, load_wording
from autorisk.scoring.results import ScoreOptions
from autorisk.scoring.scorecard import Scorecard
lazy from autorisk.spark.driver import write_with_spark
lazy from autorisk.spark.tasks import ScoreTask


def score(
    run: RunLike,
    target: str | None = None,
    out: str | os.PathLike[str] | None = None,
    config: ConfigLike | None = None,
    *,
    sources: Mapping[str, Any] | None = None,
    samples: Any = None,
    as_of: str | date | None = None,
    method: str = BEST,
    refit: bool = False,
    reasons: int = 0,
    wording: WordingLike = None,
    scorecard: Scorecard | None = None,
    allow_drift: bool = False,
    spark: str | None = None,
) -> int:
    """Write the result of `Run.score` to a file, one chunk at a time. That method documents the other arguments.

    Args:
        run: A run directory, a model directory or a loaded `Run`.
        out: The Parquet or CSV file to write. Required.
        spark: URL of a Spark master. Its executors then do the work, and `out` becomes a directory of part files.

    Returns:
        The number of rows written.
    """
    if out is None:
        raise InputError("out: name the file to write, or call `autorisk.load(run).score()` for a table")
    run = load(run)
    selection = DataSelection(config, sources, samples, as_of)
    options = ScoreOptions(target, method, reasons, scorecard or Scorecard(), allow_drift, load_wording(wording))
    validate_output_path(out, (".parquet", ".csv"), run.run_directory, selection, uses_spark=bool(spark))
    if spark:
        return write_with_spark(spark, run, selection, ScoreTask(run, options, refit), out)
    with open_score_tables(run, options, selection, refit) as tables:
        return write_output(tables, out)
