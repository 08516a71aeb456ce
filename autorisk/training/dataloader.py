"""Batch loading. A batch depends only on its index, so threading does not affect the results."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

from torch import Tensor

from autorisk.utils.nested import map_leaves

_THREAD_COUNT = 4  # More threads would only contend for the GIL.


def load_batches[BatchT](
    get_batch: Callable[[int], BatchT], batch_indices: range, device_type: str
) -> Iterator[BatchT]:
    """Yield `get_batch(index)` for each of `batch_indices`, in order, for training on a "cpu" or "cuda" device.

    For a GPU, threads prefetch the batches into pinned memory: forking is unsafe in a process with threads, and
    spawning reruns the user's script. On a CPU, prefetching would take a core from torch's intra-op threads.
    """
    if device_type == "cpu":
        yield from map(get_batch, batch_indices)
        return

    def get_pinned_batch(batch_index: int) -> BatchT:
        return map_leaves(Tensor.pin_memory, get_batch(batch_index), Tensor)

    with ThreadPoolExecutor(_THREAD_COUNT) as pool:
        yield from pool.map(get_pinned_batch, batch_indices, buffersize=2 * _THREAD_COUNT)
