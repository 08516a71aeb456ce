"""Progress reporting through `logging`, so that it reads the same in a job's log file as in a terminal."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

LOG_INTERVAL_SECONDS = 10.0  # Before a loop's first message, and between its messages.
# Many short loops also add up to a long wait, so the interval is divided by this after one without any message.
_IDLE_INTERVAL_DIVISOR = 10

logger = logging.getLogger(__name__)
_last_global_log_time = time.monotonic()


def log_progress[Item](
    items: Iterable[Item], description: str, unit: str, total: int | None = None, get_size: Callable[[Any], int] = len
) -> Iterator[Item]:
    """Yield `items`, and periodically log a message such as `Embedding: 5,000 of 32,768 samples in 12 s`.

    Args:
        items: The items to iterate over.
        description: The name of the operation.
        unit: The plural name of what is counted.
        total: The total number of units, if known.
        get_size: Returns the number of units in an item.
    """
    global _last_global_log_time
    start_time = time.monotonic()
    last_log_time = start_time
    completed_count = 0
    for item in items:
        yield item
        completed_count += get_size(item)
        now = time.monotonic()
        interval = LOG_INTERVAL_SECONDS
        if now - _last_global_log_time >= LOG_INTERVAL_SECONDS:
            interval /= _IDLE_INTERVAL_DIVISOR
        if now - last_log_time >= interval and completed_count != total:
            total_text = "" if total is None else f" of {total:,}"
            logger.info(
                "%s: %s%s %s in %.0f s", description, f"{completed_count:,}", total_text, unit, now - start_time
            )
            last_log_time = now
            _last_global_log_time = now
