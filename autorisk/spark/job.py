"""The driver's query plan: read, shuffle by user, then validate and compute.

It uses only DataFrames and `mapInArrow`, and no SparkContext, so that it also works over Spark Connect.
"""

import pickle
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import date
from functools import partial, reduce
from typing import Any

import numpy as np
import pyarrow as pa
from pyspark.errors import PySparkException
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql.pandas.types import from_arrow_schema

from autorisk.config import Config
from autorisk.data.memory_dataset import MemoryDatasetBuilder
from autorisk.data.samples import SampleKeys
from autorisk.data.schema import get_training_timestamp_kind
from autorisk.drift.input_validation import BatchSummary
from autorisk.errors import InputError
from autorisk.io.parsing.timestamps import TimestampKind
from autorisk.io.readers.table import list_source_partitions
from autorisk.spark.executor import POSITION_COLUMN, SUMMARY_SCHEMA, ComputeStage, ReadStage, iter_input_tables
from autorisk.spark.shards import SHARD_SCHEMA
from autorisk.spark.tasks import SparkModel, SparkTask
from autorisk.utils.directory_contents import read_directory_contents

# Target size of a bucket, measured in input file bytes.
_MAX_BUCKET_BYTES = 2**24
_MIN_BUCKET_BYTES = 2**20
_DEFAULT_SHUFFLE_PARTITIONS = 200

type InputFrames = dict[str | None, DataFrame]  # by source name, with the samples under None
type _ShardReader = Callable[[Iterator[Any]], Iterator[pa.RecordBatch]]


class SparkJob:
    """The lazily evaluated stages of one `embed`, `features` or `score` command.

    Args:
        session: The Spark session.
        model: The model, whose files are sent to the executors.
        config: Describes the tables.
        frames: DataFrames that replace the paths of some or all of those tables.
        task: The computation to apply.
        as_of: One cut-off for all samples.
        bucket_count: Number of hash partitions of the users. By default it follows from the input size.

    Attributes:
        shards: The shuffled input, which both `validate_inputs` and `build_results` read.
        result_schema: The Arrow schema of the task's results, without `POSITION_COLUMN`.
    """

    def __init__(
        self,
        session: SparkSession,
        model: SparkModel,
        config: Config,
        frames: InputFrames,
        task: SparkTask,
        as_of: str | date | None,
        bucket_count: int | None = None,
    ) -> None:
        builder = MemoryDatasetBuilder(config, model.schema)
        self._session = session
        self._frames = frames
        self._task = task
        self._timestamp_kind = get_training_timestamp_kind(model.schema)
        self._loaded_task = task.load(model)
        self.result_schema = self._infer_output_schema(model, builder, as_of)
        output_schema = self.result_schema.append(pa.field(POSITION_COLUMN, pa.int64()))

        sources = builder.config.sources
        files = {name: list_source_partitions(source) for name, source in sources.items() if name not in frames}
        input_bytes = sum(file.size_bytes for source_files in files.values() for file in source_files)
        bucket_count = bucket_count or self._select_bucket_count(input_bytes)
        read_stage = ReadStage(builder, task, as_of, bucket_count)
        shard_frames = [
            self._read_shards(name, partial(read_stage.iter_event_shards, name), files.get(name, []))
            for name in sources
        ]
        if config.samples and config.samples.path is not None:
            shard_frames.append(self._read_shards(None, read_stage.iter_sample_shards, [config.samples.path]))
        all_shards = reduce(lambda left, right: left.union(right), shard_frames)
        self.shards = all_shards.repartition(bucket_count, "bucket").sortWithinPartitions("bucket", "position")
        self._compute_stage = ComputeStage(read_stage, read_directory_contents(model.model_directory), output_schema)

    def validate_inputs(self) -> None:
        """Run input validation on the merged summaries of all buckets, unless the task allows drift."""
        validator = self._loaded_task.validator
        if self._task.allow_drift or not validator:
            return
        rows = self.shards.mapInArrow(self._compute_stage.iter_summaries, SUMMARY_SCHEMA).collect()
        if rows:
            summary = BatchSummary.merge([pickle.loads(row["summary"]) for row in rows])
            validator.validate_summary(summary)

    def build_results(self) -> DataFrame:
        """Return the unevaluated results, including `POSITION_COLUMN`."""
        schema = from_arrow_schema(self._compute_stage.output_schema, prefer_timestamp_ntz=True)
        return self.shards.mapInArrow(self._compute_stage.iter_results, schema)

    def _select_bucket_count(self, input_bytes: int) -> int:
        partition_count = parse_partition_count(self._session.conf.get("spark.sql.shuffle.partitions"))
        if self._frames:  # a DataFrame's size is unknown, and Spark users size their shuffles with this setting
            return partition_count
        return max(input_bytes // _MAX_BUCKET_BYTES, min(partition_count, 2 + input_bytes // _MIN_BUCKET_BYTES))

    def _read_shards(self, name: str | None, read: _ShardReader, files: list[Any]) -> DataFrame:
        """Apply `read` to the DataFrame of table `name` or, if there is none, to `files` with one task for each."""
        timestamp_kind = self._timestamp_kind  # the closures are pickled, so they must not capture `self`

        def read_frame(batches: Any) -> Iterator[pa.RecordBatch]:
            return read(iter_input_tables(batches, timestamp_kind))

        def read_files(batches: Any) -> Iterator[pa.RecordBatch]:
            return read(files[index] for batch in batches for index in batch["id"].to_pylist())

        if name in self._frames:
            return self._frames[name].mapInArrow(read_frame, SHARD_SCHEMA)
        return self._session.range(len(files), numPartitions=len(files)).mapInArrow(read_files, SHARD_SCHEMA)

    def _infer_output_schema(
        self, model: SparkModel, builder: MemoryDatasetBuilder, as_of: str | date | None
    ) -> pa.Schema:
        """Run the task on one sample without events. This also raises argument errors before any Spark job starts."""
        samples_config = builder.config.samples
        placeholder = pa.array(["anyone"])
        has_ids = samples_config and samples_config.id
        keys = SampleKeys(placeholder.cast(pa.large_string()), placeholder if has_ids else None)
        if not samples_config:
            self._task.read_user_matrices(None)  # raises if the scorer needs features
        elif samples_config.as_of and as_of is None:
            default_kind = TimestampKind.ZONED if samples_config.timezone else TimestampKind.NAIVE
            keys.as_of = np.zeros(1, np.int64)
            keys.timestamp_kind = self._timestamp_kind or default_kind
        dataset = builder.build_dataset(model.schema, {}, {}, keys, as_of)
        table = self._loaded_task.compute(dataset, self._task.create_example_matrices())
        return table.schema


def parse_partition_count(setting: str | None) -> int:
    """Return the value of `spark.sql.shuffle.partitions`, or Spark's default if it is unset or `auto` (Databricks)."""
    return int(setting) if setting and setting.isdecimal() else _DEFAULT_SHUFFLE_PARTITIONS


@contextmanager
def unwrap_input_errors() -> Iterator[None]:
    """Re-raise an executor's `InputError`, which reaches the driver only as the text of a traceback."""
    try:
        yield
    except PySparkException as error:
        class_names = "|".join(
            re.escape(f"{cls.__module__}.{cls.__qualname__}") for cls in _list_subclasses(InputError)
        )
        if match := re.search(f"(?:{class_names}): (.*)", str(error)):
            raise InputError(match[1]) from None
        raise


def _list_subclasses(base: type[Exception]) -> list[type[Exception]]:
    """Return `base` and all its direct and indirect subclasses."""
    return [base, *(cls for subclass in base.__subclasses__() for cls in _list_subclasses(subclass))]
