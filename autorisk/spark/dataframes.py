"""The DataFrame API: `embed`, `features` and `score` of `autorisk.spark`."""

import os
from collections.abc import Mapping
from datetime import date

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql.pandas.types import to_arrow_type

from autorisk.artifacts.model_artifacts import ModelArtifacts
from autorisk.config import SamplesConfig, SourceConfig
from autorisk.config.columns import normalize_column_name
from autorisk.data.dataset import check_cutoffs_present, check_sources_support_cutoffs
from autorisk.data.schema import get_training_timestamp_kind
from autorisk.downstream.feature_extractor import FeatureExtractor, load_extractor
from autorisk.errors import InputError
from autorisk.estimators.ensembles import BEST
from autorisk.io.parsing.timestamps import TimestampKind
from autorisk.scoring.explain.wording import WordingLike, load_wording
from autorisk.scoring.results import ScoreOptions
from autorisk.scoring.scorecard import Scorecard
from autorisk.spark.executor import POSITION_COLUMN, replace_timezones
from autorisk.spark.job import InputFrames, SparkJob, unwrap_input_errors
from autorisk.spark.tasks import EmbedTask, FeaturesTask, ScoreTask, SparkTask

_UTC_NAMES = ("UTC", "Etc/UTC", "GMT")


def embed(
    run: str | os.PathLike[str],
    sources: Mapping[str, DataFrame],
    samples: DataFrame | None = None,
    *,
    as_of: str | date | None = None,
    precision: str = "fp32",
    target: str | None = None,
    allow_drift: bool = False,
    buckets: int | None = None,
) -> DataFrame:
    """Return a DataFrame with the columns of `autorisk embed`, in no particular row order.

    Args:
        run: A run directory, a model directory or a loaded `Run`.
        sources: The events of every source of the model, by name.
        samples: The rows to embed. By default there is one for each user.
        as_of: One cut-off for all samples.
        precision: `fp32` or `bf16`.
        target: Use the model that was fine-tuned on this target.
        allow_drift: Skip input validation, which otherwise runs immediately as a separate Spark job.
        buckets: Number of hash partitions of the users, by default `spark.sql.shuffle.partitions`. An executor holds
            one in memory at a time.
    """
    task = EmbedTask(target, precision, allow_drift)
    return _apply_task(_open_artifacts(run), sources, samples, task, as_of, buckets)


def features(
    run: str | os.PathLike[str],
    sources: Mapping[str, DataFrame],
    samples: DataFrame | None = None,
    *,
    as_of: str | date | None = None,
    buckets: int | None = None,
) -> DataFrame:
    """Return a DataFrame with the columns of `autorisk features`, in no particular row order. See `embed`."""
    artifacts = _open_artifacts(run)
    return _apply_task(artifacts, sources, samples, FeaturesTask(), as_of, buckets, load_extractor(artifacts))


def score(
    run: str | os.PathLike[str],
    sources: Mapping[str, DataFrame],
    samples: DataFrame | None = None,
    *,
    target: str | None = None,
    as_of: str | date | None = None,
    method: str = BEST,
    reasons: int = 0,
    wording: WordingLike = None,
    scorecard: Scorecard | None = None,
    allow_drift: bool = False,
    buckets: int | None = None,
) -> DataFrame:
    """Return a DataFrame with the columns of `autorisk score`, in no particular row order.

    `target`, `method`, `reasons`, `wording` and `scorecard` are as for `Run.score`, and the others as for `embed`.
    """
    artifacts = _open_artifacts(run)
    options = ScoreOptions(target, method, reasons, scorecard or Scorecard(), allow_drift, load_wording(wording))
    return _apply_task(artifacts, sources, samples, ScoreTask(artifacts, options), as_of, buckets)


def _open_artifacts(run: str | os.PathLike[str]) -> ModelArtifacts:
    return run if isinstance(run, ModelArtifacts) else ModelArtifacts(run)


def _apply_task(
    artifacts: ModelArtifacts,
    sources: Mapping[str, DataFrame],
    samples: DataFrame | None,
    task: SparkTask,
    as_of: str | date | None,
    bucket_count: int | None,
    extractor: FeatureExtractor | None = None,
) -> DataFrame:
    config = artifacts.read_table_config()
    if sources.keys() != config.sources.keys():
        raise InputError(f"sources: found {list(sources)}; pass a DataFrame for each of {list(config.sources)}")
    frames: InputFrames = {name: _select_columns(frame, config.sources[name]) for name, frame in sources.items()}
    if samples is not None:
        user_column = next(iter(config.sources.values())).user
        samples_config = config.samples or SamplesConfig.parse({"path": "", "user": user_column})
        config.samples = samples_config.model_copy(update={"path": "", "every": None, "where": {}, "skip": {}})
        frames[None] = samples
    elif as_of is None or not (config.samples and config.samples.every):
        # Periodic samples are retained with `as_of`, because they select the users who are active at that date.
        config.samples = None
    if as_of is None:
        check_cutoffs_present(artifacts.read_table_config(), config)
    else:
        check_sources_support_cutoffs(config.sources)

    session = next(iter(sources.values())).sparkSession
    if get_training_timestamp_kind(artifacts.schema) == TimestampKind.NAIVE:
        _check_naive_timestamps(session, frames, config.samples.as_of if config.samples else None)
    job = SparkJob(session, extractor or artifacts, config, frames, task, as_of, bucket_count)
    with unwrap_input_errors():
        job.validate_inputs()
    return job.build_results().drop(POSITION_COLUMN, *task.internal_columns)


def _select_columns(frame: DataFrame, source: SourceConfig) -> DataFrame:
    """Project `frame` onto the columns of `source`, so that Spark reads no others."""
    expected_columns = set(map(normalize_column_name, source.columns))
    columns = [column for column in frame.columns if normalize_column_name(column) in expected_columns]
    return frame.select([f"`{column.replace('`', '``')}`" for column in columns])


def _check_naive_timestamps(session: SparkSession, frames: InputFrames, as_of_column: str | None) -> None:
    """Reject a Spark `timestamp` column: for a model of naive times, it could mean UTC or the session's time zone."""
    timezone = session.conf.get("spark.sql.session.timeZone")
    if timezone in _UTC_NAMES:
        return
    for source_name, frame in frames.items():
        for field in frame.schema:
            if not source_name and field.name != as_of_column:
                continue
            data_type = to_arrow_type(field.dataType, timezone="UTC")
            if replace_timezones(data_type, None) != data_type:
                raise InputError(
                    f"{source_name or 'samples'}: column {field.name!r} depends on the session's time zone, "
                    f"{timezone}, and the model was trained on times without one; cast it to timestamp_ntz, or set "
                    "spark.sql.session.timeZone to UTC"
                )
