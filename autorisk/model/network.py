"""The trainable network: field embeddings, then an encoder, then a read-out."""

import torch
from torch import Tensor, nn

from autorisk.batch import Batch, Codes, Encoded, Layout, SourceBatch, apply_with_padded_rows
from autorisk.config import ModelSettings
from autorisk.data.schema import FittedSource
from autorisk.encoders.layers import ParameterFreeLayerNorm
from autorisk.fields.table import embedding_bag_sum
from autorisk.model.inputs.context_lookups import ContextLookups
from autorisk.model.inputs.decayed_counts import DecayedCounts
from autorisk.model.inputs.event_features import EventFeaturizer
from autorisk.model.inputs.temporal_features import TemporalFeaturizer
from autorisk.plugins import Field, FieldEmbedding
from autorisk.registry import ENCODERS, READOUTS

_MIN_FIELD_WIDTH = 16
_CONTEXT_INIT_STD = 0.2


class SourceEmbedding(nn.Module):
    """Fuses the field embeddings of one source into one embedding for each slot."""

    def __init__(self, fields: list[Field], width: int, fusion: str, featurizer: EventFeaturizer | None = None) -> None:
        """Create the embeddings.

        Args:
            fields: The fitted fields of the source.
            width: The width of the output.
            fusion: `add` sums field embeddings of full width. `concat` concatenates narrower ones and projects them.
            featurizer: In a causal model, the featurizer of `SourceBatch.context`.
        """
        super().__init__()
        self.uses_concat = fusion == "concat"
        self.field_width = min(width, max(_MIN_FIELD_WIDTH, 2 * width // len(fields))) if self.uses_concat else width
        self.fields: list[FieldEmbedding] = nn.ModuleList(field.embedding(self.field_width) for field in fields)  # type: ignore[assignment]
        self.source_embedding = nn.Parameter(0.1 * torch.randn(width))  # Added to every event to identify its source.
        self.mask_embeddings = nn.Parameter(0.1 * torch.randn(len(fields), self.field_width))  # [MASK] of each field.
        if self.uses_concat:
            projection = torch.empty(len(fields) * self.field_width, width)
            self.fusion_projection = nn.Parameter(nn.init.orthogonal_(projection))
        self.context_lookups = ContextLookups(featurizer) if featurizer else None
        context_row_count = featurizer.embedding_row_count if featurizer else 0
        self.context_embeddings = (
            nn.Parameter(_CONTEXT_INIT_STD * torch.randn(context_row_count, width)) if context_row_count else None
        )

    def forward(self, source: SourceBatch, slot_count: int) -> Tensor:
        """Return the sum of the event embeddings in each slot, shape [slot_count, width].

        Fields that are table lookups are fused into one embedding bag over their concatenated tables, because a
        separate lookup and addition for each would be limited by memory bandwidth.
        """
        slots = source.slot
        tables = [self.source_embedding[None]]
        table_indices = [torch.zeros(len(slots), 1, dtype=torch.int64, device=slots.device)]
        dense_embeddings = []
        for embedding, field, mask_embedding in zip(self.fields, source.fields, self.mask_embeddings, strict=True):
            lookup = None if self.uses_concat else embedding.table_rows(field.codes)
            if lookup is None:
                dense_embeddings.append(_apply_mask(embedding(field.codes), field.mask, mask_embedding))
                continue
            table, indices = lookup
            mask_index = sum(map(len, tables))
            indices = indices.long() + (mask_index + 1)
            if field.mask is not None:
                indices = indices.masked_fill(field.mask[:, None], mask_index)
            # A masked event looks up the mask row once for each of its indices.
            tables += [mask_embedding[None] / indices.shape[1], table]
            table_indices.append(indices)

        total = _sum_rows_by_slot(torch.cat(tables), torch.cat(table_indices, dim=1), None, slots, slot_count)
        if self.context_lookups and self.context_embeddings is not None and source.context:
            rows, weights = self.context_lookups(source.context)
            total = total + _sum_rows_by_slot(self.context_embeddings, rows, weights, slots, slot_count)
        if self.uses_concat:
            concatenated = torch.cat(dense_embeddings, dim=-1)
            dense_embeddings = [apply_with_padded_rows(lambda rows: rows @ self.fusion_projection, concatenated)]
        for embeddings in dense_embeddings:
            total = total.index_add(0, slots, embeddings.to(total.dtype))
        return total

    def compute_losses(self, states: Tensor, codes: list[Codes]) -> Tensor:
        """Compute the loss of predicting each event's fields, with output weights tied to the embeddings.

        Args:
            states: Shape [events, width].
            codes: The target codes of each field.

        Returns:
            The mean loss over the fields, shape [events].
        """
        if self.uses_concat:
            field_states = list((states @ self.fusion_projection.T).split(self.field_width, dim=-1))
        else:
            field_states = [states] * len(self.fields)
        losses = [
            field.loss(inputs, targets).float()
            for field, inputs, targets in zip(self.fields, field_states, codes, strict=True)
        ]
        return torch.stack(losses).mean(0)


def _sum_rows_by_slot(table: Tensor, rows: Tensor, weights: Tensor | None, slots: Tensor, slot_count: int) -> Tensor:
    """Sum the weighted table `rows`, shape [events, lookups], of each slot's events into [slot_count, width]."""
    if table.is_cpu:
        event_offsets = torch.searchsorted(slots, torch.arange(slot_count + 1))
        return embedding_bag_sum(table, rows, event_offsets * rows.shape[1], weights)
    # A GPU sums each bag serially, so one slot with many events, such as the padding, would delay the whole step.
    event_sums = embedding_bag_sum(table, rows, None, weights)
    return event_sums.new_zeros(slot_count, table.shape[1]).index_add(0, slots, event_sums)


def _apply_mask(embeddings: Tensor, mask: Tensor | None, mask_embedding: Tensor) -> Tensor:
    """Replace the rows of `embeddings` with `mask_embedding` where `mask` is true."""
    if mask is None:
        return embeddings
    weights = mask[:, None].to(embeddings.dtype)
    return torch.addcmul(embeddings * (1 - weights), weights, mask_embedding.to(embeddings.dtype))


class Network(nn.Module):
    """Embeds the events, encodes each sequence, and pools it into a vector of width `settings.hidden`."""

    def __init__(
        self,
        schema: list[FittedSource],
        settings: ModelSettings,
        temporal_featurizer: TemporalFeaturizer | None = None,
    ) -> None:
        """`temporal_featurizer` is required if `settings.causal`, and must otherwise be None."""
        super().__init__()
        readout_class = READOUTS.get(str(settings.pooling), "model.pooling")
        self.embedding_width = settings.embedding_width if readout_class.learned else 0
        self.sources: list[SourceEmbedding] = nn.ModuleList()  # type: ignore[assignment]
        if readout_class.learned:
            for index, source in enumerate(schema):
                fields = [field.plugin for field in source.fields]
                featurizer = temporal_featurizer.event_featurizers[index] if temporal_featurizer else None
                self.sources.append(SourceEmbedding(fields, self.embedding_width, settings.fusion, featurizer))
        self.decayed_counts = DecayedCounts(temporal_featurizer) if temporal_featurizer else None
        for source_embedding in self.sources:
            for field_embedding in source_embedding.fields:
                if settings.mlm_head == "bert":
                    field_embedding.use_full_softmax()
                if temporal_featurizer:
                    field_embedding.ignore_cut_off()
        self.readout = readout_class(settings, temporal_featurizer.feature_count if temporal_featurizer else 0)
        self.encoder = ENCODERS.get(settings.encoder, "model.encoder")(settings)
        state_width = self.embedding_width if settings.causal else settings.hidden
        self.norm = nn.Identity() if self.encoder.normalised else ParameterFreeLayerNorm(state_width)

    def forward(self, batch: Batch) -> Encoded:
        """Return the state of each slot and the vector of each sequence.

        The read-out calls the encoder, because the `cls` read-out must first prepend its token.
        """
        batch = self.add_decayed_counts(batch)
        return self.readout(batch, self.embed_events(batch), self._encode)

    def add_decayed_counts(self, batch: Batch) -> Batch:
        """Return `batch` with `cut_offs.counts`, if the model is causal and the batch lacks them."""
        if not self.decayed_counts or not batch.cut_offs or batch.cut_offs.counts is not None:
            return batch
        with torch.autocast(batch.user.device.type, enabled=False):
            return batch._replace(cut_offs=batch.cut_offs._replace(counts=self.decayed_counts(batch)))

    def embed_events(self, batch: Batch) -> Tensor:
        """Return the embedding of each slot, shape [tiles, tile_size, embedding_width], with zeros for padding."""
        slot_count = batch.layout.valid.numel()
        device = batch.user.device
        dtype = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else torch.float32
        # `self.sources` is empty in a model without trainable parameters.
        sums = [embedding(source, slot_count) for embedding, source in zip(self.sources, batch.sources, strict=False)]
        events = sum(sums[1:], sums[0]) if sums else torch.zeros(slot_count, 0, device=device)
        if batch.cut_offs:
            # Divide by the square root of the slot's event count, so that a large sum does not dominate the residuals.
            slots = torch.cat([source.slot for source in batch.sources])
            event_counts = events.new_zeros(len(events)).scatter_add_(0, slots, events.new_ones(len(slots)))
            events = events * event_counts.clamp(min=1).rsqrt()[:, None]
        return events.to(dtype).view(*batch.layout.valid.shape, self.embedding_width)

    def compute_field_losses(self, source_index: int, states: Tensor, codes: list[Codes]) -> Tensor:
        """Return `SourceEmbedding.compute_losses` for one source. Tasks receive this method as `field_losses`."""
        return self.sources[source_index].compute_losses(states, codes)

    def _encode(self, events: Tensor, layout: Layout) -> Tensor:
        return self.norm(self.encoder(events, layout))
