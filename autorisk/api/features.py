"""`autorisk features`: write the named aggregates of each sample to a file."""

import os
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from datetime import date
from typing import Any

from autorisk.api.output_path import validate_output_path, write_output
from autorisk.api.run import RunLike, load
from autorisk.config import ConfigLike, load_config
from autorisk.config.paths import is_url, resolve_path
from autorisk.data.dataset import DataSelection
from autorisk.downstream.feature_extractor import FeatureExtractor, fit_extractor, load_extractor
from autorisk.errors import InputError
lazy from autorisk.spark.driver import write_with_spark
lazy from autorisk.spark.tasks import FeaturesTask

_SUFFIXES = (".parquet", ".csv", ".arrow")


def write_features(
    run_or_config: RunLike | ConfigLike,
    out: str | os.PathLike[str],
    config: ConfigLike | None = None,
    *,
    sources: Mapping[str, Any] | None = None,
    samples: Any = None,
    as_of: str | date | None = None,
    dictionary: str | os.PathLike[str] | None = None,
    spark: str | None = None,
) -> int:
    """Write the result of `Run.features` to a file, one chunk at a time. That method documents the other arguments.

    Args:
        run_or_config: A run directory, a model directory or a loaded `Run`; or a config, as a YAML file or a dict.
            With a config, the aggregates are selected on its own data, and no network is trained.
        out: The Parquet, CSV or Arrow file to write.
        dictionary: A file for the result of `Run.describe_features`, in one of the same formats.
        spark: URL of a Spark master. Its executors then do the work, and `out` becomes a directory of part files.

    Returns:
        The number of rows written.
    """
    if dictionary is not None and resolve_path(dictionary) == resolve_path(out):
        raise InputError(f"{dictionary}: is also --out; choose another --dictionary")
    selection = DataSelection(config, sources, samples, as_of)
    with _open_extractor(run_or_config) as extractor:
        validate_output_path(out, _SUFFIXES, extractor.run_directory, selection, uses_spark=bool(spark))
        if dictionary is not None:
            validate_output_path(dictionary, _SUFFIXES, extractor.run_directory, selection, uses_spark=False)
        if spark:
            row_count = write_with_spark(spark, extractor, selection, FeaturesTask(), out)
        else:
            with extractor.open_dataset(selection) as dataset:
                row_count = write_output(extractor.iter_tables(dataset), out)
        if dictionary is not None:
            write_output(iter([extractor.build_dictionary()]), dictionary)
    return row_count


def _open_extractor(run_or_config: Any) -> AbstractContextManager[FeatureExtractor]:
    is_path = isinstance(run_or_config, str | os.PathLike)
    if is_path and (is_url(run_or_config) or os.path.isdir(run_or_config)):
        return nullcontext(load_extractor(load(run_or_config)))
    return fit_extractor(load_config(run_or_config))
