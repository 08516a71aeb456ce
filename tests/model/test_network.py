import pytest
import torch
from torch.nn import functional

from autorisk.batch import Codes, FieldBatch, SourceBatch
from autorisk.fields.text.pooling import ConvTextEmbedding
from autorisk.model.network import SourceEmbedding
from tests.encoders.reference import WIDTH, assert_same_outputs_and_gradients


@pytest.mark.parametrize("vocabulary_size", [5, 20])  # Below and above the total length of the texts.
def test_conv_text_embedding_matches_conv1d(vocabulary_size):
    layer = ConvTextEmbedding(vocabulary_size, WIDTH)
    texts = [torch.randint(vocabulary_size, (length,)) for length in (1, 7, 2, 1)]

    def compute_reference(text):
        embeddings = layer.phrase_embedding[functional.pad(text, (1, 1), value=vocabulary_size)]
        kernel = layer.convolution.weight.unflatten(1, (3, -1)).transpose(1, 2)
        phrases = functional.conv1d(embeddings.T, kernel, layer.convolution.bias).relu()
        return layer.weight[text].mean(0) + layer.phrase_projection(phrases.mean(1))

    actual = layer(Codes(torch.cat(texts), torch.tensor([0, 1, 8, 10, 11])))
    parameters = [parameter for name, parameter in layer.named_parameters() if name != "bias"]
    assert_same_outputs_and_gradients(actual, torch.stack([compute_reference(text) for text in texts]), parameters)


def test_source_embedding_fused_lookup_matches_sum_of_fields(synthetic_run):
    module = SourceEmbedding([field.plugin for field in synthetic_run.schema[0].fields], WIDTH, "add")
    field_codes = [Codes(torch.randint(4, (9,))) for _ in range(3)]
    field_codes += [Codes(torch.randint(4, (18,)), torch.arange(0, 19, 2)), Codes(torch.randint(8, (9, 4)))]
    fields = [FieldBatch(codes, False, False, torch.rand(9) < 0.3) for codes in field_codes]
    slots = torch.tensor([0, 1, 1, 1, 2, 4, 4, 5, 6])

    event_embeddings = module.source_embedding + sum(
        torch.where(field.mask[:, None], mask_embedding, embedding(field.codes))
        for embedding, field, mask_embedding in zip(module.fields, fields, module.mask_embeddings, strict=True)
    )
    assert_same_outputs_and_gradients(
        module(SourceBatch(slots, slots, fields, slots), 8),
        torch.zeros(8, WIDTH).index_add(0, slots, event_embeddings),
        [parameter for name, parameter in module.named_parameters() if not name.endswith("bias")],
    )
