"""The two stages that run on executors: parse and partition rows by user, then validate or compute each bucket."""

import pickle
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from datetime import date
from typing import Any, NamedTuple
from uuid import uuid4

import numpy as np
import pyarrow as pa
from pyspark import TaskContext

from autorisk.data.dataset import Dataset
from autorisk.data.memory_dataset import MemoryDatasetBuilder
from autorisk.data.samples import SampleKeys, read_samples
from autorisk.data.schema import FittedSource
from autorisk.drift.input_validation import MAX_VALIDATED_USERS
from autorisk.io.parsing.timestamps import TimestampKind
from autorisk.scoring.sample_start import read_start_times
from autorisk.spark.shards import (
    Bucket,
    EventShard,
    SampleShard,
    coalesce_batches,
    concatenate_sample_shards,
    encode_shards,
    iter_buckets,
    partition_by_hash,
    serialize_batch,
)
from autorisk.spark.tasks import LoadedTask, ScoreTask, SparkTask, UserMatrices
from autorisk.utils.directory_contents import DirectoryContents, write_directory_contents
from autorisk.utils.temporary_directory import create_temporary_directory

SUMMARY_SCHEMA = "summary binary"
POSITION_COLUMN = "_position"  # sort key of a result, which restores the order of the samples
_POSITIONS_PER_PARTITION = 2**40

# State that a Python worker retains between Spark tasks: the current job's model, and the directory with its files.
_model_cache: dict[str, tuple[list[FittedSource], LoadedTask]] = {}
_model_directories = ExitStack()


@dataclass
class ReadStage:
    """Parses tables by the rules of the config, and partitions their rows into buckets."""

    dataset_builder: MemoryDatasetBuilder
    task: SparkTask
    as_of: str | date | None
    bucket_count: int

    def iter_event_shards(self, source_name: str, tables: Iterator[Any]) -> Iterator[pa.RecordBatch]:
        """Yield batches of `SHARD_SCHEMA` for `tables`, which are files or Arrow tables of one source."""
        position = _get_partition_offset()
        for table in tables:
            with create_temporary_directory() as temporary_directory:
                reader = self.dataset_builder.create_reader(source_name, table, temporary_directory)
                reader.row_count = position  # makes snapshot ids unique and ordered across partitions
                for batch in coalesce_batches(reader):
                    shards = {
                        bucket_index: EventShard(source_name, reader.timestamp_kinds, serialize_batch(batch.take(rows)))
                        for bucket_index, rows in partition_by_hash(batch["user"], self.bucket_count)
                    }
                    yield encode_shards(position, shards)
                    position += len(batch)
                position = max(position, reader.row_count)

    def iter_sample_shards(self, tables: Iterator[Any]) -> Iterator[pa.RecordBatch]:
        """Yield batches of `SHARD_SCHEMA` for `tables`, which are files or Arrow tables of samples."""
        position = _get_partition_offset()
        assert self.dataset_builder.config.samples
        for table in tables:
            samples_config = self.dataset_builder.config.samples.model_copy(update={"path": table})
            keys_config = samples_config if self.as_of is None else samples_config.model_copy(update={"as_of": None})
            keys = replace(read_samples(keys_config), weights=None, groups=None)
            user_matrices = self.task.read_user_matrices(samples_config)
            start_times = None
            if self.as_of is not None and isinstance(self.task, ScoreTask):
                start_times = read_start_times(samples_config)
            shards = {
                bucket_index: SampleShard(
                    keys=keys.select(rows),
                    positions=position + rows,
                    start_times=None if start_times is None else start_times[rows],
                    user_matrices={role: matrix[rows] for role, matrix in user_matrices.items()},
                )
                for bucket_index, rows in partition_by_hash(keys.user_ids, self.bucket_count)
            }
            yield encode_shards(position, shards)
            position += len(keys)


class _BucketInputs(NamedTuple):
    dataset: Dataset
    user_matrices: UserMatrices
    positions: np.ndarray


@dataclass
class ComputeStage:
    """Applies the task to the buckets of one partition, whose shards arrive sorted by bucket and position.

    Attributes:
        read_stage: The stage that produced the shards.
        model_contents: The files of the model directory.
        output_schema: Schema of the results, including `POSITION_COLUMN`.
        job_id: Key of this job's model in a worker's cache.
    """

    read_stage: ReadStage
    model_contents: DirectoryContents
    output_schema: pa.Schema
    job_id: str = field(default_factory=lambda: uuid4().hex)

    def iter_summaries(self, shards: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        """Yield each bucket's pickled `BatchSummary`. One bucket has too few users to be validated on its own."""
        max_user_count = -(-MAX_VALIDATED_USERS // self.read_stage.bucket_count)  # ceiling division
        for bucket in iter_buckets(shards):
            schema, task = self._load_model()
            inputs = self._build_inputs(schema, bucket)
            assert task.validator
            summary = task.validator.summarize_batch(inputs.dataset, inputs.user_matrices, max_user_count)
            yield pa.record_batch({"summary": pa.array([pickle.dumps(summary)], pa.binary())})

    def iter_results(self, shards: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        """Yield the results of each bucket's samples."""
        for bucket in iter_buckets(shards):
            schema, task = self._load_model()
            inputs = self._build_inputs(schema, bucket)
            if not len(inputs.dataset.samples):
                continue
            table = task.compute(inputs.dataset, inputs.user_matrices)
            table = table.append_column(POSITION_COLUMN, pa.array(inputs.positions))
            yield from table.cast(self.output_schema).to_batches()

    def _load_model(self) -> tuple[list[FittedSource], LoadedTask]:
        """Load the model once per Python worker. Its files are deleted at the worker's exit or its next job."""
        if self.job_id not in _model_cache:
            _model_cache.clear()
            _model_directories.close()
            directory = _model_directories.enter_context(create_temporary_directory())
            write_directory_contents(self.model_contents, directory)
            task = self.read_stage.task
            model = task.model_class(directory)
            _model_cache[self.job_id] = (model.schema, task.load(model))
        return _model_cache[self.job_id]

    def _build_inputs(self, schema: list[FittedSource], bucket: Bucket) -> _BucketInputs:
        builder = self.read_stage.dataset_builder

        def build_dataset(keys: SampleKeys | None) -> Dataset:
            as_of = self.read_stage.as_of
            return builder.build_dataset(schema, bucket.event_batches, bucket.timestamp_kinds, keys, as_of)

        if not bucket.sample_shards:
            # Without a samples table, each user of the bucket is a sample. With one, this bucket has no samples.
            has_samples_table = builder.config.samples and builder.config.samples.path is not None
            dataset = build_dataset(SampleKeys(pa.array([], pa.large_string())) if has_samples_table else None)
            return _BucketInputs(dataset, {}, np.zeros(len(dataset.samples), np.int64))

        samples = concatenate_sample_shards(bucket.sample_shards)
        dataset = build_dataset(samples.keys)
        rows: slice | np.ndarray = slice(None)
        if samples.start_times is not None:  # drop the samples that did not exist yet at the global cut-off
            rows = np.flatnonzero(samples.start_times <= dataset.samples.cutoff_times)
        user_matrices = {role: matrix[rows] for role, matrix in samples.user_matrices.items()}
        return _BucketInputs(dataset.select(rows), user_matrices, samples.positions[rows])


def iter_input_tables(batches: Iterator[pa.RecordBatch], timestamp_kind: TimestampKind | None) -> Iterator[pa.Table]:
    """Coalesce a DataFrame's batches, and remove the session time zone that Spark attaches to every timestamp."""
    timezone = None if timestamp_kind == TimestampKind.NAIVE else "UTC"
    for batch in coalesce_batches(batches):
        columns = [column.cast(replace_timezones(column.type, timezone)) for column in batch.columns]
        yield pa.table(columns, batch.schema.names)


def replace_timezones(data_type: pa.DataType, timezone: str | None) -> pa.DataType:
    """Return `data_type` with `timezone` in every timestamp that has a time zone, at any depth."""

    def replace_in_field(child: pa.Field) -> pa.Field:
        return child.with_type(replace_timezones(child.type, timezone))

    match data_type:
        case pa.TimestampType() if data_type.tz:
            return pa.timestamp(data_type.unit, timezone)
        case pa.StructType():
            return pa.struct(list(map(replace_in_field, data_type)))
        case pa.MapType():
            return pa.map_(replace_in_field(data_type.key_field), replace_in_field(data_type.item_field))
        case pa.ListType():
            return pa.list_(replace_in_field(data_type.value_field))
    return data_type


def _get_partition_offset() -> int:
    """Return the first position of the current Spark partition's range."""
    context = TaskContext.get()
    assert context
    return context.partitionId() * _POSITIONS_PER_PARTITION
