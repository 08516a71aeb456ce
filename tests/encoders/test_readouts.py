import torch

from autorisk.batch import TILE_SIZE
from autorisk.encoders.readouts import pool_mean
from tests.encoders.reference import SEGMENT_LENGTHS, WIDTH, assert_same_outputs_and_gradients, make_layout


def test_pool_mean_matches_reference():
    layout = make_layout(SEGMENT_LENGTHS)
    lengths = torch.tensor([sum(segment_lengths) for segment_lengths in SEGMENT_LENGTHS])
    events = torch.randn(len(layout.owner), TILE_SIZE, WIDTH, requires_grad=True)
    sequences = events[layout.valid].split(lengths.tolist())
    expected = torch.stack([sequence.sum(0) / max(1, len(sequence)) for sequence in sequences])
    assert_same_outputs_and_gradients(pool_mean(events, layout, lengths), expected, [events])
