from itertools import count, islice

from autorisk.utils.concurrency import thread_map


def test_thread_map_preserves_order_with_bounded_prefetch():
    items = count()
    results = thread_map(lambda item: item * 2, items, thread_count=2)
    assert list(islice(results, 5)) == [0, 2, 4, 6, 8]
    assert next(items) <= 5 + 2
