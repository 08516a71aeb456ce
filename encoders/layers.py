"""Layers shared by the encoders: normalization, dropout, linear maps and the gated depthwise separable convolution."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from autorisk.encoders.tiles import TileMasks

# The minimum batch size for which torch dispatches a 1x1 convolution to oneDNN. It must divide the number of slots.
_CONVOLUTION_BATCH_SIZE = 16
_MIN_CONVOLUTION_ROWS = 128  # With fewer rows, reordering the weights costs more than the convolution saves.
_MAX_BF16_KERNEL_SIZE = 13  # On a CPU, oneDNN can hang on a larger bf16 kernel.


class ParameterFreeLayerNorm(nn.Module):
    """Layer normalization without a learned affine transform."""

    ones: Tensor
    zeros: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        # The CPU kernel is vectorized only if it gets a weight and a bias.
        self.register_buffer("ones", torch.ones(width), persistent=False)
        self.register_buffer("zeros", torch.zeros(width), persistent=False)

    def forward(self, events: Tensor) -> Tensor:
        return functional.layer_norm(events, self.ones.shape, self.ones, self.zeros)


def apply_dropout(values: Tensor, probability: float) -> Tensor:
    """Zero each element with `probability`, and rescale the rest.

    On a CPU the mask is drawn with NumPy: torch draws one number at a time, which is ten times slower.
    """
    if not probability:
        return values
    if not values.is_cpu or torch.compiler.is_compiling():
        return functional.dropout(values, probability)
    # Seeded from torch's generator, so that a resumed run and a recomputed layer get the same mask.
    generator = np.random.SFC64(int(torch.randint(2**62, ())))
    # Each 64-bit draw gives four 16-bit numbers.
    draws = generator.random_raw(-(-values.numel() // 4)).view(np.uint16)[: values.numel()]
    keep_mask = torch.from_numpy((draws >= int(probability * 2**16)).view(np.uint8)).view(values.shape)
    return values * keep_mask.to(values.dtype).mul_(1 / (1 - probability))


class FastDropout(nn.Dropout):
    """`nn.Dropout` with the faster CPU sampling of `apply_dropout`."""

    def forward(self, input: Tensor) -> Tensor:
        return apply_dropout(input, self.p * self.training)


def apply_pointwise_linear(events: Tensor, weight: Tensor) -> Tensor:
    """Compute `functional.linear(events, weight)`, as a 1x1 convolution for 3-D fp32 input on a CPU."""
    if events.dim() != 3 or not events.is_cpu or torch.is_autocast_enabled("cpu") or torch.compiler.is_compiling():
        return functional.linear(events, weight)
    # In fp32 a matrix product runs on MKL and a convolution on oneDNN, which is twice as fast on AMD processors.
    channels_last = events.reshape(_CONVOLUTION_BATCH_SIZE, 1, -1, events.shape[-1]).permute(0, 3, 1, 2)
    output = functional.conv2d(channels_last, weight[:, :, None, None])
    return output.permute(0, 2, 3, 1).reshape(*events.shape[:-1], -1)


def apply_linear(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `functional.linear` for 2-D `rows`, with `apply_pointwise_linear` for large inference batches."""
    if torch.is_grad_enabled() or len(rows) < _MIN_CONVOLUTION_ROWS or len(rows) % _CONVOLUTION_BATCH_SIZE:
        return functional.linear(rows, weight, bias)
    product = apply_pointwise_linear(rows[None], weight)[0]
    return product if bias is None else product.add_(bias)


class PointwiseLinear(nn.Linear):
    """A linear layer without bias that uses the fastest kernel for input of shape [tiles, tile_size, in_features]."""

    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__(in_features, out_features, bias=False)

    def forward(self, input: Tensor) -> Tensor:
        return apply_pointwise_linear(input, self.weight)


class GatedConvolution(nn.Module):
    """A depthwise convolution along the sequence, followed by a pointwise gated linear unit (GLU)."""

    def __init__(self, width: int, kernel_size: int, is_causal: bool = False) -> None:
        super().__init__()
        self.is_causal = is_causal
        self.depthwise = nn.Parameter(torch.randn(kernel_size, width) * kernel_size**-0.5)
        self.pointwise = PointwiseLinear(width, 2 * width)
        if is_causal:
            # A gate initialized outside its linear regime learns event order in several times fewer steps.
            nn.init.normal_(self.pointwise.weight[:width], std=0.5 * width**-0.5)
            nn.init.normal_(self.pointwise.weight[width:], std=2 * width**-0.5)
        else:
            # A small output initializes the residual block close to the identity.
            nn.init.normal_(self.pointwise.weight[:width], std=0.1 * width**-0.5)

    def forward(self, events: Tensor, masks: TileMasks) -> Tensor:
        filtered = convolve_depthwise(events, self.depthwise.to(events.dtype), masks, self.is_causal)
        # Two products are faster than `glu`, whose halves are strided and whose backward pass concatenates them.
        signal_weight, gate_weight = self.pointwise.weight.chunk(2)
        signal = apply_pointwise_linear(filtered, signal_weight)
        gate = apply_pointwise_linear(filtered, gate_weight)
        return signal * gate.sigmoid()


def convolve_depthwise(events: Tensor, weight: Tensor, masks: TileMasks, is_causal: bool = False) -> Tensor:
    """Convolve each channel along the sequence, with zero padding at the ends of each segment.

    Args:
        events: Shape [tiles, tile_size, width].
        weight: Shape [kernel_size, width].
        masks: The masks of the batch.
        is_causal: Whether the kernel ends at the output position. Otherwise it is centered on it.

    Returns:
        A tensor with the shape of `events`.
    """
    kernel_size = len(weight)
    if is_causal:
        # Padding slots come last in their segment, so they affect no event and need no masking.
        halo_sizes = (kernel_size - 1, 0)
    else:
        halo_sizes = (kernel_size // 2, kernel_size // 2)
        events = events * masks.valid[..., None]
    return _DepthwiseConvolution.apply(events, weight, masks.is_continuation[1:], halo_sizes)


class _DepthwiseConvolution(torch.autograd.Function):
    """A depthwise convolution with a custom gradient. Torch's CPU backward pass is 30 times slower than its forward."""

    @staticmethod
    def forward(
        ctx: Any, events: Tensor, weight: Tensor, is_continuation: Tensor, halo_sizes: tuple[int, int]
    ) -> Tensor:
        padded = _add_halo(events, is_continuation, *halo_sizes)
        ctx.halo_sizes = halo_sizes
        ctx.save_for_backward(padded, weight, is_continuation)
        return _cross_correlate(padded, weight)

    @staticmethod
    def backward(ctx: Any, output_gradient: Tensor) -> tuple[Tensor, Tensor, None, None]:
        padded, weight, is_continuation = ctx.saved_tensors
        padded_gradient = _add_halo(output_gradient, is_continuation, *ctx.halo_sizes[::-1])
        events_gradient = _cross_correlate(padded_gradient, weight.flip(0))
        # Reduce within tiles first: when compiled, a single reduction rereads the batch for every few channels.
        tile_size = output_gradient.shape[1]
        tile_gradients = [(padded[:, tap : tap + tile_size] * output_gradient).sum(1) for tap in range(len(weight))]
        return events_gradient, torch.stack(tile_gradients).sum(1), None, None


def _add_halo(tiles: Tensor, is_continuation: Tensor, left_size: int, right_size: int) -> Tensor:
    """Extend each tile with the adjacent slots of its neighbors, or with zeros at a segment boundary."""
    blocks = [tiles]
    if left_size:
        blocks.insert(0, functional.pad(tiles[:-1, -left_size:] * is_continuation, (0, 0, 0, 0, 1, 0)))
    if right_size:
        blocks.append(functional.pad(tiles[1:, :right_size] * is_continuation, (0, 0, 0, 0, 0, 1)))
    return torch.cat(blocks, dim=1)


def _cross_correlate(padded: Tensor, weight: Tensor) -> Tensor:
    """Cross-correlate [tiles, length, width] with [kernel_size, width] channel by channel, without further padding."""
    kernel_size, width = weight.shape
    if torch.compiler.is_compiling():
        # Elementwise operations fuse with those around them.
        tile_size = padded.shape[1] - kernel_size + 1
        total = padded[:, :tile_size] * weight[0]
        for tap in range(1, kernel_size):
            total = total + padded[:, tap : tap + tile_size] * weight[tap]
        return total
    if kernel_size > _MAX_BF16_KERNEL_SIZE and padded.is_cpu and padded.dtype == torch.bfloat16:
        with torch.autocast("cpu", enabled=False):
            return _cross_correlate(padded.float(), weight.float()).to(padded.dtype)
    channels_last = padded.unsqueeze(1).permute(0, 3, 1, 2)
    filtered = functional.conv2d(channels_last, weight.t()[:, None, None].contiguous(), groups=width)
    return filtered.permute(0, 2, 3, 1).squeeze(1)
