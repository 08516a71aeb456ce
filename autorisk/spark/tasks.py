"""The computations that executors can apply to a bucket of users. A task is created on the driver and pickled."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np
import pyarrow as pa

from autorisk.artifacts.embedder import iter_embedding_tables
from autorisk.artifacts.model_artifacts import ModelArtifacts
from autorisk.config import SamplesConfig
from autorisk.data.dataset import Dataset
from autorisk.downstream.feature_extractor import FeatureExtractor
from autorisk.downstream.scorer_lifecycle import load_or_fit_scorer
from autorisk.drift.input_validation import InputValidator
from autorisk.features.user_features import RAW_TEXT_INPUT
from autorisk.scoring.feature_matrices import FeatureMatrixCache
from autorisk.scoring.results import ResultBuilder, ScoreOptions

type SparkModel = ModelArtifacts | FeatureExtractor
type UserMatrices = dict[str, np.ndarray]  # the encoded features and baseline, by role


class LoadedTask(NamedTuple):
    """A task whose model is in memory."""

    validator: InputValidator | None
    compute: Callable[[Dataset, UserMatrices], pa.Table]


class SparkTask[Model: SparkModel](ABC):
    """A computation on the samples of one bucket.

    Attributes:
        model_class: Opens the model directory on an executor.
        internal_columns: Columns of the results that the driver checks, and that are not in the output.
        allow_drift: Whether input validation is skipped.
    """

    model_class: ClassVar[type[SparkModel]] = ModelArtifacts
    internal_columns: ClassVar[tuple[str, ...]] = ()
    allow_drift: bool

    def read_user_matrices(self, samples_config: SamplesConfig | None) -> UserMatrices:
        """Read the columns of the samples that the task needs besides their keys. By default there are none."""
        return {}

    def create_example_matrices(self) -> UserMatrices:
        """Return matrices with one typical row, from which the output schema can be computed."""
        return {}

    @abstractmethod
    def load(self, model: Model, /) -> LoadedTask:
        """Load what the task needs from `model`."""


class FeaturesTask(SparkTask[FeatureExtractor]):
    """Computes the named aggregates."""

    model_class = FeatureExtractor
    internal_columns = ("events",)
    allow_drift = True

    def load(self, extractor: FeatureExtractor) -> LoadedTask:
        """Return the computation. Its column `events` is 1 for a sample that has any event."""

        def compute_features(dataset: Dataset, user_matrices: UserMatrices) -> pa.Table:
            event_counts = np.concatenate([chunk.lengths for chunk in dataset.iter_sequences(1)])
            return pa.concat_tables(extractor.iter_tables(dataset)).append_column("events", pa.array(event_counts))

        return LoadedTask(None, compute_features)


@dataclass
class EmbedTask(SparkTask[ModelArtifacts]):
    """Computes embeddings. The attributes are the arguments of `autorisk.embed`."""

    target: str | None
    precision: str
    allow_drift: bool

    def load(self, artifacts: ModelArtifacts) -> LoadedTask:
        """Load the network."""
        embedder = artifacts.get_embedder(self.target)

        def compute_embeddings(dataset: Dataset, user_matrices: UserMatrices) -> pa.Table:
            return pa.concat_tables(iter_embedding_tables(embedder, dataset, self.precision))

        validator = InputValidator([source.name for source in artifacts.schema], artifacts.references)
        return LoadedTask(validator, compute_embeddings)


class ScoreTask(SparkTask[ModelArtifacts]):
    """Computes scores. The constructor runs on the driver, and fits the scorer if it is missing or `refit` is set."""

    def __init__(self, artifacts: ModelArtifacts, options: ScoreOptions, refit: bool = False) -> None:
        repository = options.get_repository(artifacts)
        self._metadata = load_or_fit_scorer(repository, refit).metadata
        self._training_keys = repository.read_training_keys()
        self._options = options
        self.allow_drift = options.allow_drift

    def read_user_matrices(self, samples_config: SamplesConfig | None) -> UserMatrices:
        """Read the features and the baseline that the scorer needs."""
        return self._metadata.read_user_matrices(samples_config, self._options.reasons > 0)

    def create_example_matrices(self) -> UserMatrices:
        """Return matrices with one typical row, from which the output schema can be computed."""
        matrices = {role: np.array([row]) for role, row in self._metadata.typical_values.items()}
        column_names = [name for specs in self._metadata.user_columns.values() for name in specs]
        return matrices | {RAW_TEXT_INPUT: np.array([column_names])}

    def load(self, artifacts: ModelArtifacts) -> LoadedTask:
        """Load the scorer."""
        scorer = load_or_fit_scorer(self._options.get_repository(artifacts))
        builder = ResultBuilder(artifacts, scorer, self._options)

        def compute_scores(dataset: Dataset, user_matrices: UserMatrices) -> pa.Table:
            features = FeatureMatrixCache(artifacts, dataset, user_matrices)
            return pa.concat_tables(builder.iter_tables(features, self._training_keys))

        return LoadedTask(builder.validator, compute_scores)
