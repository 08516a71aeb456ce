"""Throughput of a training step by sequence length: the block-attention encoder against Hugging Face's BERT.

Both have width 128 and three layers. A step is the embedding lookup, the forward and backward passes, and AdamW.
"""

import argparse
import statistics
import time
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn
from transformers import BertConfig, BertModel

from autorisk.batch import TILE_SIZE, Layout
from autorisk.config import ModelSettings
from autorisk.model.settings import apply_plugin_defaults
from autorisk.registry import ENCODERS
from autorisk.utils.devices import retain_freed_memory, select_precision
from benchmarks.tables import format_columns

SLOTS_PER_BATCH = 8192
VOCABULARY_SIZE = 1000
WIDTH = 128
LAYER_COUNT = 3
ROUND_COUNT = 5
MIN_TIMED_SECONDS = 0.2
BERT = "Hugging Face BERT"
POOLING_BY_ENCODER = {"block attention": "mean", "causal block attention": "cutoff"}
# The attention implementation, whether it uses bf16, and whether it is compiled.
BERT_VARIANTS = [
    ("sdpa", False, False),
    ("sdpa", True, False),
    ("sdpa", True, True),
    ("eager", True, False),
    ("eager", True, True),
]


class TrainingStep:
    """A training step of `model` on a fixed batch of `event_count` unpadded events."""

    def __init__(self, model: nn.Module, forward: Callable[[], Tensor], event_count: int, use_bf16: bool) -> None:
        self._forward = forward
        self._event_count = event_count
        self._use_bf16 = use_bf16
        self._optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        self._device = next(model.parameters()).device

    def measure_throughput(self) -> float:
        """Return the median events per second, after one warm-up step."""
        self._time_step()
        durations = []
        while len(durations) < 2 or sum(durations) < MIN_TIMED_SECONDS:
            durations.append(self._time_step())
        return self._event_count / statistics.median(durations)

    def _time_step(self) -> float:
        start_time = time.perf_counter()
        with torch.autocast(self._device.type, torch.bfloat16, enabled=self._use_bf16):
            loss = self._forward()[..., 0].float().square().mean()
        loss.backward()
        self._optimizer.step()
        self._optimizer.zero_grad()
        torch.get_device_module(self._device).synchronize()
        return time.perf_counter() - start_time


def create_autorisk_step(device: torch.device, length: int, pooling: str, is_compiled: bool) -> TrainingStep:
    """Return a step of autorisk's encoder on sequences of `length` events."""
    raw_settings = {"pooling": pooling, "hidden": WIDTH, "embedding": WIDTH, "blocks": LAYER_COUNT}
    settings = apply_plugin_defaults(ModelSettings.parse(raw_settings))
    embedding = nn.Embedding(VOCABULARY_SIZE, WIDTH)
    encoder = ENCODERS.get(settings.encoder)(settings)
    model = nn.ModuleList([embedding, encoder]).to(device)
    encoder.compile_layers(is_compiled)

    tile_count = SLOTS_PER_BATCH // TILE_SIZE
    tiles_per_sequence = -(-length // TILE_SIZE)
    sequence_count = tile_count // tiles_per_sequence
    sequence_indices = torch.arange(tile_count, device=device) // tiles_per_sequence
    slots = torch.arange(SLOTS_PER_BATCH, device=device).view(tile_count, TILE_SIZE)
    positions = slots % (tiles_per_sequence * TILE_SIZE)
    is_valid = (positions < length) & (sequence_indices < sequence_count)[:, None]
    times = positions / length if settings.causal else None
    layout = Layout(is_valid, sequence_indices, sequence_indices.clone(), times)
    tokens = torch.randint(VOCABULARY_SIZE, (tile_count, TILE_SIZE), device=device)
    use_bf16 = select_precision(device) == "bf16"
    dtype = torch.bfloat16 if use_bf16 else torch.float32
    return TrainingStep(model, lambda: encoder(embedding(tokens).to(dtype), layout), sequence_count * length, use_bf16)


def create_bert_step(
    device: torch.device, length: int, attention: str, use_bf16: bool, is_compiled: bool
) -> TrainingStep:
    """Return a step of Hugging Face's BERT on sequences of `length` events."""
    config = BertConfig(
        vocab_size=VOCABULARY_SIZE,
        max_position_embeddings=length,
        hidden_size=WIDTH,
        num_hidden_layers=LAYER_COUNT,
        num_attention_heads=2,
        intermediate_size=4 * WIDTH,
        hidden_dropout_prob=0.0,
        attention_probs_dropout_prob=0.0,
        attn_implementation=attention,
    )
    model = BertModel(config, add_pooling_layer=False).to(device).train()
    if is_compiled:
        for layer in model.encoder.layer:
            layer.forward = torch.compile(layer.forward, dynamic=False)
    tokens = torch.randint(VOCABULARY_SIZE, (SLOTS_PER_BATCH // length, length), device=device)
    return TrainingStep(model, lambda: model(tokens).last_hidden_state, tokens.numel(), use_bf16)


def measure_length(device: torch.device, length: int) -> dict[str, str]:
    """Return a column of the table. BERT runs in its fastest variant for this length."""
    bert_steps = (create_bert_step(device, length, *variant) for variant in BERT_VARIANTS)
    steps = {BERT: max(bert_steps, key=TrainingStep.measure_throughput)}
    for name, pooling in POOLING_BY_ENCODER.items():
        steps[f"{name}, compiled"] = create_autorisk_step(device, length, pooling, is_compiled=True)
        steps[name] = create_autorisk_step(device, length, pooling, is_compiled=False)
    # Interleaved, so that a change in the machine's speed affects all models equally.
    rounds = [[step.measure_throughput() for step in steps.values()] for _ in range(ROUND_COUNT)]
    throughputs = dict(zip(steps, np.median(rounds, axis=0), strict=True))
    return {name: f"{value:,.0f} ({value / throughputs[BERT]:.1f}×)" for name, value in throughputs.items()}


def main() -> None:
    """Print the table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--lengths", type=int, nargs="+", default=[128, 1000, 4000], help="events per sequence")
    arguments = parser.parse_args()
    retain_freed_memory()
    torch.compiler.config.recompile_limit = 64  # Beyond the limit, a compiled layer silently runs eagerly.
    columns = {f"{length:,}": measure_length(arguments.device, length) for length in arguments.lengths}
    print(format_columns("events a second", columns))


if __name__ == "__main__":
    main()
