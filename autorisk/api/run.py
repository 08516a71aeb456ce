"""`Run`, the handle of a trained model in the Python API."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import date
from typing import Any

import pyarrow as pa

from autorisk.artifacts.embedder import iter_embedding_tables
from autorisk.artifacts.model_artifacts import ModelArtifacts
from autorisk.config import ConfigLike
from autorisk.data.dataset import DataSelection
from autorisk.drift.input_validation import InputValidator
from autorisk.estimators.ensembles import BEST
lazy from autorisk.downstream.batch_scoring import open_score_tables
lazy from autorisk.downstream.feature_extractor import load_extractor
lazy from autorisk.scoring.explain.wording import WordingLike, load_wording
lazy from autorisk.scoring.results import ScoreOptions
lazy from autorisk.scoring.scorecard import Scorecard


class Run(ModelArtifacts):
    """A run directory or a model directory, opened by `autorisk.load` or returned by `autorisk.train`."""

    def embed(
        self,
        config: ConfigLike | None = None,
        *,
        sources: Mapping[str, Any] | None = None,
        samples: Any = None,
        as_of: str | date | None = None,
        precision: str = "fp32",
        target: str | None = None,
        allow_drift: bool = False,
    ) -> pa.Table:
        """Compute the embedding of each sample. By default the samples and events are the run's own.

        Args:
            config: A config that names other data.
            sources: Replaces the events of some sources, by name. Each is a path, or a pandas or Arrow table.
            samples: Replaces the samples, with a path or a pandas or Arrow table.
            as_of: One cut-off for all samples.
            precision: `fp32`, or `bf16`, which is faster and less exact.
            target: Use the model that was fine-tuned on this target.
            allow_drift: Skip input validation, which rejects data that differs grossly from the training data.

        Returns:
            A row for each sample, in order: `user`, `id` and `as_of` if the samples have them, `events` and `vector`.
        """
        selection = DataSelection(config, sources, samples, as_of)
        with open_embedding_tables(self, selection, precision, target, allow_drift) as tables:
            return pa.concat_tables(tables)

    def features(
        self,
        config: ConfigLike | None = None,
        *,
        sources: Mapping[str, Any] | None = None,
        samples: Any = None,
        as_of: str | date | None = None,
    ) -> pa.Table:
        """Compute the named aggregates of each sample. The arguments are as for `embed`.

        Returns:
            A row for each sample, in order: its keys, then one float32 column for each aggregate, null if undefined.
        """
        extractor = load_extractor(self)
        with self.open_dataset(DataSelection(config, sources, samples, as_of)) as dataset:
            return pa.concat_tables(extractor.iter_tables(dataset))

    def describe_features(self) -> pa.Table:
        """Return the data dictionary of `features`: each column's source, field, statistic, window and unit."""
        return load_extractor(self).build_dictionary()

    def score(
        self,
        target: str | None = None,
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
    ) -> pa.Table:
        """Compute the score of each sample.

        The first call for a target and method fits a scorer on the training period, and saves it in the model
        directory. `config`, `sources`, `samples`, `as_of` and `allow_drift` are as for `embed`.

        Args:
            target: Required if the run has several targets.
            method: A method that `evaluate` lists.
            refit: Fit the scorer again on the current labels, even if one is saved.
            reasons: Number of reason codes for each score.
            wording: A YAML file or a mapping with custom text for the reason codes.
            scorecard: The scale on which probabilities are converted to points.

        Returns:
            A row for each sample, in order: its keys, its score, its reasons and its `flags`.
        """
        options = ScoreOptions(target, method, reasons, scorecard or Scorecard(), allow_drift, load_wording(wording))
        with open_score_tables(self, options, DataSelection(config, sources, samples, as_of), refit) as tables:
            return pa.concat_tables(tables)


type RunLike = str | os.PathLike[str] | Run


def load(path: RunLike) -> Run:
    """Open a run directory, or its `model` directory at any location or storage URL. No code in it is executed."""
    return path if isinstance(path, Run) else Run(path)


@contextmanager
def open_embedding_tables(
    run: Run, selection: DataSelection, precision: str, target: str | None, allow_drift: bool
) -> Iterator[Iterator[pa.Table]]:
    """Open and validate the selected data, and yield an iterator over the chunks of `Run.embed`'s result."""
    embedder = run.get_embedder(target)
    with run.open_dataset(selection) as dataset:
        if not allow_drift:
            InputValidator([source.name for source in run.schema], run.references).validate_batch(dataset, {})
        yield iter_embedding_tables(embedder, dataset, precision)
