import pytest
import torch

from autorisk.batch import TILE_SIZE
from autorisk.config import ModelSettings
from autorisk.model.settings import apply_plugin_defaults
from autorisk.registry import ENCODERS
from tests.encoders.reference import SEGMENT_LENGTHS, WIDTH, make_layout


@pytest.mark.parametrize(
    "settings",
    [
        *({"encoder": name} for name in ENCODERS.list_names()),
        {"attention": "fixed"},
        {"pooling": "mean"},
        {"pooling": "mean", "attention": "fixed"},
        {"encoder": "attention", "slots": 3, "attention": "fixed"},
    ],
    ids=str,
)
def test_encoder_output_independent_of_batch_and_padding(settings):
    torch.manual_seed(0)
    shape = apply_plugin_defaults(ModelSettings(hidden=WIDTH, **settings))
    encoder = ENCODERS.get(shape.encoder)(shape).eval()
    layout = make_layout(SEGMENT_LENGTHS)
    events = torch.randn(len(layout.owner), TILE_SIZE, shape.embedding_width)
    batch_output = encoder(events, layout)
    assert batch_output.isfinite().all()

    for sequence_index, segment_lengths in enumerate(SEGMENT_LENGTHS):
        single_layout = make_layout([segment_lengths], padding_tile_count=0)
        in_sequence = layout.owner == sequence_index
        single_events = torch.where(single_layout.valid[..., None], events[in_sequence], 7.0)
        actual = encoder(single_events, single_layout)[single_layout.valid]
        torch.testing.assert_close(actual, batch_output[in_sequence][single_layout.valid], atol=1e-5, rtol=1e-4)
