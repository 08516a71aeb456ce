"""Pretrain a model on an event store, with the tasks of its config."""

import logging
import math
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch

from autorisk import ranks
from autorisk.artifacts.lineage import describe_lineage
from autorisk.artifacts.model_artifacts import ModelArtifacts
from autorisk.artifacts.run_directory import RunDirectory
from autorisk.batch import Batch
from autorisk.config import Config, TrainSettings
from autorisk.data.event_store import DiskEventStore
from autorisk.model.embedding_model import EmbeddingModel
from autorisk.model.inputs.feature_cache import open_feature_cache
from autorisk.model.inputs.temporal_features import FeatureCache
from autorisk.model.settings import resolve_model_settings, resolve_tasks
from autorisk.plugins import Task
from autorisk.training.checkpoint import Checkpoint
from autorisk.training.initialization import fit_temporal_featurizer, initialize_model
from autorisk.training.output_projection import fit_output_projection
from autorisk.training.pretrain_loop import PretrainLoop
from autorisk.training.pretrain_module import PretrainModule
from autorisk.training.runtime import Runtime
from autorisk.training.samplers.base import BatchSampler
from autorisk.training.samplers.causal import CausalSampler
from autorisk.training.samplers.window import WindowSampler
from autorisk.training.scaling import choose_step_count, fill_encoder_size, scale_model_settings
from autorisk.training.splits import compute_seen_until, read_labeled_samples, split_users
from autorisk.training.stopping import StoppingCriteria
from autorisk.training.warm_start import WarmStart
from autorisk.utils.devices import retain_freed_memory, select_device

_MAX_VALIDATION_BATCHES = 4
_MAX_CAUSAL_VALIDATION_BATCHES = 12  # Causal batches are smaller.
_MAX_VALIDATION_EPOCHS = 8  # More batches would only repeat the same few users.
_INITIALIZATION_BATCH_COUNT = 6
_TRAINING_STREAM = 0
_VALIDATION_STREAM = 1

log = logging.getLogger(__name__)


class PretrainResult(NamedTuple):
    """The result of `pretrain`.

    Attributes:
        model: The trained model.
        saved_tasks: The tasks whose weights belong in the model directory.
        summary: Entries of train.json.
        seen_until: For a causal or warm-started model, the timestamp from which it saw no events of each user.
    """

    model: EmbeddingModel
    saved_tasks: dict[str, Task]
    summary: dict[str, Any]
    seen_until: np.ndarray | None


def pretrain(
    config: Config, store: DiskEventStore, run_directory: RunDirectory, previous_model: ModelArtifacts | None = None
) -> PretrainResult:
    """Train a model, resuming from the run's checkpoint if there is one. Every rank must call this.

    Args:
        config: The run's config.
        store: The prepared training store.
        run_directory: Receives the checkpoint and the TensorBoard logs.
        previous_model: A finished run to warm-start from.
    """
    retain_freed_memory()
    training_users, _ = split_users(store, config.train.seed)
    model, warm_start = _create_model(config, store, training_users, previous_model)
    if not model.is_trainable:
        empty_summary = {"events_seen": 0, "train_seconds": 0.0, "steps": 0, "validation_loss": None}
        return PretrainResult(model, {}, {**empty_summary, "curve": [], "saw_labels": False}, None)
    featurizer = model.temporal_featurizer
    needs_cache = config.train.max_steps != 0
    with open_feature_cache(store, featurizer) if featurizer and needs_cache else nullcontext() as feature_cache:
        return _train_model(model, config, store, run_directory, previous_model, warm_start, feature_cache)


def _train_model(
    model: EmbeddingModel,
    config: Config,
    store: DiskEventStore,
    run_directory: RunDirectory,
    previous_model: ModelArtifacts | None,
    warm_start: WarmStart | None,
    feature_cache: FeatureCache | None,
) -> PretrainResult:
    settings = config.train
    enabled_tasks = resolve_tasks(config)
    training_users, validation_users = split_users(store, settings.seed)
    needs_labels = any(task.task_class.labelled for task in enabled_tasks.values())
    labels = read_labeled_samples(config, store) if needs_labels else None
    module = PretrainModule(model, enabled_tasks, labels.class_counts if labels else [])
    model.network.encoder.checkpointing = settings.gradient_checkpointing
    tasks = list(module.tasks.values())
    featurizer = model.temporal_featurizer
    seen_until, sees_outcomes = compute_seen_until(config, store) if featurizer else (None, False)

    def create_sampler(user_indices: np.ndarray, stream: int) -> BatchSampler:
        if featurizer and seen_until is not None:
            return CausalSampler(
                store, user_indices, config, tasks, stream, labels, featurizer, seen_until, feature_cache
            )
        return WindowSampler(store, user_indices, config, tasks, stream, labels)

    sampler = create_sampler(training_users, _TRAINING_STREAM)
    batches_per_step = settings.accumulate * ranks.get_world_size()
    forecasts_outcomes = sees_outcomes and any(task.causal for task in tasks)
    stopping = _create_stopping_criteria(settings, sampler, batches_per_step, forecasts_outcomes)
    validation_batches = _sample_validation_batches(create_sampler, store, validation_users, bool(featurizer))

    lineage = describe_lineage(previous_model)
    checkpoint = Checkpoint(run_directory.checkpoint_path, {**store.fingerprint, **lineage})
    stored_runtime = checkpoint.restore(module, stopping)
    stopping.synchronize_time()
    runtime = Runtime.select(settings, module, stopping, sampler.events_per_batch)
    if stored_runtime:
        log.info("Resuming after step %d", stopping.state.step_count)
        if stored_runtime.device == runtime.device:
            runtime = stored_runtime
    else:
        _initialize_module(module, store, training_users, sampler, settings.seed, warm_start)
    if runtime.uses_cuda_graph or (runtime.is_compiled and featurizer):
        sampler.enable_static_shapes()
    runtime.compile(model.network, sampler[0])
    stopping.synchronize_time()

    loop = PretrainLoop(module.to(runtime.device), settings, stopping, runtime, checkpoint, validation_batches)
    state = stopping.state
    # A new run takes at least one step, even if its initialization used up the time limit.
    if stopping.progress < 1 or (state.step_count == 0 and stopping.max_steps != 0):
        loop.train(sampler, run_directory.log_directory)
    else:
        state.curve.append({"step": state.step_count, "seconds": stopping.elapsed_seconds, **loop.validate()})
    if checkpoint.best:
        module.load_state_dict(checkpoint.best.weights)
    if ranks.get_rank() == 0:
        task_weights = [weights for task in tasks if (weights := task.reader()) is not None]
        with torch.compiler.set_stance("force_eager"):  # Its batches vary in shape.
            fit_output_projection(
                model, store, training_users, settings.seed, runtime.precision == "bf16", task_weights
            )

    summary = {
        **_summarize_progress(stopping, checkpoint),
        "epochs": state.step_count * batches_per_step / sampler.batches_per_epoch,
        "training_users": len(training_users),
        "validation_users": len(validation_users),
        "saw_labels": needs_labels,
        "ranks": ranks.get_world_size(),
        **runtime.to_state(),
        **lineage,
        "curve": state.curve,
    }
    if warm_start:
        own_seen_until = store.training_cutoffs.min(axis=1) if seen_until is None else seen_until
        seen_until = np.maximum(warm_start.seen_until, own_seen_until)
    saved_tasks = {name: task for name, task in module.tasks.items() if task.saved}
    return PretrainResult(model, saved_tasks, summary, seen_until)


def _create_model(
    config: Config, store: DiskEventStore, training_users: np.ndarray, previous_model: ModelArtifacts | None
) -> tuple[EmbeddingModel, WarmStart | None]:
    """Create a randomly initialized model, and the warm start that will overwrite its weights, if any."""
    if previous_model:
        size = {name: getattr(previous_model.settings, name, None) for name in ("blocks", "embedding")}
        scaled_settings = fill_encoder_size(config.model, size)
    else:
        device_type = select_device(config.train.device).type
        scaled_settings = scale_model_settings(config.model, int(store.training_event_counts.sum()), device_type)
    model_settings = resolve_model_settings(config.model_copy(update={"model": scaled_settings}))
    warm_start = None
    featurizer = None
    if previous_model:
        warm_start = WarmStart(previous_model, config, model_settings, store)
        featurizer = warm_start.remap_temporal_featurizer(store.schema)
    elif model_settings.causal:
        featurizer = fit_temporal_featurizer(store, training_users, model_settings)
    torch.manual_seed(config.train.seed)
    return EmbeddingModel(store.schema, model_settings, featurizer), warm_start


def _initialize_module(
    module: PretrainModule,
    store: DiskEventStore,
    training_users: np.ndarray,
    sampler: BatchSampler,
    seed: int,
    warm_start: WarmStart | None,
) -> None:
    """Apply the data-dependent initialization of a run that does not resume."""
    if ranks.get_rank() == 0:  # DDP broadcasts rank 0's parameters.
        initialize_model(module.model, store, training_users, seed)
    # Every rank fits these buffers on the same batches, because DDP does not synchronize buffers.
    batches = [module.add_device_features(sampler[index]) for index in range(_INITIALIZATION_BATCH_COUNT)]
    module.model.network.readout.start_from(batches)
    for task in module.tasks.values():
        task.start_from(batches)
    if warm_start:
        warm_start.copy_weights(module.model, module.tasks)


def _create_stopping_criteria(
    settings: TrainSettings, sampler: BatchSampler, batches_per_step: int, forecasts_outcomes: bool
) -> StoppingCriteria:
    """Return the config's limits. Without any, or if outcomes could be memorized, the data decides the step limit."""
    max_steps = settings.max_steps
    if max_steps is None and (settings.max_minutes is None or forecasts_outcomes):
        max_steps = choose_step_count(
            steps_per_epoch=sampler.batches_per_epoch / batches_per_step,
            slots_per_step=sampler.slots_per_batch * batches_per_step,
            device_type=select_device(settings.device).type,
            sees_outcomes=forecasts_outcomes,
        )
        if forecasts_outcomes:
            log.info("Training for at most %s steps, as it sees the outcomes of some samples", f"{max_steps:,}")
    return StoppingCriteria(max_steps, settings.max_minutes and 60 * settings.max_minutes)


def _sample_validation_batches(
    create_sampler: Callable[[np.ndarray, int], BatchSampler],
    store: DiskEventStore,
    validation_users: np.ndarray,
    is_causal: bool,
) -> list[Batch]:
    """Return the fixed validation batches on rank 0, and none on other ranks."""
    if not len(validation_users) or ranks.get_rank() > 0:
        return []
    sampler = create_sampler(validation_users, _VALIDATION_STREAM)
    max_event_count = _MAX_VALIDATION_EPOCHS * store.training_event_counts[validation_users].sum()
    max_batch_count = _MAX_CAUSAL_VALIDATION_BATCHES if is_causal else _MAX_VALIDATION_BATCHES
    batch_count = min(max_batch_count, math.ceil(max_event_count / sampler.events_per_batch))
    return [sampler[batch_index] for batch_index in range(batch_count)]


def _summarize_progress(stopping: StoppingCriteria, checkpoint: Checkpoint) -> dict[str, Any]:
    """Return the entries of train.json on the amount of training, and on the step whose weights are used."""
    state = stopping.state
    final_point = state.curve[-1] if state.curve else {}
    best = checkpoint.best
    return {
        "events_seen": state.event_count,
        "train_seconds": stopping.local_seconds,
        "steps": state.step_count,
        "stopped_by_time": stopping.max_steps is None or state.step_count < stopping.max_steps,
        "kept_step": best.step if best else final_point.get("step", state.step_count),
        "validation_loss": best.validation_loss if best else final_point.get("validation_loss"),
        "longest_sequence": state.max_sequence_length,
    }
