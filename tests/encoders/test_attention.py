import pytest
import torch
from torch.nn import functional

from autorisk.batch import TILE_SIZE
from autorisk.encoders.attention import (
    BlockAttention,
    CausalBlockAttention,
    CausalFixedSizeAttention,
    FixedSizeAttention,
)
from autorisk.encoders.layers import GatedConvolution
from tests.encoders.reference import WIDTH, assert_matches_reference, compute_times, make_layout, make_masks


def compute_reference_attention(query, key, value, is_causal=False):
    head_outputs = [
        functional.scaled_dot_product_attention(head_query, key, value, is_causal=is_causal)
        for head_query in query.split(key.shape[-1], -1)
    ]
    return torch.cat(head_outputs, -1)


def compute_reference_block_attention(layer, tiles, is_causal):
    local_outputs = [
        compute_reference_attention(*layer.local_qkv(tile).split(layer.split_sizes, -1), is_causal) for tile in tiles
    ]
    tile_means = torch.stack([output.mean(0) for output in local_outputs])
    global_outputs = compute_reference_attention(*layer.global_qkv(tile_means).split(layer.split_sizes, -1), is_causal)
    if is_causal:
        global_outputs = [0, *global_outputs[:-1]]
    outputs = [local + shared for local, shared in zip(local_outputs, global_outputs, strict=True)]
    return layer.output_projection(torch.cat(outputs))


@pytest.mark.parametrize("head_count", [1, 2, 4])
def test_block_attention_matches_reference(head_count):
    layer = BlockAttention(WIDTH, head_count)
    assert_matches_reference(layer, lambda tiles: compute_reference_block_attention(layer, tiles, False), "owner")


def test_causal_block_attention_matches_reference():
    layer = CausalBlockAttention(WIDTH, 2)
    assert_matches_reference(
        layer, lambda tiles: compute_reference_block_attention(layer, tiles, True), "segment", is_causal=True
    )


@pytest.mark.parametrize("head_count", [1, 2])
def test_fixed_size_attention_matches_reference(head_count):
    layer = FixedSizeAttention(WIDTH, head_count, memory_size=5)

    def compute_reference(tiles):
        query, value, scores = layer.input_projection(torch.cat(tiles)).split(layer.split_sizes, -1)
        memory = scores.softmax(0).T @ value
        return layer.output_projection(compute_reference_attention(query, memory + layer.memory_keys, memory))

    assert_matches_reference(layer, compute_reference, "owner")


def test_causal_fixed_size_attention_matches_decaying_memory():
    layer = CausalFixedSizeAttention(WIDTH, 2, memory_size=5)

    def compute_reference(tiles):
        query, value, scores = layer.input_projection(torch.cat(tiles)).split(layer.split_sizes, -1)
        times = compute_times(torch.arange(len(value)))
        outputs = []
        for position in range(len(value)):
            prefix = slice(position + 1)
            weights = scores[prefix].exp() * torch.exp(-(times[position] - times[prefix, None]) * layer.decay_rates)
            memory = (weights / weights.sum(0)).T @ value[prefix]
            outputs.append(compute_reference_attention(query[position : position + 1], layer.memory_keys, memory))
        return layer.output_projection(torch.cat(outputs))

    assert_matches_reference(layer, compute_reference, "segment", is_causal=True)


@pytest.mark.parametrize(
    ("layer", "is_causal", "is_global"),
    [
        (BlockAttention(WIDTH, 2), False, True),
        (FixedSizeAttention(WIDTH, 2, 8), False, True),
        (GatedConvolution(WIDTH, 5), False, False),
        (CausalBlockAttention(WIDTH, 2), True, True),
        (CausalFixedSizeAttention(WIDTH, 2, 8), True, True),
    ],
)
def test_attention_receptive_field_spans_4000_events(layer, is_causal, is_global):
    layout = make_layout([[4000], [40]])
    events = torch.randn(len(layout.owner), TILE_SIZE, WIDTH, requires_grad=True)
    layer(events, make_masks(layer, layout, is_causal)).flatten(0, 1)[3999].square().sum().backward()
    assert bool(events.grad[0, 0].abs().sum() > 0) == is_global
    assert not events.grad[layout.owner > 0].any()
