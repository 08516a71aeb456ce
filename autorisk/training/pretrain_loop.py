"""The work between pretraining steps: logging, validation, checkpointing and handling SIGINT."""

import logging
import math
import signal
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch
from lightning.fabric.loggers import TensorBoardLogger
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn
from torch import Tensor

from autorisk import ranks
from autorisk.batch import Batch
from autorisk.config import TrainSettings
from autorisk.errors import InputError
from autorisk.training.checkpoint import BestWeights, Checkpoint
from autorisk.training.dataloader import load_batches
from autorisk.training.pretrain_module import PretrainModule
from autorisk.training.runtime import Runtime
from autorisk.training.samplers.base import BatchSampler
from autorisk.training.stopping import StoppingCriteria
from autorisk.training.trainer import BatchMetrics, Trainer, create_optimizer, seed_batch
from autorisk.utils.devices import move_to_device

_DEFAULT_LEARNING_RATE = 2e-3
_DEFAULT_CAUSAL_LEARNING_RATE = 4e-3
_VALIDATIONS_PER_RUN = 5
_MAX_CURVE_POINTS = 1000
_MIN_LOG_INTERVAL_STEPS = 10  # Reading a loss synchronizes with the GPU.
_UNLIMITED_STEP_COUNT = 2**40

log = logging.getLogger(__name__)


class PretrainLoop:
    """Drives a `Trainer` on every rank. Only rank 0 logs, validates and saves checkpoints."""

    def __init__(
        self,
        module: PretrainModule,
        settings: TrainSettings,
        stopping: StoppingCriteria,
        runtime: Runtime,
        checkpoint: Checkpoint,
        validation_batches: list[Batch],
    ) -> None:
        self._module = module
        self._settings = settings
        self._stopping = stopping
        self._runtime = runtime
        self._checkpoint = checkpoint
        self._validation_batches = validation_batches
        is_causal = module.model.temporal_featurizer is not None
        self._learning_rate = settings.lr or (_DEFAULT_CAUSAL_LEARNING_RATE if is_causal else _DEFAULT_LEARNING_RATE)
        # Forecasting can overfit a few thousand users, so a causal model defaults to its best weights.
        self._keeps_best_weights = settings.keep == "best" if settings.keep else is_causal
        self._step_event_count = 0  # In this rank's batches of the current step.
        self._received_sigint = False

    def train(self, sampler: BatchSampler, log_directory: Path) -> None:
        """Train until the stopping criteria are met, and write TensorBoard logs to `log_directory`.

        Raises:
            KeyboardInterrupt: After SIGINT, once the step is complete and a checkpoint is saved.
            InputError: If the loss or the weights become non-finite.
        """
        stopping = self._stopping
        trainer = self._create_trainer(sampler)
        log_interval = max(_MIN_LOG_INTERVAL_STEPS, (stopping.max_steps or 0) // _MAX_CURVE_POINTS)
        is_main_process = ranks.get_rank() == 0
        if not stopping.state.curve and self._validation_batches:
            stopping.state.curve.append({"step": 0, "seconds": stopping.elapsed_seconds, **self.validate()})
        pending_metrics: list[BatchMetrics] = []
        last_save_seconds = stopping.elapsed_seconds
        validation_count = int(stopping.progress * _VALIDATIONS_PER_RUN)
        with _handle_sigint(self._request_stop), _open_metrics_logger(log_directory) as log_point:
            for step_metrics, progress in trainer.iter_steps(self._iter_step_batches(sampler)):
                local_counts = torch.tensor([self._step_event_count, self._received_sigint])
                event_count, is_interrupted = ranks.all_reduce_sum(local_counts).tolist()
                stopping.state.event_count += event_count
                if is_main_process:
                    pending_metrics += step_metrics
                    seconds_since_save = stopping.elapsed_seconds - last_save_seconds
                    should_save = is_interrupted or seconds_since_save >= self._settings.checkpoint_seconds
                    should_validate = int(progress * _VALIDATIONS_PER_RUN) > validation_count
                    if should_save or should_validate or stopping.state.step_count % log_interval == 0:
                        log_point(self._record_point(trainer, pending_metrics, should_validate), progress)
                        pending_metrics = []
                        validation_count = int(progress * _VALIDATIONS_PER_RUN)
                    if should_save:
                        self._check_finite(sum(parameter.detach().sum() for parameter in self._module.parameters()))
                        self._checkpoint.save(trainer, self._runtime)
                        last_save_seconds = stopping.elapsed_seconds
                if is_interrupted and progress < 1:
                    if is_main_process:
                        log.warning(
                            "Stopped and saved after step %d. The same command resumes.", stopping.state.step_count
                        )
                    raise KeyboardInterrupt

    def validate(self) -> dict[str, float]:
        """Return the mean metrics of the validation batches, with the prefix `validation_`."""
        module = self._module.eval()
        seed_batch(self._settings.seed, 0)
        with torch.no_grad(), self._runtime.autocast(), torch.compiler.set_stance("force_eager"):
            outputs = (module(move_to_device(batch, module.model.device)) for batch in self._validation_batches)
            metrics = _average_metrics(outputs, "validation")
        module.train()
        return metrics

    def _create_trainer(self, sampler: BatchSampler) -> Trainer:
        trainer = Trainer(
            self._module,
            create_optimizer(self._module, self._learning_rate, self._settings.weight_decay),
            self._stopping,
            torch.device(self._runtime.device),
            self._runtime.precision,
            self._settings.seed,
            distributed=True,
        )
        self._checkpoint.restore_optimizer(trainer)
        example = sampler[0]  # The static shapes were measured on it, so it fits them.
        trainer.has_static_shapes = example.is_padded
        if self._runtime.uses_cuda_graph:
            trainer.capture_cuda_graph(example, self._settings.accumulate)
        return trainer

    def _request_stop(self) -> None:
        self._received_sigint = True

    def _iter_step_batches(self, sampler: BatchSampler) -> Iterator[list[Batch]]:
        """Yield this rank's micro-batches for each step, and count their events while they are still on the host."""
        state = self._stopping.state
        world_size = ranks.get_world_size()
        batches_per_step = self._settings.accumulate * world_size
        max_steps = self._stopping.max_steps or _UNLIMITED_STEP_COUNT
        first_index = state.step_count * batches_per_step + ranks.get_rank()
        batch_indices = range(first_index, max_steps * batches_per_step, world_size)
        loader = load_batches(sampler.__getitem__, batch_indices, self._runtime.device)
        while True:
            batches = [next(loader) for _ in range(self._settings.accumulate)]
            self._step_event_count = sum(int(batch.length.sum()) for batch in batches)
            state.max_sequence_length = max(state.max_sequence_length, *(int(batch.length.max()) for batch in batches))
            yield batches

    def _record_point(
        self, trainer: Trainer, train_metrics: list[BatchMetrics], should_validate: bool
    ) -> dict[str, float]:
        """Append a point to the training curve, and return it."""
        metrics = _average_metrics(train_metrics, "train")
        if should_validate:
            metrics |= self.validate()
            if self._keeps_best_weights and "validation_loss" in metrics:
                self._update_best_weights(metrics["validation_loss"])
        self._check_finite(sum(metrics.values()))
        state = self._stopping.state
        seconds = self._stopping.elapsed_seconds
        point = {
            "step": state.step_count,
            "seconds": seconds,
            **metrics,
            "lr": trainer.optimizer.param_groups[0]["lr"],
            "events_per_second": state.event_count / seconds,
        }
        state.curve.append(point)
        return point

    def _update_best_weights(self, validation_loss: float) -> None:
        best = self._checkpoint.best
        if best is None or validation_loss < best.validation_loss:
            weights = {key: tensor.to("cpu", copy=True) for key, tensor in self._module.state_dict().items()}
            self._checkpoint.best = BestWeights(self._stopping.state.step_count, validation_loss, weights)

    def _check_finite(self, value: Tensor | float) -> None:
        if not math.isfinite(value):
            raise InputError(
                f"train.lr: the loss became NaN by step {self._stopping.state.step_count}; "
                f"train into a new directory with `train.lr` below {self._learning_rate:g}"
            )


def _average_metrics(batch_metrics: Iterable[BatchMetrics], prefix: str) -> dict[str, float]:
    values_by_name: dict[str, list[Tensor]] = defaultdict(list)
    for metrics in batch_metrics:
        for name, value in metrics.items():
            values_by_name[f"{prefix}_{name}"].append(value.float())
    return {name: torch.stack(values).mean().item() for name, values in values_by_name.items()}


@contextmanager
def _open_metrics_logger(log_directory: Path) -> Iterator[Callable[[dict[str, float], float], None]]:
    """Yield a function of a curve point and the progress, which updates the progress bar and the TensorBoard log."""
    progress_bar = Progress(
        "{task.description}",
        BarColumn(),
        TimeRemainingColumn(),
        TextColumn("{task.fields[status]}"),
        console=Console(stderr=True),
        refresh_per_second=2,
        disable=ranks.get_rank() > 0,
    )
    task_id = progress_bar.add_task("Training", total=1.0, status="")
    tensorboard = TensorBoardLogger(log_directory, name="", version="", default_hp_metric=False)

    def log_point(point: dict[str, float], progress: float) -> None:
        step = int(point["step"])
        tensorboard.log_metrics({name: value for name, value in point.items() if name not in ("step", "seconds")}, step)
        status = f"step {step:,}  loss {point['train_loss']:.3f}  {point['events_per_second']:,.0f} events/s"
        progress_bar.update(task_id, completed=progress, status=status)

    with progress_bar, ExitStack() as cleanup:
        cleanup.callback(tensorboard.finalize, "success")
        yield log_point


@contextmanager
def _handle_sigint(callback: Callable[[], None]) -> Iterator[None]:
    """Call `callback` on SIGINT instead of raising, so that a checkpoint never holds a partial step."""
    if threading.current_thread() is not threading.main_thread():  # Only the main thread may set a handler.
        yield
        return
    previous_handler = signal.signal(signal.SIGINT, lambda *_: callback())
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous_handler)
