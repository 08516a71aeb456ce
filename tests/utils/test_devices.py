"""The suite runs without a GPU, so the CUDA queries are mocked."""

import pytest
import torch

from autorisk import InputError
from autorisk.utils import devices


@pytest.fixture
def unsupported_gpu(monkeypatch):
    def raise_kernel_error(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Tesla K80")
    monkeypatch.setattr(torch, "ones", raise_kernel_error)
    devices._is_gpu_supported.cache_clear()
    yield
    devices._is_gpu_supported.cache_clear()


def test_select_device_cpu_skips_gpu_probe(unsupported_gpu, caplog):
    with devices.use_device("cpu"):
        assert devices.select_device().type == "cpu"
    assert not caplog.text


def test_select_device_auto_skips_unsupported_gpu(unsupported_gpu, caplog):
    assert devices.select_device().type == "cpu"
    assert "no kernels for the Tesla K80" in caplog.text


def test_select_device_cuda_rejects_unsupported_gpu(unsupported_gpu):
    with pytest.raises(InputError, match=r"train\.device: is cuda"):
        devices.select_device("cuda")
