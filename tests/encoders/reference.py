"""Helpers that compare a layer on packed tiles with a reference implementation on one sequence."""

import torch

from autorisk.batch import TILE_SIZE, Layout
from autorisk.encoders.tiles import TileMasks

WIDTH = 16
SEGMENT_LENGTHS = [[3], [64], [70, 5], [], [1], [32, 33]]  # For each sequence.


def make_layout(segment_lengths, padding_tile_count=2):
    valid = []
    sequence_indices = []
    segment_ids = []
    for sequence_index, lengths in enumerate([*segment_lengths, *[[]] * padding_tile_count]):
        for length in lengths or [0]:
            first_tile = len(valid)
            for start in range(0, max(1, length), TILE_SIZE):
                valid.append(torch.arange(TILE_SIZE) < length - start)
                sequence_indices.append(sequence_index)
                segment_ids.append(first_tile)
    segments = torch.tensor(segment_ids)
    positions = (torch.arange(len(valid)) - segments)[:, None] * TILE_SIZE + torch.arange(TILE_SIZE)
    return Layout(torch.stack(valid), torch.tensor(sequence_indices), segments, compute_times(positions))


def compute_times(positions):
    """Return the unevenly spaced times that `make_layout` assigns to positions in a segment."""
    return 0.01 * positions**0.8


def make_masks(layer, layout, is_causal):
    return TileMasks.from_layout(layout, torch.float32, is_causal, getattr(layer, "head_count", 1))


def assert_same_outputs_and_gradients(actual, expected, inputs):
    output_weights = torch.randn_like(expected)
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-4)
    gradients = [
        torch.autograd.grad((output * output_weights).sum(), inputs, retain_graph=True) for output in (actual, expected)
    ]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)


def assert_matches_reference(layer, compute_reference, group_by, is_causal=False):
    """Compare `layer` with `compute_reference`, which takes the unpadded tiles of one group.

    `group_by` is the attribute of the layout that identifies a group: `owner` for a sequence, or `segment`.
    """
    # In the larger batch, chunk boundaries fall inside sequences and the last chunk is incomplete.
    for segment_lengths, chunk_count in ((SEGMENT_LENGTHS, 1), (SEGMENT_LENGTHS * 3 + [[128]], 3)):
        layout = make_layout(segment_lengths)
        masks = make_masks(layer, layout, is_causal)
        assert len(masks.band.key_indices) == chunk_count

        torch.manual_seed(0)
        for parameter in layer.parameters():
            torch.nn.init.normal_(parameter, std=0.3)
        events = torch.randn(len(layout.owner), TILE_SIZE, WIDTH, requires_grad=True)
        group_ids = getattr(layout, group_by)
        expected = []
        for group_id in group_ids.unique():
            tile_indices = ((group_ids == group_id) & layout.valid.any(1)).nonzero()[:, 0]
            if len(tile_indices):
                expected.append(compute_reference([events[index][layout.valid[index]] for index in tile_indices]))
        actual = layer(events, masks)[layout.valid]
        assert_same_outputs_and_gradients(actual, torch.cat(expected), [events, *layer.parameters()])
