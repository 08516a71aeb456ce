"""Selection of the device, the precision and `torch.compile` for pretraining."""

import logging
import math
from dataclasses import dataclass
from typing import Any, Self

import torch

from autorisk import ranks
from autorisk.batch import Batch
from autorisk.config import TrainSettings
from autorisk.errors import InputError
from autorisk.model.network import Network
from autorisk.training.pretrain_module import PretrainModule
from autorisk.training.stopping import StoppingCriteria
from autorisk.utils.devices import move_to_device, select_device, select_precision

# A run must reach both limits to amortize the compilation time.
_MIN_SECONDS_TO_COMPILE = 180
_MIN_EVENTS_TO_COMPILE = {"cpu": 20_000_000, "cuda": 500_000_000}
# On a CPU, narrow layers take a third of a step and compiling them saves about 5%, so the limits are higher.
_MAX_NARROW_WIDTH = 64
_NARROW_CPU_LIMIT_FACTOR = 10
_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

log = logging.getLogger(__name__)


@dataclass
class Runtime:
    """How the network is executed. A checkpoint stores it, so that a resumed run computes the same numbers."""

    device: str  # "cpu" or "cuda"
    precision: str  # "fp32", "bf16" or "fp16"
    is_compiled: bool
    uses_cuda_graph: bool = False

    @classmethod
    def select(
        cls, settings: TrainSettings, module: PretrainModule, stopping: StoppingCriteria, events_per_batch: float
    ) -> Self:
        """Resolve the automatic settings: the device's fastest precision, and compilation if the run is long enough."""
        device = select_device(settings.device)
        precision = select_precision(device) if settings.precision == "auto" else settings.precision
        if precision == "fp16" and device.type == "cpu":
            raise InputError("train.precision: fp16 needs a GPU; use bf16, fp32 or auto")

        network = module.model.network
        should_compile = settings.compile
        if should_compile is None:
            is_narrow_on_cpu = device.type == "cpu" and network.embedding_width <= _MAX_NARROW_WIDTH
            factor = _NARROW_CPU_LIMIT_FACTOR if is_narrow_on_cpu else 1
            max_seconds = stopping.max_seconds or math.inf
            max_events = (stopping.max_steps or math.inf) * settings.accumulate * events_per_batch
            should_compile = (
                max_seconds >= factor * _MIN_SECONDS_TO_COMPILE
                and max_events >= factor * _MIN_EVENTS_TO_COMPILE[device.type]
            )
        # The non-causal sampler has a fixed tile count, which is all that compiled layers need.
        has_static_tiles = module.supports_padding if module.model.settings.causal else network.encoder.fixed_shape
        can_compile = has_static_tiles and not settings.batch_users and stopping.progress < 1
        # Gradient scaling, recomputation and the collectives of several ranks all involve the host during a pass.
        can_capture = precision != "fp16" and not settings.gradient_checkpointing and ranks.get_world_size() == 1
        uses_cuda_graph = device.type == "cuda" and can_compile and can_capture and module.supports_padding
        return cls(device.type, precision, should_compile and can_compile, uses_cuda_graph)

    def autocast(self) -> torch.autocast:
        """Return the autocast context of this precision."""
        return torch.autocast(self.device, _DTYPES[self.precision], enabled=self.precision != "fp32")

    def compile(self, network: Network, example_batch: Batch) -> None:
        """If `is_compiled`, compile the encoder's layers and warm them up. On failure, fall back to eager mode."""
        if not self.is_compiled:
            return
        network.to(self.device).train()
        network.encoder.compile_layers()
        try:
            with self.autocast():
                loss = network(move_to_device(example_batch, torch.device(self.device))).vectors.sum()
            loss.backward()
        except Exception as error:  # Compiler failures have no common exception class.
            log.warning("Training without compilation, which failed: %s", str(error).strip().splitlines()[0])
            self.is_compiled = False
            network.encoder.compile_layers(False)
        network.zero_grad()

    def to_state(self) -> dict[str, Any]:
        """Return the entries of train.json and of a checkpoint."""
        return {
            "device": self.device,
            "precision": self.precision,
            "compiled": self.is_compiled,
            "cuda_graph": self.uses_cuda_graph,
        }

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        """Invert `to_state`."""
        return cls(state["device"], state["precision"], state["compiled"], state["cuda_graph"])
