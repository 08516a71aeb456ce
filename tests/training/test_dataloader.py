import pytest

from autorisk.training.dataloader import load_batches


@pytest.mark.parametrize("device_type", ["cpu", "cuda"])
def test_load_batches_preserves_order(device_type):
    assert list(load_batches(lambda index: 10 * index, range(3, 300, 2), device_type)) == list(range(30, 3000, 20))
