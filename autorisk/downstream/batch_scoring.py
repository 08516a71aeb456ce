"""Score a table of samples, fitting the scorer first if the run does not have it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import pyarrow as pa

from autorisk.artifacts.model_artifacts import ModelArtifacts
from autorisk.data.dataset import DataSelection
from autorisk.downstream.labeled_dataset import open_labeled_dataset
from autorisk.downstream.scorer_lifecycle import ensure_explainers, fit_and_save_scorer
from autorisk.downstream.staleness import warn_if_stale
from autorisk.drift.batch_shift import warn_if_scores_shifted
from autorisk.scoring.feature_matrices import FeatureMatrixCache
from autorisk.scoring.results import ScoreOptions
from autorisk.scoring.sample_start import find_started_samples
from autorisk.scoring.scorer_cache import LoadedScorer, load_cached_scorer


@contextmanager
def open_score_tables(
    artifacts: ModelArtifacts, options: ScoreOptions, selection: DataSelection, refit: bool
) -> Iterator[Iterator[pa.Table]]:
    """Validate the selected data, and yield an iterator over chunks of its scores.

    Args:
        artifacts: A run, or a model directory that already has the scorer.
        options: The scorer to use, and what to return with its scores.
        selection: The samples and events to score.
        refit: Fit the scorer again, even if a current one is saved.
    """
    repository = options.get_repository(artifacts)
    needs_reasons = options.reasons > 0
    with ExitStack() as exit_stack:
        loaded = None if refit else load_cached_scorer(repository)
        training_features = None
        if loaded is None:
            labeled = exit_stack.enter_context(open_labeled_dataset(artifacts))
            scorer, training_features = fit_and_save_scorer(repository, labeled)
            loaded = LoadedScorer(repository, scorer)
        scorer = loaded.scorer
        if needs_reasons:
            ensure_explainers(repository, scorer)

        features: FeatureMatrixCache
        if training_features is not None and selection.is_default:
            features = training_features
            if needs_reasons:  # Fitting has read the user's columns, but not their unparsed text.
                features.update(scorer.metadata.read_user_matrices(features.dataset.config.samples, include_text=True))
        else:
            is_saved_scorer = training_features is None
            training_features = None  # Releases its matrices.
            dataset = exit_stack.enter_context(artifacts.open_dataset(selection))
            if is_saved_scorer:
                warn_if_stale(repository, scorer.metadata, dataset if selection.is_default else None)
            user_matrices = scorer.metadata.read_user_matrices(dataset.config.samples, include_text=needs_reasons)
            features = FeatureMatrixCache(artifacts, dataset, user_matrices)
        if selection.as_of is not None:
            features = features.select(find_started_samples(features.dataset))

        builder = loaded.get_result_builder(options)
        if not options.allow_drift:
            builder.validator.validate_batch(features.dataset, builder.get_user_matrices(features))
        tables = builder.iter_tables(features, loaded.training_keys)
        if not options.allow_drift:
            tables = warn_if_scores_shifted(tables, scorer.metadata.score_histogram, features.dataset)
        yield tables
