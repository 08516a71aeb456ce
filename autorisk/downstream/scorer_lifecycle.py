"""Fit, save and replace the scorer of a `ScorerRepository`."""

import logging
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from threadpoolctl import threadpool_limits

from autorisk.downstream.card_metrics import update_card_metrics
from autorisk.downstream.constraints import OMITTED_ESTIMATORS_NOTE
from autorisk.downstream.cross_finetune import load_or_finetune_logits
from autorisk.downstream.fit_explainers import fit_explainer, fit_field_effects
from autorisk.downstream.fit_scorer import fit_drift_references, fit_scorer, requires_finetuning
from autorisk.downstream.labeled_dataset import LabeledDataset, open_labeled_dataset
from autorisk.downstream.sample_selection import select_targets
from autorisk.downstream.staleness import warn_if_stale
from autorisk.downstream.training_features import TrainingFeatures
from autorisk.errors import InputError
from autorisk.estimators.ensembles import BEST, EVERYTHING, serialize_estimators
from autorisk.scoring.feature_matrices import FeatureMatrixCache
from autorisk.scoring.repository import NoScorerError, ScorerRepository
from autorisk.scoring.scorer import Scorer
from autorisk.scoring.scorer_format import (
    ESTIMATORS_FILE,
    EXPLAINER_FILE,
    FIELD_EFFECTS_FILE,
    SCORER_FORMAT,
    STACK_BIAS_KEY,
    STACK_WEIGHTS_KEY,
)
from autorisk.utils.array_io import save_arrays
from autorisk.utils.atomic_io import atomic_write, remove_path

logger = logging.getLogger(__name__)


def load_or_fit_scorer(repository: ScorerRepository, refit: bool = False) -> Scorer:
    """Return the saved scorer. If it is missing or outdated, or with `refit`, fit it on the run's own data first."""
    scorer = None if refit else repository.load()
    if scorer is None:
        with open_labeled_dataset(repository.artifacts) as labeled:
            scorer, _ = fit_and_save_scorer(repository, labeled)
    else:
        warn_if_stale(repository, scorer.metadata)
    return scorer


def fit_and_save_scorer(repository: ScorerRepository, labeled: LabeledDataset) -> tuple[Scorer, TrainingFeatures]:
    """Fit a scorer, save it as the repository's current version, and update the model card.

    Returns:
        The scorer, and the feature matrices of `labeled`, which the caller can reuse to score the same samples.

    Raises:
        NoScorerError: The target does not exist, or has too few labels.
    """
    artifacts = repository.artifacts
    try:
        [labels] = select_targets(labeled, [repository.target])
    except InputError as error:
        raise NoScorerError(str(error)) from None
    with artifacts.run_directory.lock():
        features = TrainingFeatures(labeled)
        if features.constraints.named_inputs_only:
            logger.warning(OMITTED_ESTIMATORS_NOTE)
        elif repository.method in (BEST, EVERYTHING) or requires_finetuning(repository.method):
            load_or_finetune_logits(labeled, [labels], replace_stale=True)
        finetuned = artifacts.load_finetuned(repository.target)
        with threadpool_limits(1, "blas"):  # The order of a parallel sum depends on the number of threads.
            scorer = fit_scorer(labeled, features, labels, repository.method, finetuned)
        training_keys = pa.table(labeled.dataset.samples.get_key_columns()).filter(labels.training_mask)
        _save_new_version(repository, scorer, training_keys)
        update_card_metrics(artifacts.model_directory)
    class_note = f", for class {labels.classes[1]!r}" if labels.is_binary else ""
    logger.info("Fitted %s on %s labels%s", scorer.metadata.method, f"{labels.training_mask.sum():,}", class_note)
    return scorer, features


def ensure_explainers(repository: ScorerRepository, scorer: Scorer) -> None:
    """Fit the explainers and the drift references of a scorer that has none, in memory. Its scores do not change.

    Only a scorer of format 2 lacks them.

    Raises:
        InputError: They are missing, and the model directory is outside its run.
    """
    if scorer.explainer:
        return
    artifacts = repository.artifacts
    if not repository.can_fit:
        raise InputError(
            f"{artifacts.path}: its scorer was saved by an earlier release, without what reasons and the monitor "
            "need; give the run that it came from, or copy the model directory again after `autorisk score --refit`"
        )
    metadata = scorer.metadata
    ensemble = scorer.ensemble
    with open_labeled_dataset(artifacts) as labeled:
        [labels] = select_targets(labeled, [repository.target])
        ensemble.aggregates = TrainingFeatures(labeled).aggregates
        features = FeatureMatrixCache(artifacts, labeled.dataset, metadata.read_user_matrices(labeled.samples_config))
        base_logits = ensemble.compute_base_logits(features)
        scorer.explainer = fit_explainer(ensemble, features, labels, base_logits)
        scorer.field_effects = fit_field_effects(ensemble, scorer.explainer, features, labels)

        # The out-of-fold scores were not saved. Those of the held-out samples are the closest substitute.
        rows = np.flatnonzero(labeled.held_out_mask if labeled.held_out_mask.any() else labels.training_mask)
        predictions = scorer.stack.predict(base_logits)[rows]
        references, histogram = fit_drift_references(features, metadata.user_columns, rows, predictions)
    scorer.metadata = replace(
        metadata, monitored_columns=metadata.user_columns, feature_references=references, score_histogram=histogram
    )


def _save_new_version(repository: ScorerRepository, scorer: Scorer, training_keys: pa.Table) -> None:
    """Save `scorer` and then delete the previous versions, so that a complete one exists at every point."""
    previous_directories = repository.list_directories()
    directory = repository.get_next_directory()
    with atomic_write(repository.get_training_keys_path(directory)) as temporary_path:
        pq.write_table(training_keys, temporary_path)
    scorer.metadata.fingerprint = _write_scorer(scorer, directory)
    for previous_directory in previous_directories:
        remove_path(previous_directory)
        remove_path(repository.get_training_keys_path(previous_directory))


def _write_scorer(scorer: Scorer, directory: Path) -> str:
    """Write the files that `load_scorer` reads into a new directory, and return their fingerprint."""
    ensemble = scorer.ensemble
    assert ensemble.aggregates and scorer.explainer
    arrays = {STACK_WEIGHTS_KEY: ensemble.stack.weights, STACK_BIAS_KEY: ensemble.stack.bias}
    for name, estimators in ensemble.estimators.items():
        arrays |= serialize_estimators(name, estimators)
    metadata_state = scorer.metadata.to_state()
    with SCORER_FORMAT.write_directory(directory, metadata_state) as temporary_directory:
        save_arrays(temporary_directory / ESTIMATORS_FILE, arrays)
        ensemble.aggregates.save(temporary_directory)
        save_arrays(temporary_directory / EXPLAINER_FILE, scorer.explainer.to_state())
        if scorer.field_effects:
            save_arrays(temporary_directory / FIELD_EFFECTS_FILE, scorer.field_effects.to_state())
        if ensemble.finetuned and ensemble.uses_finetuned:
            # The scorer keeps a copy, because a refit replaces the run's fine-tuned model before the scorer.
            shutil.copytree(ensemble.finetuned.directory, temporary_directory, dirs_exist_ok=True)
    return metadata_state["fingerprint"]
