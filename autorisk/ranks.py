"""Collective operations for distributed data-parallel (DDP) training. They also work without a process group."""

import torch
from torch import Tensor, distributed
from torch.nn import functional


def get_world_size() -> int:
    """Return the number of training processes."""
    return distributed.get_world_size() if distributed.is_available() and distributed.is_initialized() else 1


def get_rank() -> int:
    """Return the rank of this process."""
    return distributed.get_rank() if get_world_size() > 1 else 0


def all_reduce_sum(tensor: Tensor) -> Tensor:
    """Return the elementwise sum of `tensor` over all ranks. The argument is not modified."""
    if get_world_size() == 1:
        return tensor
    total = tensor.clone()
    distributed.all_reduce(total)
    return total


def mean(total: Tensor, items: Tensor, across_ranks: bool) -> Tensor:
    """Divide a summed loss by its number of items.

    Args:
        total: The sum of this rank's losses.
        items: The number of items in `total`. Zero is treated as one.
        across_ranks: Whether to scale the result so that DDP's average over the ranks is the mean over the items of
            all ranks. If so, every rank must make this call.
    """
    if not across_ranks:
        return total / items.clamp(min=1)
    return total * get_world_size() / all_reduce_sum(items).clamp(min=1)


def all_gather(*tensors: Tensor) -> list[Tensor]:
    """Concatenate each tensor's rows from all ranks, in rank order.

    The tensors of one rank have the same number of rows, which may differ between ranks. Gradients flow only to this
    rank's rows, multiplied by the world size to cancel DDP's averaging.
    """
    world_size = get_world_size()
    if world_size == 1:
        return list(tensors)
    rank = get_rank()
    # Reduced on the CPU, which avoids a GPU synchronisation.
    row_counts = all_reduce_sum(len(tensors[0]) * (torch.arange(world_size) == rank)).tolist()
    results = []
    for tensor in tensors:
        padding = (0, 0) * (tensor.dim() - 1) + (0, max(row_counts) - len(tensor))
        padded = functional.pad(tensor.detach(), padding)
        shards = [torch.empty_like(padded) for _ in row_counts]
        distributed.all_gather(shards, padded)
        if tensor.requires_grad:
            shards[rank] = tensor.detach() + world_size * (tensor - tensor.detach())
        results.append(torch.cat([shard[:row_count] for shard, row_count in zip(shards, row_counts, strict=True)]))
    return results
