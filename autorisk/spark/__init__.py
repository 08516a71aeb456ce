"""Inference on Spark executors: `embed`, `features` and `score` map DataFrames to a DataFrame."""

from importlib.util import find_spec

from autorisk.errors import InputError
lazy from autorisk.spark.dataframes import embed, features, score

__all__ = ["embed", "features", "score"]


class SparkNotInstalledError(InputError, ModuleNotFoundError):
    """The optional dependency pyspark is not installed."""


if not find_spec("pyspark"):
    raise SparkNotInstalledError(
        "spark: needs the package pyspark, and Java; in a clone, run `pip install '.[pyspark]'`"
    )
