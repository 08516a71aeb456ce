"""Capture of the forward and backward pass as a CUDA graph, which removes the cost of launching each kernel."""

from collections.abc import Callable

import torch
from torch import Tensor

from autorisk.batch import Batch
from autorisk.utils.devices import move_to_device
from autorisk.utils.nested import list_leaves

_WARMUP_PASSES = 2  # They allocate the gradients and the libraries' workspaces, which a capture must not do.


class GraphedPass:
    """Replays `compute_gradients` on batches that have the shapes of `example`.

    The graph accumulates into the `grad` tensors that exist after construction. The caller must zero those in place,
    before the first replay too, and never replace them.

    Args:
        compute_gradients: Runs the forward and backward pass on a batch on the GPU, and returns scalar metrics.
        example: A padded batch on the host.
    """

    def __init__(self, compute_gradients: Callable[[Batch], dict[str, Tensor]], example: Batch) -> None:
        static_batch = move_to_device(example, torch.device("cuda"))
        self._inputs = list_leaves(static_batch, Tensor)
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(_WARMUP_PASSES):
                compute_gradients(static_batch)
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graph, stream=stream):
            metrics = compute_gradients(static_batch)
            self._outputs = torch.stack([value.float() for value in metrics.values()])
        self._metric_names = list(metrics)

    def __call__(self, batch: Batch) -> dict[str, Tensor]:
        """Copy `batch` from the host, replay the pass and return its metrics, all without waiting for the GPU."""
        for static_input, tensor in zip(self._inputs, list_leaves(batch, Tensor), strict=True):
            static_input.copy_(tensor, non_blocking=True)
        self._graph.replay()
        return dict(zip(self._metric_names, self._outputs.clone(), strict=True))
