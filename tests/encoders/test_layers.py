import pytest
import torch
from torch.nn import functional

from autorisk.encoders.layers import GatedConvolution, apply_dropout
from tests.encoders.reference import WIDTH, assert_matches_reference


def compute_reference_convolution(layer, channels, padding):
    filtered = functional.conv1d(channels, layer.depthwise.T[:, None], padding=padding, groups=WIDTH)
    return functional.glu(layer.pointwise(filtered.T))


@pytest.mark.parametrize("kernel_size", [1, 5, 31, 63])
@pytest.mark.parametrize("is_compiling", [False, True])
def test_gated_convolution_matches_conv1d(kernel_size, is_compiling, monkeypatch):
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: is_compiling)
    layer = GatedConvolution(WIDTH, kernel_size)

    def compute_reference(tiles):
        return compute_reference_convolution(layer, torch.cat(tiles).T, "same")

    assert_matches_reference(layer, compute_reference, "segment")


@pytest.mark.parametrize("kernel_size", [1, 5, 33])
def test_gated_convolution_causal_matches_left_padded_conv1d(kernel_size):
    layer = GatedConvolution(WIDTH, kernel_size, is_causal=True)

    def compute_reference(tiles):
        return compute_reference_convolution(layer, functional.pad(torch.cat(tiles).T, (kernel_size - 1, 0)), 0)

    assert_matches_reference(layer, compute_reference, "segment", is_causal=True)


def test_apply_dropout_preserves_mean():
    torch.manual_seed(0)
    output = apply_dropout(torch.ones(333, 301), 0.2)
    assert output.unique().tolist() == [0, 1.25]
    assert output.mean() == pytest.approx(1, abs=0.01)


def test_apply_dropout_follows_torch_seed():
    ones = torch.ones(333, 301)
    outputs = []
    for seed in (0, 0, 1):
        torch.manual_seed(seed)
        outputs.append(apply_dropout(ones, 0.2))
    assert outputs[0].equal(outputs[1])
    assert not outputs[0].equal(outputs[2])
    assert not apply_dropout(ones, 0.2).equal(outputs[2])
