"""Run `embed`, `features` or `score` on Spark from files to files, for the `--spark` option."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import pyarrow as pa
from pyspark import StorageLevel
from pyspark.sql import DataFrame, SparkSession

from autorisk.artifacts.dataset_loading import check_sources_complete, resolve_config
from autorisk.data.dataset import MIN_USERS_FOR_OVERLAP_CHECK, DataSelection
from autorisk.data.samples import read_samples
from autorisk.errors import InputError
from autorisk.spark.executor import POSITION_COLUMN
from autorisk.spark.job import SparkJob, unwrap_input_errors
from autorisk.spark.part_files import write_part_files
from autorisk.spark.tasks import SparkModel, SparkTask
from autorisk.utils.environment import use_environment_default

_MIN_NONEMPTY_RATE = 0.01  # if fewer samples have events, the user ids probably do not match


def write_with_spark(
    master_url: str, model: SparkModel, selection: DataSelection, task: SparkTask, output: str | os.PathLike[str]
) -> int:
    """Apply `task` to the selected files, and write the results in the order of the samples.

    Args:
        master_url: A Spark master, or a Spark Connect server if it starts with `sc://`.
        model: The model.
        selection: The input files. Executors must see them under the same paths.
        task: The computation to apply.
        output: The directory or storage prefix for the part files. Its suffix selects their format.

    Returns:
        The number of rows written.
    """
    config = resolve_config(model.run_directory, model.model_directory, model.schema, selection)
    if config.samples and config.samples.every and selection.as_of is None:
        raise InputError("samples.every: on Spark no executor knows the data's time range; pass --as-of or --samples")
    if selection.sources and selection.sources.keys() != config.sources.keys():
        samples = None
        if selection.samples is not None and config.samples:
            samples = read_samples(config.samples.model_copy(update={"as_of": None} if selection.as_of else {}))
        check_sources_complete(model.run_directory, selection, samples)

    job = SparkJob(_create_session(master_url), model, config, {}, task, selection.as_of)
    output_schema = pa.schema([field for field in job.result_schema if field.name not in task.internal_columns])
    # Without persistence, validation would read the files again, and the sort would compute the results twice.
    with _persist_on_disk(job.shards), _persist_on_disk(job.build_results()) as results, unwrap_input_errors():
        job.validate_inputs()
        row_count = _count_and_check_rows(results)
        ordered_results = results.orderBy(POSITION_COLUMN, "user").drop(POSITION_COLUMN, *task.internal_columns)
        write_part_files(ordered_results, output_schema, os.fspath(output))
        return row_count


def _count_and_check_rows(results: DataFrame) -> int:
    """Return the row count, after the checks for which no single executor sees enough users."""
    [(row_count, nonempty_count)] = results.selectExpr("count(*)", "count_if(events > 0)").collect()
    if not row_count:
        raise InputError("samples: there are none, or none that existed at --as-of; check the paths and the date")
    if row_count >= MIN_USERS_FOR_OVERLAP_CHECK and nonempty_count < _MIN_NONEMPTY_RATE * row_count:
        raise InputError(
            f"samples: only {nonempty_count} of {row_count:,} have any event; check that `user` names the same ids"
        )
    return row_count


def _create_session(master_url: str) -> SparkSession:
    # Local workers must use this interpreter. Spark reads the variable when it creates the session.
    is_local = master_url.startswith("local")
    with use_environment_default("PYSPARK_PYTHON", sys.executable) if is_local else nullcontext():
        try:
            if master_url.startswith("sc://"):
                return SparkSession.builder.remote(master_url).getOrCreate()
            return SparkSession.builder.master(master_url).appName("autorisk").getOrCreate()
        except Exception as error:  # errors from Java and from its launcher have no common type
            address, *parameters = master_url.split(";")  # the parameters of Spark Connect include credentials
            reason = str(error)
            for value in filter(None, (parameter.split("=", 1)[-1] for parameter in parameters)):
                reason = reason.replace(value, "***")
            raise InputError(
                f"spark: cannot create a session on {address!r} ({reason:.200}); check the URL and Java"
            ) from None


@contextmanager
def _persist_on_disk(frame: DataFrame) -> Iterator[DataFrame]:
    try:
        yield frame.persist(StorageLevel.DISK_ONLY)
    finally:
        frame.unpersist()
