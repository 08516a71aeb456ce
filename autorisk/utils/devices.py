"""Selection of the compute device and the floating-point precision, and tuning of the memory allocator."""

import ctypes
import logging
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

lazy import torch

from autorisk.errors import InputError
from autorisk.utils.nested import map_leaves

# Parameters of glibc's mallopt(3), and the values that are set.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_TRIM_THRESHOLD_BYTES = 512 * 2**20
_MMAP_THRESHOLD_BYTES = 32 * 2**20

logger = logging.getLogger(__name__)

requested_device = ContextVar("requested_device", default="auto")


@contextmanager
def use_device(name: str) -> Iterator[None]:
    """Set the default of `select_device` within the block. Fields, which receive no config, get `train.device` so."""
    token = requested_device.set(name)
    try:
        yield
    finally:
        requested_device.reset(token)


def select_device(name: str | None = None) -> torch.device:
    """Return the device to compute on.

    Args:
        name: `cpu`, `cuda`, or `auto` for a usable GPU if there is one. The default is set by `use_device`.

    Raises:
        InputError: If `name` is `cuda` and no GPU is usable.
    """
    name = name or requested_device.get()
    if name == "cpu":
        return torch.device("cpu")
    if torch.cuda.is_available():
        index = int(os.environ.get("LOCAL_RANK", torch.cuda.current_device()))
        if _is_gpu_supported(index):
            torch.cuda.set_device(index)
            return torch.device("cuda")
    if name == "cuda":
        raise InputError("train.device: is cuda, but PyTorch finds no usable GPU; set it to auto or cpu")
    return torch.device("cpu")


@cache
def _is_gpu_supported(index: int) -> bool:
    """Launch one kernel: `torch.cuda.is_available` is true even if the build has no kernels for the architecture."""
    try:
        torch.ones(1, device=f"cuda:{index}").add(1).item()
    except RuntimeError as error:
        if "no kernel image" not in str(error):  # CUDA's text for cudaErrorNoKernelImageForDevice.
            raise
        logger.warning(
            "warning: PyTorch %s has no kernels for the %s, so the GPU is not used; install a build that supports it",
            torch.__version__,
            torch.cuda.get_device_name(index),
        )
        return False
    return True


def select_precision(device: torch.device) -> str:
    """Return the fastest of `bf16`, `fp16` and `fp32` on `device`. Emulated bf16 is slower than fp32."""
    if device.type == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    return "bf16" if torch.cpu.get_capabilities().get("avx512_bf16", False) else "fp32"


@cache
def retain_freed_memory() -> None:
    """Stop glibc from returning large freed blocks to the system. The page faults can double the time of a step."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, _MMAP_THRESHOLD_BYTES)
        libc.mallopt(_M_TRIM_THRESHOLD, _TRIM_THRESHOLD_BYTES)


def move_to_device(nested: Any, device: torch.device) -> Any:
    """Move the CPU tensors in nested dicts, lists and named tuples to `device`, without blocking."""
    if device.type == "cpu":
        return nested
    return map_leaves(lambda tensor: tensor.to(device, non_blocking=True), nested, torch.Tensor)
