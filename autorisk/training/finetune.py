"""Supervised fine-tuning of the full network, with one linear head for each target."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from autorisk.config import TrainSettings
from autorisk.model.embedding_model import EmbeddingModel
from autorisk.model.linear_head import LinearHead
from autorisk.training.finetune_dataset import FinetuneBatch, FinetuneDataset
from autorisk.training.scaling import DEVICE_SCALES
from autorisk.training.stopping import StoppingCriteria
from autorisk.training.trainer import BatchMetrics, Trainer, create_optimizer
from autorisk.utils.devices import select_precision

_PILOT_MINIBATCH_COUNT = 4  # On which the slots of a step are measured.
_MAX_STANDARDIZATION_ROWS = 20_000
# Relative to the mean standard deviation. A nearly constant feature may start to vary once the network changes.
_MIN_RELATIVE_STD = 0.1
_TIME_SCHEDULE_START_FRACTION = 0.3
_SMALL_DATASET_ROWS = 300
_LARGE_DATASET_ROWS = 3000


@dataclass(frozen=True)
class FinetuneConfig:
    """Fine-tuning hyperparameters. The network's learning rate is lower for small datasets, to limit overfitting."""

    epoch_count: float
    small_dataset_learning_rate: float
    large_dataset_learning_rate: float
    head_learning_rate: float

    def get_learning_rate(self, row_count: int) -> float:
        """Return the network's peak learning rate, interpolated linearly between the two dataset sizes."""
        learning_rates = (self.small_dataset_learning_rate, self.large_dataset_learning_rate)
        return float(np.interp(row_count, (_SMALL_DATASET_ROWS, _LARGE_DATASET_ROWS), learning_rates))


PRETRAINED_CONFIG = FinetuneConfig(
    epoch_count=3, small_dataset_learning_rate=3e-4, large_dataset_learning_rate=1e-3, head_learning_rate=3e-3
)
FROM_SCRATCH_CONFIG = FinetuneConfig(
    epoch_count=10, small_dataset_learning_rate=1e-3, large_dataset_learning_rate=2e-3, head_learning_rate=1e-2
)


class FinetuneResult(NamedTuple):
    """A fine-tuned model with one head for each target."""

    model: EmbeddingModel
    heads: list[LinearHead]
    step_count: int
    timed_out: bool  # Whether it took fewer steps than planned.


def finetune_model(
    initial_model: EmbeddingModel,
    heads: list[LinearHead],
    embeddings: np.ndarray,
    dataset: FinetuneDataset,
    excluded_folds: Sequence[int],
    settings: TrainSettings,
    finetune_config: FinetuneConfig,
    max_steps: int | None,
    max_seconds: float | None,
) -> FinetuneResult:
    """Fine-tune a copy of `initial_model` and its heads. If no step can be taken, return them unchanged.

    Args:
        initial_model: The model to start from. It is not modified.
        heads: The initial head of each column of `dataset.y`.
        embeddings: The embeddings of all rows under `initial_model`, shape [row_count, width].
        dataset: The labeled samples.
        excluded_folds: The folds that are not trained on.
        settings: Supplies the seed, the precision, the weight decay and gradient checkpointing.
        finetune_config: The learning rates and the number of epochs.
        max_steps: Replaces `finetune_config.epoch_count`, unless it is None.
        max_seconds: The time limit, or None.
    """
    minibatch_indices = dataset.select_minibatches(excluded_folds)
    if max_steps is None:
        max_steps = _choose_step_count(dataset, minibatch_indices, finetune_config, initial_model.device.type)
    has_time = max_seconds is None or max_seconds > 0
    if not max_steps or not minibatch_indices or not has_time:
        return FinetuneResult(initial_model, heads, step_count=0, timed_out=max_steps > 0)

    device = initial_model.device
    rows = np.concatenate([dataset.minibatch_rows[index] for index in minibatch_indices])
    sampled_rows = rows[:: math.ceil(len(rows) / _MAX_STANDARDIZATION_ROWS)]
    module = _FinetuneModule(initial_model.copy(), heads, embeddings[sampled_rows], dataset.y[rows]).to(device)
    module.model.network.encoder.checkpointing = settings.gradient_checkpointing
    optimizer = create_optimizer(module.model, finetune_config.get_learning_rate(len(rows)), settings.weight_decay)
    head_parameters = [module.weight_delta, module.bias_delta]
    optimizer.add_param_group(
        {"params": head_parameters, "lr": finetune_config.head_learning_rate, "weight_decay": 0.0}
    )
    precision = "fp32" if settings.precision == "fp32" else select_precision(device)
    stopping = StoppingCriteria(max_steps, max_seconds, _TIME_SCHEDULE_START_FRACTION)
    rng = np.random.default_rng([settings.seed, *excluded_folds])
    steps = map(dataset.load_minibatch, _iter_shuffled_epochs(minibatch_indices, rng))
    Trainer(module, optimizer, stopping, device, precision, settings.seed).fit(steps)
    step_count = stopping.state.step_count
    return FinetuneResult(module.model.eval(), module.export_heads(), step_count, timed_out=step_count < max_steps)


def _choose_step_count(
    dataset: FinetuneDataset, minibatch_indices: list[int], finetune_config: FinetuneConfig, device_type: str
) -> int:
    """Return the steps of the config's epochs, or as many as fit the device's budget of slots."""
    pilots = [dataset.load_minibatch(index) for index in minibatch_indices[:_PILOT_MINIBATCH_COUNT]]
    if not pilots:
        return 0
    slots_per_step = sum(labeled.batch.layout.valid.numel() for pilot in pilots for labeled in pilot) / len(pilots)
    affordable_steps = DEVICE_SCALES[device_type].finetuning_slots / slots_per_step
    return math.ceil(min(finetune_config.epoch_count * len(minibatch_indices), affordable_steps))


class WeightAverage:
    """The running mean of the weights of several fine-tuned models: a uniform model soup (Wortsman et al., 2022).

    The models start from the same weights and stay close to them, so their mean performs like their ensemble at the
    cost of one forward pass.
    """

    def __init__(self, initial_model: EmbeddingModel) -> None:
        self.model = initial_model.copy().eval()
        self.heads: list[LinearHead] = []
        self.model_count = 0

    @torch.no_grad()
    def add(self, result: FinetuneResult) -> None:
        """Update `model` and `heads` with one more fine-tuned model."""
        self.model_count += 1
        weight = 1 / self.model_count
        for mean, parameter in zip(self.model.parameters(), result.model.parameters(), strict=True):
            mean.lerp_(parameter, weight)
        self.heads = [
            LinearHead(
                mean.weights + weight * (head.weights - mean.weights), mean.bias + weight * (head.bias - mean.bias)
            )
            for mean, head in zip(self.heads or result.heads, result.heads, strict=True)
        ]


class _FinetuneModule(nn.Module):
    """The model with frozen initial heads, plus a trainable correction that reads standardized embeddings.

    The outputs of all heads are concatenated. A head with one output is a regression head.
    """

    embedding_mean: Tensor
    embedding_scale: Tensor
    target_scale: Tensor  # For each output: the standard deviation of a regression target, or 1.
    initial_weights: Tensor
    initial_bias: Tensor

    def __init__(self, model: EmbeddingModel, heads: list[LinearHead], embeddings: np.ndarray, y: np.ndarray) -> None:
        super().__init__()
        self.model = model
        self._output_counts = [len(head.bias) for head in heads]
        std = embeddings.std(axis=0)
        target_scales = [
            max(1e-12, np.nan_to_num(np.nanstd(y[:, target_index]))) if output_count == 1 else 1
            for target_index, output_count in enumerate(self._output_counts)
        ]
        buffers = {
            "embedding_mean": embeddings.mean(axis=0),
            "embedding_scale": 1 / np.maximum(std, _MIN_RELATIVE_STD * std.mean() + 1e-4) / np.sqrt(len(std)),
            "target_scale": np.repeat(target_scales, self._output_counts),
            "initial_weights": np.hstack([head.weights for head in heads]),
            "initial_bias": np.hstack([head.bias for head in heads]),
        }
        for name, values in buffers.items():
            self.register_buffer(name, torch.tensor(values, dtype=torch.float32))
        self.weight_delta = nn.Parameter(torch.zeros_like(self.initial_weights))
        self.bias_delta = nn.Parameter(torch.zeros_like(self.initial_bias))

    def forward(self, labeled: FinetuneBatch) -> BatchMetrics:
        encoded = self.model.network(labeled.batch)
        embeddings = (encoded.at_cut_offs if labeled.batch.shared_cutoffs else encoded.vectors).float()
        with torch.autocast(embeddings.device.type, enabled=False):
            if labeled.count_features is not None:
                embeddings = self.model.project(torch.cat([embeddings, labeled.count_features], dim=1))
            standardized = (embeddings - self.embedding_mean) * self.embedding_scale
            correction = standardized @ self.weight_delta + self.bias_delta
            outputs = (embeddings @ self.initial_weights + self.initial_bias) / self.target_scale + correction

        losses = []
        head_outputs = outputs.split(self._output_counts, dim=1)
        head_scales = self.target_scale.split(self._output_counts)
        for output, y, scale in zip(head_outputs, labeled.y.T, head_scales, strict=True):
            if output.shape[1] == 1:
                row_losses = (output[:, 0] - y.nan_to_num() / scale).square() / 2
            else:
                row_losses = functional.cross_entropy(output, y.nan_to_num().long(), reduction="none")
            losses.append((row_losses * labeled.loss_weights * ~y.isnan()).sum())
        return {"loss": torch.stack(losses).sum()}

    @torch.no_grad()
    def export_heads(self) -> list[LinearHead]:
        """Fold the correction and the standardization into heads that read raw embeddings."""
        weight_delta = self.embedding_scale[:, None] * self.weight_delta * self.target_scale
        weights = self.initial_weights + weight_delta
        bias = self.initial_bias + self.bias_delta * self.target_scale - self.embedding_mean @ weight_delta
        weights_by_head = weights.cpu().split(self._output_counts, dim=1)
        bias_by_head = bias.cpu().split(self._output_counts)
        return [
            LinearHead(head_weights.numpy(), head_bias.numpy())
            for head_weights, head_bias in zip(weights_by_head, bias_by_head, strict=True)
        ]


def _iter_shuffled_epochs(indices: list[int], rng: np.random.Generator) -> Iterator[int]:
    while True:
        yield from rng.permutation(indices).tolist()
