"""`autorisk compare`: compare the scorers of a champion and a challenger on the same labelled samples."""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np

from autorisk.api.run import Run, RunLike, load
from autorisk.config import ConfigLike
from autorisk.data.dataset import DataSelection, Dataset
from autorisk.data.event_store import DiskEventStore
from autorisk.data.labels import read_outcomes
from autorisk.data.splits import get_oot_start
from autorisk.downstream.scorer_lifecycle import load_or_fit_scorer
from autorisk.drift.input_validation import InputValidator
from autorisk.drift.measurement import get_last_event_times
from autorisk.errors import InputError
from autorisk.estimators.ensembles import BEST
from autorisk.evaluation.champion_challenger import ChallengerComparison, compare_predictions
from autorisk.scoring.feature_matrices import FeatureMatrixCache
from autorisk.scoring.repository import ScorerRepository
from autorisk.scoring.scorer import Scorer
from autorisk.scoring.training_overlap import mark_training_samples


class _ComparedModel(NamedTuple):
    run: Run
    repository: ScorerRepository
    scorer: Scorer


def compare(
    champion: RunLike,
    challenger: RunLike,
    config: ConfigLike | None = None,
    *,
    sources: Mapping[str, Any] | None = None,
    samples: Any = None,
    target: str | None = None,
    approval_rate: float = 0.8,
    allow_drift: bool = False,
) -> ChallengerComparison:
    """Compare the `best` scorers of two runs on the labelled samples that neither was fitted on.

    By default the samples are those of the run whose training period ends later. `config`, `sources`, `samples`,
    `target` and `allow_drift` are as for `Run.score`. A saved scorer is never refitted.

    Args:
        champion: The run in production.
        challenger: The run that might replace it.
        approval_rate: Fraction of the samples that each model approves in the swap-set analysis.
    """
    if not 0 < approval_rate < 1:
        raise InputError(f"approval_rate: found {approval_rate:g}; expected a value between 0 and 1, such as 0.8")
    runs = [load(champion), load(challenger)]
    repositories = [ScorerRepository(run, target, BEST) for run in runs]
    champion_model, challenger_model = (
        _ComparedModel(run, repository, load_or_fit_scorer(repository))
        for run, repository in zip(runs, repositories, strict=True)
    )
    metadata = champion_model.scorer.metadata
    challenger_metadata = challenger_model.scorer.metadata
    if (metadata.target, metadata.classes) != (challenger_metadata.target, challenger_metadata.classes):
        raise InputError(
            f"target: the champion predicts {metadata.target!r} {metadata.classes} and the challenger "
            f"{challenger_metadata.target!r} {challenger_metadata.classes}; compare two models of one target"
        )
    is_challenger_newer = (challenger_metadata.last_as_of or 0) >= (metadata.last_as_of or 0)
    older_run, newer_run = runs if is_challenger_newer else runs[::-1]

    with ExitStack() as stack:
        selection = DataSelection(config, sources, samples)
        dataset = stack.enter_context(newer_run.open_dataset(selection))
        older_dataset = stack.enter_context(older_run.open_dataset(_align_selection(older_run, selection, dataset)))
        _check_same_samples(older_dataset, dataset)
        champion_dataset = older_dataset if is_challenger_newer else dataset
        challenger_dataset = dataset if is_challenger_newer else older_dataset

        labels = read_outcomes(dataset.config, dataset.store, dataset.samples, metadata.target, metadata.classes)
        if labels is None:
            raise InputError(f"samples: have no target {metadata.target!r}; pass samples with their labels")
        test_mask = (
            labels.labeled_mask
            & _get_unseen_mask(champion_model, champion_dataset)
            & _get_unseen_mask(challenger_model, challenger_dataset)
        )
        test_indices = np.flatnonzero(test_mask)
        if not len(test_indices):
            raise InputError("samples: no labelled row is new to both models; pass more recent ones with --samples")
        champion_predictions = _predict(champion_model, champion_dataset, test_indices, allow_drift)
        challenger_predictions = _predict(challenger_model, challenger_dataset, test_indices, allow_drift)
    return compare_predictions(
        metadata.target,
        champion_predictions,
        challenger_predictions,
        y=labels.y[test_indices],
        weights=dataset.samples.get_weights(test_mask)[test_indices],
        clusters=dataset.samples.compute_clusters()[test_indices],
        approval_rate=approval_rate,
    )


def _align_selection(older_run: Run, selection: DataSelection, newer_dataset: Dataset) -> DataSelection:
    """Select the older run's data: the newer run's samples, and its files for each source with more recent events."""
    if selection.config is not None:
        return selection
    config = older_run.read_table_config().model_dump()
    newer_config = newer_dataset.config.model_dump()
    store_directory = older_run.run_directory.store_directory
    older_last_times = get_last_event_times(DiskEventStore(store_directory)) if store_directory.exists() else {}
    for name, last_time in get_last_event_times(newer_dataset.store).items():
        if name in config["sources"] and (name not in older_last_times or last_time > older_last_times[name]):
            config["sources"][name] |= {key: newer_config["sources"][name][key] for key in ("path", "table", "query")}
    sources = {name: table for name, table in (selection.sources or {}).items() if name in config["sources"]}
    return DataSelection(config | {"samples": newer_config["samples"], "split": None}, sources)


def _check_same_samples(first: Dataset, second: Dataset) -> None:
    has_same_users = first.samples.user_ids.equals(second.samples.user_ids)
    if not has_same_users or (first.samples.cutoff_times != second.samples.cutoff_times).any():
        raise InputError("samples: the two runs do not read the same rows; select the rows with --samples")


def _get_unseen_mask(model: _ComparedModel, dataset: Dataset) -> np.ndarray:
    """Return a mask of the samples that certainly leaked into neither the model's scorer nor its pretraining."""
    training_keys = model.repository.read_training_keys()
    is_training = mark_training_samples(training_keys, dataset.samples, model.scorer.metadata.last_as_of)
    is_unseen = ~is_training.fill_null(True).to_numpy(zero_copy_only=False) & ~model.run.get_seen_outcome_mask(dataset)
    oot_start = get_oot_start(model.run.read_table_config(), dataset.store.timestamp_kinds, dataset.samples)
    if oot_start is not None:
        is_unseen &= dataset.samples.cutoff_times >= oot_start
    return is_unseen


def _predict(model: _ComparedModel, dataset: Dataset, indices: np.ndarray, allow_drift: bool) -> np.ndarray:
    run = model.run
    metadata = model.scorer.metadata
    all_matrices = metadata.read_user_matrices(dataset.config.samples)
    user_matrices = {role: matrix[indices] for role, matrix in all_matrices.items()}
    dataset = dataset.select(indices)
    if not allow_drift:
        source_names = [source.name for source in run.schema]
        validator = InputValidator(source_names, run.references, metadata.feature_references, metadata.user_columns)
        try:
            validator.validate_batch(dataset, user_matrices)
        except InputError as error:
            raise InputError(f"{run.path}: {error}") from None
    return model.scorer.predict_in_chunks(FeatureMatrixCache(run, dataset, user_matrices))
