"""The output of `score` for each sample, which is the same in a file, over HTTP and on Spark."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from autorisk.artifacts.model_artifacts import ModelArtifacts
from autorisk.drift.input_validation import InputValidator
from autorisk.errors import InputError
from autorisk.estimators.ensembles import BEST, MatrixName
from autorisk.scoring.explain.reason_codes import Reason, ReasonGenerator, build_reason_columns
from autorisk.scoring.explain.wording import Wording
from autorisk.scoring.feature_matrices import FeatureMatrixCache
from autorisk.scoring.repository import ScorerRepository
from autorisk.scoring.scorecard import Scorecard
from autorisk.scoring.scorer import Scorer
from autorisk.scoring.training_overlap import mark_training_samples

MAX_REASONS = 20


@dataclass(frozen=True)
class ScoreOptions:
    """Which scorer to use, and what to return with its scores.

    Attributes:
        target: May be None if the model has only one target.
        method: The name of a method, or `best`.
        reasons: The maximum number of reasons for each sample.
        scorecard: Converts the probabilities of a binary target to points.
        allow_drift: Skip the validation of the inputs against the training distributions.
        wording: The user's texts and groups for reason codes.
    """

    target: str | None = None
    method: str = BEST
    reasons: int = 0
    scorecard: Scorecard = field(default_factory=Scorecard)
    allow_drift: bool = False
    wording: Wording = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not 0 <= self.reasons <= MAX_REASONS:
            raise InputError(f"reasons: found {self.reasons}; use a value from 0 to {MAX_REASONS}")

    def get_repository(self, artifacts: ModelArtifacts) -> ScorerRepository:
        """Return the repository of the requested scorer."""
        return ScorerRepository(artifacts, self.target, self.method)


class ResultBuilder:
    """Builds the output columns from a scorer's predictions.

    Attributes:
        validator: Compares inputs with the training distributions of the model and the scorer.
        provenance: The output columns that identify the method, the model and the scorer.
    """

    def __init__(self, artifacts: ModelArtifacts, scorer: Scorer, options: ScoreOptions) -> None:
        metadata = scorer.metadata
        source_names = [source.name for source in artifacts.schema]
        self.scorer = scorer
        self.options = options
        self.validator = InputValidator(
            source_names, artifacts.references, metadata.feature_references, metadata.user_columns
        )
        self.provenance = {
            "method": metadata.method,
            "fingerprint": metadata.pretrained_fingerprint,
            "scorer": metadata.fingerprint,
        }
        self._reason_generator: ReasonGenerator | None = None

    def compute_scores(self, features: FeatureMatrixCache) -> dict[str, np.ndarray]:
        """Return the score columns.

        These are `probability` and `points` for two classes, `probability_CLASS` for each of more than two, and
        `prediction` for a regression target.
        """
        classes = self.scorer.metadata.classes
        columns = self.scorer.predict(features).T
        if not classes:
            return {"prediction": columns[0]}
        if len(classes) == 2:
            return {"probability": columns[1], "points": self.options.scorecard.points(columns[1])}
        return {f"probability_{name}": column for name, column in zip(classes, columns, strict=True)}

    def compute_flags(self, features: FeatureMatrixCache) -> pa.Array:
        """Return the `flags` column, which lists each sample's out-of-range inputs."""
        return self.validator.compute_flags(features.dataset, self.get_user_matrices(features))

    def get_user_matrices(self, features: FeatureMatrixCache) -> dict[str, np.ndarray]:
        """Return the matrices of the user's baseline and features that the scorer reads, by role."""
        return {role: features[role] for role in self.scorer.metadata.user_columns}

    def get_reason_generator(self) -> ReasonGenerator:
        """Return the reason generator, creating it on first use.

        Raises:
            InputError: The scorer has no explainer, or `options.wording` names a code that it does not have.
        """
        if self._reason_generator is None:
            self._reason_generator = ReasonGenerator(self.scorer, self.options.wording)
        return self._reason_generator

    def compute_reasons(self, features: FeatureMatrixCache, count: int) -> list[list[Reason]]:
        """Return up to `count` reasons for each sample, largest effect first."""
        if not count:
            return [[] for _ in range(len(features.dataset.samples))]
        return self.get_reason_generator().explain(features, count)

    def iter_tables(self, features: FeatureMatrixCache, training_keys: pa.Table | None) -> Iterator[pa.Table]:
        """Return the output in chunks, in the order of the samples.

        Args:
            features: The samples to score.
            training_keys: The result of `ScorerRepository.read_training_keys`, for the `trained_on` column.
        """
        dataset = features.dataset
        trained_on = mark_training_samples(training_keys, dataset.samples, self.scorer.metadata.last_as_of)

        def score_chunk(indices: np.ndarray) -> pa.Table:
            order = np.argsort(dataset.user_indices[indices], kind="stable")  # The store is read fastest by user.
            table = self._build_table(features.select(indices[order]), trained_on.take(indices[order]))
            return table.take(np.argsort(order))

        return dataset.map_chunks(score_chunk)

    def _build_table(self, features: FeatureMatrixCache, trained_on: pa.Array) -> pa.Table:
        scores = self.compute_scores(features)  # First, because a forward pass also provides the event counts.
        event_counts = features[MatrixName.EVENT_COUNTS]
        reasons = self.compute_reasons(features, self.options.reasons)
        return pa.table(
            features.dataset.samples.get_key_columns()
            | {"events": event_counts, **scores, "trained_on": trained_on}
            | {name: pa.repeat(value, len(event_counts)) for name, value in self.provenance.items()}
            | build_reason_columns(reasons, self.options.reasons)
            | {"flags": self.compute_flags(features)}
        )
