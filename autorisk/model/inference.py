"""Batched inference, with a bounded number of events in memory."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import torch
from torch import Tensor

from autorisk.batch import Batch
from autorisk.data.event_store import EventStore
from autorisk.data.point_in_time import EventSequences, iter_sample_sequences
from autorisk.model.embedding_model import EmbeddingModel
from autorisk.model.inputs.prefix_sharing import SharedSequences, iter_shared_sequences
from autorisk.utils.concurrency import peek_multiple, thread_map
from autorisk.utils.devices import move_to_device, retain_freed_memory
from autorisk.utils.progress import log_progress

INFERENCE_TILE_COUNTS = {"cpu": 512, "cuda": 2048}  # Maximum tiles in a batch, by device type.
_SIZES_PER_DOUBLING = 16  # Finer than in training, because a shape needs fewer kernels without a backward pass.


def compute_embeddings(
    model: EmbeddingModel,
    store: EventStore,
    user_indices: np.ndarray,
    cutoff_times: np.ndarray,
    precision: str = "fp32",
) -> tuple[np.ndarray, np.ndarray]:
    """Embed samples. Samples of one user share a forward pass where the model and their events allow it.

    Args:
        model: The model, in evaluation mode.
        store: The events of the users.
        user_indices: Each sample's index in the store, or -1 for a user without events. Shape [samples].
        cutoff_times: Microseconds since 1970, or `MAX_TIMESTAMP` for no cut-off. Shape [samples].
        precision: `fp32` or `bf16`.

    Returns:
        The embeddings, shape [samples, width], and the number of events visible to each sample, shape [samples].
    """
    use_bf16 = precision == "bf16"
    has_repeated_users = len(np.unique(user_indices)) < len(user_indices)
    if has_repeated_users and model.supports_prefix_sharing:
        return _compute_shared_embeddings(model, store, user_indices, cutoff_times, use_bf16)
    chunks = iter_sample_sequences(store, user_indices, cutoff_times, model.settings.max_events)
    chunks = log_progress(chunks, "Embedding", "samples", len(user_indices), lambda chunk: len(chunk.user_indices))
    embeddings, event_counts = map_batches(model, model, store, chunks, use_bf16)
    return embeddings.numpy(), event_counts.numpy()


def _compute_shared_embeddings(
    model: EmbeddingModel, store: EventStore, user_indices: np.ndarray, cutoff_times: np.ndarray, use_bf16: bool
) -> tuple[np.ndarray, np.ndarray]:
    assert model.temporal_featurizer
    tiling = model.temporal_featurizer.tiling
    max_tile_count = INFERENCE_TILE_COUNTS[model.device.type]
    sample_count = len(user_indices)

    def embed_group(group: SharedSequences) -> tuple[SharedSequences, np.ndarray]:
        batch = model.collate(store, group.sequences, _SIZES_PER_DOUBLING, group.cutoffs)
        return group, _run_inference(model, batch, model.device, use_bf16).numpy()

    chunks = iter_shared_sequences(store, user_indices, cutoff_times, model.settings.max_events)
    chunks = log_progress(chunks, "Embedding", "samples", sample_count, lambda chunk: len(chunk.sample_indices))
    groups = (group for chunk in chunks for group in chunk.split_into_batches(max_tile_count, tiling))
    embeddings = np.empty(0)  # Allocated once the first batch gives the width.
    event_counts = np.empty(sample_count, np.int64)
    with _map_in_parallel(embed_group, groups, model.device) as results:
        for group, group_embeddings in results:
            if not len(embeddings):
                embeddings = np.empty((sample_count, group_embeddings.shape[1]), group_embeddings.dtype)
            embeddings[group.sample_indices] = group_embeddings
            event_counts[group.sample_indices] = group.event_counts
    return embeddings, event_counts


def iter_model_batches(
    model: EmbeddingModel, store: EventStore, sequence_chunks: Iterable[EventSequences], max_tile_count: int
) -> Iterator[Batch]:
    """Yield the sequences as input batches of `model`, each with up to `max_tile_count` tiles before padding."""
    for chunk in sequence_chunks:
        for sequences in model.split_into_batches(chunk, max_tile_count):
            yield model.collate(store, sequences)


def map_batches(
    model: EmbeddingModel,
    function: Callable[[Batch], Tensor],
    store: EventStore,
    sequence_chunks: Iterable[EventSequences],
    use_bf16: bool = False,
) -> tuple[Tensor, Tensor]:
    """Apply `function` in inference mode to all sequences.

    Args:
        model: Determines the collation and the device.
        function: Maps a batch to a tensor with one row for each sequence.
        store: The store that the sequences refer to.
        sequence_chunks: The sequences, in chunks of any size.
        use_bf16: Whether to run `function` under bf16 autocast.

    Returns:
        The concatenated rows and the event count of each sequence, both on the CPU.
    """

    def process_group(sequences: EventSequences) -> tuple[Tensor, Tensor]:
        batch = model.collate(store, sequences, _SIZES_PER_DOUBLING)
        return _run_inference(function, batch, model.device, use_bf16), batch.length

    max_tile_count = INFERENCE_TILE_COUNTS[model.device.type]
    groups = (group for chunk in sequence_chunks for group in model.split_into_batches(chunk, max_tile_count))
    with _map_in_parallel(process_group, groups, model.device) as results:
        rows, event_counts = zip(*results, strict=True)
    return torch.cat(rows), torch.cat(event_counts)


def _run_inference(function: Callable[[Batch], Tensor], batch: Batch, device: torch.device, use_bf16: bool) -> Tensor:
    with torch.inference_mode(), torch.autocast(device.type, torch.bfloat16, enabled=use_bf16):
        return function(move_to_device(batch, device)).cpu()


@contextmanager
def _map_in_parallel[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], device: torch.device
) -> Iterator[Iterator[Result]]:
    """Map in order. On a CPU each thread runs whole batches, as most operations are too small to parallelize."""
    retain_freed_memory()
    has_multiple, items = peek_multiple(items)
    thread_count = 1
    with ExitStack() as stack:
        # Changing torch's thread count takes milliseconds, so a single batch, such as a request, skips it.
        if has_multiple and device.type == "cpu":
            thread_count = stack.enter_context(_disable_intra_op_threads())
        if device.type == "cuda":
            stack.enter_context(_disable_tf32())
        yield thread_map(function, items, thread_count)


@contextmanager
def _disable_tf32() -> Iterator[None]:
    """Stop cuDNN from rounding fp32 to TF32. `cudnn.flags` raises if another library has set `fp32_precision`."""
    with ExitStack() as stack:
        for name in ("conv", "rnn"):
            backend = getattr(torch.backends.cudnn, name)
            stack.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
            backend.fp32_precision = "ieee"
        yield


@contextmanager
def _disable_intra_op_threads() -> Iterator[int]:
    """Limit torch to one thread, and yield the previous thread count."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield thread_count
    finally:
        torch.set_num_threads(thread_count)
