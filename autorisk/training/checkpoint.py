"""The checkpoint from which an unfinished pretraining run resumes. Loading one executes no code."""

import io
import logging
import pickle
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from autorisk.errors import InputError
from autorisk.migrations.training import migrate_checkpoint
from autorisk.training.runtime import Runtime
from autorisk.training.stopping import StoppingCriteria, TrainState
from autorisk.training.trainer import Trainer
from autorisk.utils.atomic_io import atomic_write

CHECKPOINT_FORMAT_VERSION = 2

log = logging.getLogger(__name__)


class BestWeights(NamedTuple):
    """The state dict with the lowest validation loss so far."""

    step: int
    validation_loss: float
    weights: dict[str, Tensor]

    def to_state(self) -> dict[str, Any]:
        return {"step": self.step, "validation_loss": self.validation_loss, "weights": self.weights}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> BestWeights:
        return cls(state["step"], state["validation_loss"], state["weights"])


class Checkpoint:
    """Saves and restores the state of a run.

    Args:
        path: The checkpoint file.
        data_fingerprint: Identifies the training data. A checkpoint with another fingerprint is ignored.

    Attributes:
        best: The best weights, if the run tracks them.
    """

    def __init__(self, path: Path, data_fingerprint: dict[str, Any]) -> None:
        self.path = path
        self.best: BestWeights | None = None
        self._data_fingerprint = data_fingerprint
        self._optimizer_state: dict[str, Any] = {}
        self._scaler_state: dict[str, Any] = {}

    def save(self, trainer: Trainer, runtime: Runtime) -> None:
        """Atomically write the state after a completed step."""
        train_state = trainer.stopping.state
        content = {
            "format_version": CHECKPOINT_FORMAT_VERSION,
            "data_fingerprint": self._data_fingerprint,
            "weights": trainer.module.state_dict(),
            "optimizer": trainer.optimizer.state_dict(),
            "scaler": trainer.precision.state_dict(),
            "train_state": {
                "step_count": train_state.step_count,
                "event_count": train_state.event_count,
                "max_sequence_length": train_state.max_sequence_length,
                "elapsed_seconds": trainer.stopping.elapsed_seconds,
                "curve": train_state.curve,
            },
            "runtime": runtime.to_state(),
            "best": self.best.to_state() if self.best else None,
        }
        buffer = io.BytesIO()
        torch.save(content, buffer)
        with atomic_write(self.path) as temporary_path:
            temporary_path.write_bytes(buffer.getbuffer())  # Unlike `torch.save`, raises OSError on a full disk.

    def restore(self, module: nn.Module, stopping: StoppingCriteria) -> Runtime | None:
        """Load the weights into `module` and the train state into `stopping`.

        Returns:
            The stored runtime, or None if there is no checkpoint for this data.

        Raises:
            InputError: If the file is corrupt or does not match `module`.
        """
        if not self.path.exists():
            return None
        try:
            content = torch.load(self.path, map_location="cpu", weights_only=True)
            format_version = content.get("format_version", 1)
            if format_version > CHECKPOINT_FORMAT_VERSION:
                raise InputError(
                    f"{self.path}: has format {format_version}, but this release supports formats up to "
                    f"{CHECKPOINT_FORMAT_VERSION}; upgrade autorisk, or delete it to train from the start"
                )
            return self._load_content(
                migrate_checkpoint(content, format_version, module.state_dict()), module, stopping
            )
        except pickle.UnpicklingError, RuntimeError, EOFError, LookupError, TypeError, AttributeError:
            raise InputError(
                f"{self.path}: is not a checkpoint of this run; delete it to train from the start"
            ) from None

    def _load_content(self, content: dict[str, Any], module: nn.Module, stopping: StoppingCriteria) -> Runtime | None:
        train_state = content["train_state"]
        if content["data_fingerprint"] != self._data_fingerprint:
            log.warning(
                "warning: the data changed since the checkpoint of step %d, so training starts again from step 0",
                train_state["step_count"],
            )
            return None
        module.load_state_dict(content["weights"])
        stopping.state = TrainState(
            step_count=train_state["step_count"],
            event_count=train_state["event_count"],
            max_sequence_length=train_state["max_sequence_length"],
            previous_seconds=train_state["elapsed_seconds"],
            curve=train_state["curve"],
        )
        self.best = BestWeights.from_state(content["best"]) if content["best"] else None
        self._optimizer_state = content["optimizer"]
        self._scaler_state = content["scaler"]
        return Runtime.from_state(content["runtime"])

    def restore_optimizer(self, trainer: Trainer) -> None:
        """Load the optimizer state and the fp16 gradient scaler state that `restore` read, if any."""
        if self._optimizer_state:
            trainer.optimizer.load_state_dict(self._optimizer_state)
        if self._scaler_state:
            trainer.precision.load_state_dict(self._scaler_state)
