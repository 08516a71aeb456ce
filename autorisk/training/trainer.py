"""The training loop of pretraining, fine-tuning and text adaptation, built on Lightning Fabric."""

import logging
import os
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from lightning.fabric import Fabric
from lightning.fabric.plugins import MixedPrecision, Precision
from lightning.fabric.plugins.environments import LightningEnvironment
from lightning.fabric.strategies import DDPStrategy, SingleDeviceStrategy
from torch import Tensor, nn

from autorisk import ranks
from autorisk.batch import Batch
from autorisk.training.cuda_graph import GraphedPass
from autorisk.training.stopping import StoppingCriteria
from autorisk.utils.devices import move_to_device, retain_freed_memory

_MAX_GRADIENT_NORM = 1.0

type BatchMetrics = dict[str, Tensor]
"""A training module's output for one batch: the scalar `loss`, and any other scalars to log."""


class Trainer:
    """Optimizes a module until its stopping criteria are met.

    Args:
        module: Maps a batch to `BatchMetrics`.
        optimizer: Its initial learning rates are the peaks of the schedule.
        stopping: The limits, which also drive the schedule. The trainer updates its step count.
        device: The device to train on.
        precision: "fp32", "bf16" or "fp16".
        seed: Seeds dropout.
        distributed: Whether to average the gradients over the initialized process group.
    """

    def __init__(
        self,
        module: nn.Module,
        optimizer: torch.optim.Optimizer,
        stopping: StoppingCriteria,
        device: torch.device,
        precision: str,
        seed: int,
        distributed: bool = False,
    ) -> None:
        retain_freed_memory()
        self.module = module
        self.optimizer = optimizer
        self.stopping = stopping
        self._seed = seed
        self._parameters = list(module.parameters())
        self._peak_learning_rates = [group["lr"] for group in optimizer.param_groups]
        self._rank = ranks.get_rank() if distributed else 0
        self._world_size = ranks.get_world_size() if distributed else 1
        self.precision = Precision()
        if precision != "fp32":
            self.precision = _AutocastPrecision("16-mixed" if precision == "fp16" else "bf16-mixed", device.type)
        with _suppress_lightning_output():
            self._fabric = _create_fabric(device, self.precision, self._world_size)
            self._fabric_module, self._fabric_optimizer = self._fabric.setup(module, optimizer)
        self.has_static_shapes = False  # Whether the batches are padded to one shape, apart from oversized ones.
        self._graphed_pass: GraphedPass | None = None

    def capture_cuda_graph(self, example: Batch, batches_per_step: int) -> None:
        """Replay a CUDA graph for all later padded batches, which must have the shapes of `example`."""
        self.module.train()
        self._graphed_pass = GraphedPass(lambda batch: self._compute_gradients(batch, batches_per_step), example)
        self.optimizer.zero_grad(set_to_none=False)

    def fit(self, steps: Iterable[Sequence[Any]]) -> None:
        """Run `iter_steps` to its end."""
        for _ in self.iter_steps(steps):
            pass

    def iter_steps(self, steps: Iterable[Sequence[Any]]) -> Iterator[tuple[list[BatchMetrics], float]]:
        """Take one optimizer step for each item of `steps`, a list of micro-batches whose mean loss is minimized.

        Yields:
            The metrics of each micro-batch, and the run's progress after the step. Iteration ends at a progress of 1.
        """
        self.module.train()
        for batches in steps:
            metrics = self._run_step(batches)
            progress = self.stopping.progress
            yield metrics, progress
            if progress >= 1:
                return

    def _run_step(self, batches: Sequence[Any]) -> list[BatchMetrics]:
        metrics = []
        for index, batch in enumerate(batches):
            local_batch_index = self.stopping.state.step_count * len(batches) + index
            seed_batch(self._seed, local_batch_index * self._world_size + self._rank)
            skip_sync = self._world_size > 1 and index < len(batches) - 1
            if self._graphed_pass and batch.is_padded:
                metrics.append(self._graphed_pass(batch))
                continue
            with self._fabric.no_backward_sync(self._fabric_module, enabled=skip_sync):
                metrics.append(self._compute_gradients(move_to_device(batch, self._fabric.device), len(batches)))

        scaler = getattr(self.precision, "scaler", None)
        if scaler:
            scaler.unscale_(self.optimizer)  # Fabric leaves this to a fused optimizer, which runs after the clipping.
        nn.utils.clip_grad_norm_(self._parameters, _MAX_GRADIENT_NORM, foreach=True)
        for group, peak_learning_rate in zip(self.optimizer.param_groups, self._peak_learning_rates, strict=True):
            group["lr"] = peak_learning_rate * self.stopping.compute_learning_rate_factor()
        self._fabric_optimizer.step()
        self.optimizer.zero_grad(set_to_none=not self._graphed_pass)
        self.stopping.state.step_count += 1
        self.stopping.synchronize_time()
        return metrics

    def _compute_gradients(self, batch: Any, batches_per_step: int) -> BatchMetrics:
        # A batch that exceeds the static shapes is rare, so it is not worth a compilation of its own.
        is_oversized = self.has_static_shapes and not batch.is_padded
        with torch.compiler.set_stance("force_eager") if is_oversized else nullcontext():
            outputs = self._fabric_module(batch)
            self._fabric.backward(outputs["loss"] / batches_per_step)
        return {name: value.detach() for name, value in outputs.items()}


def create_optimizer(module: nn.Module, learning_rate: float, weight_decay: float) -> torch.optim.Optimizer:
    """Create AdamW, with `weight_decay` on the weight matrices of linear layers only."""
    decayed_ids = {id(layer.weight) for layer in module.modules() if isinstance(layer, nn.Linear)}
    decayed = [parameter for parameter in module.parameters() if id(parameter) in decayed_ids]
    undecayed = [parameter for parameter in module.parameters() if id(parameter) not in decayed_ids]
    groups = [{"params": decayed, "weight_decay": weight_decay}, {"params": undecayed, "weight_decay": 0.0}]
    return torch.optim.AdamW(groups, lr=learning_rate, betas=(0.9, 0.98), fused=True)


def seed_batch(seed: int, batch_index: int) -> None:
    """Seed torch's generators for one batch, so that a resumed run has the same dropout as an uninterrupted one."""
    batch_seed = int(np.random.SeedSequence([seed, batch_index]).generate_state(1)[0])
    torch.default_generator.manual_seed(batch_seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(batch_seed)


class _AutocastPrecision(MixedPrecision):
    """Mixed precision without the input cast, which would round times and targets to half precision."""

    def convert_input(self, data: Any) -> Any:
        return data


class _ExistingGroupEnvironment(LightningEnvironment):
    """Makes Lightning use the initialized process group instead of launching processes."""

    @property
    def creates_processes_externally(self) -> bool:
        return True

    def world_size(self) -> int:
        return ranks.get_world_size()

    def global_rank(self) -> int:
        return ranks.get_rank()


def _create_fabric(device: torch.device, precision: Precision, world_size: int) -> Fabric:
    if world_size == 1:
        strategy = SingleDeviceStrategy(f"cuda:{torch.cuda.current_device()}" if device.type == "cuda" else "cpu")
        return Fabric(
            accelerator=device.type, devices=1, strategy=strategy, plugins=[LightningEnvironment(), precision]
        )
    local_world_size = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    fabric = Fabric(
        accelerator=device.type,
        devices=local_world_size,
        num_nodes=world_size // local_world_size,
        # A batch may have no events of a source, and buffers are constant during training.
        strategy=DDPStrategy(find_unused_parameters=True, forward_sync_buffers=False),
        plugins=[_ExistingGroupEnvironment(), precision],
    )
    fabric.launch()
    return fabric


@contextmanager
def _suppress_lightning_output() -> Iterator[None]:
    loggers = [logging.getLogger("lightning.fabric"), logging.getLogger("lightning.pytorch")]
    previous_levels = [logger.level for logger in loggers]
    try:
        for logger in loggers:
            logger.setLevel(logging.ERROR)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="lightning")
            yield
    finally:
        for logger, level in zip(loggers, previous_levels, strict=True):
            logger.setLevel(level)
