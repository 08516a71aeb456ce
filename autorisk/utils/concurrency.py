"""Thread-based parallelism, for Arrow and NumPy operations that release the GIL."""

import sys
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, islice

import pyarrow as pa

_MAX_THREADS = 8  # Each thread holds one batch in memory.


def thread_map[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], thread_count: int | None = None
) -> Iterator[Result]:
    """Yield `function(item)` for each item in order, prefetching one item per thread.

    Args:
        function: Must be thread-safe. A single item is processed on the calling thread.
        items: Consumed lazily, on the calling thread.
        thread_count: The default is Arrow's CPU count. At most `_MAX_THREADS` threads are used.
    """
    thread_count = min(thread_count or pa.cpu_count(), _MAX_THREADS)
    has_multiple, items = peek_multiple(items)
    if not has_multiple or thread_count < 2:
        yield from map(function, items)
        return
    with ThreadPoolExecutor(thread_count) as executor:
        yield from executor.map(function, items, buffersize=thread_count)


def peek_multiple[Item](items: Iterable[Item]) -> tuple[bool, Iterator[Item]]:
    """Return whether `items` has more than one item, and an iterator over all of them."""
    iterator = iter(items)
    first_items = list(islice(iterator, 2))
    return len(first_items) > 1, chain(first_items, iterator)


def get_compute_thread_count() -> int:
    """Return torch's intra-op thread count if torch is already imported, and otherwise Arrow's CPU count.

    Both follow `OMP_NUM_THREADS`.
    """
    torch = sys.modules.get("torch")
    return torch.get_num_threads() if torch else pa.cpu_count()
