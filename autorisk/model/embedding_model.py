"""The complete forward pass, from a batch to the embeddings that users receive.

    fields, event features -> slot embeddings -> encoder -+-> read-out -+-> output projection -> embedding
    decayed counts at the cut-off ------------------------+             |
    token counts -> count projection -----------------------------------+

`Network` ends at the read-out and holds all trainable parameters. The count projection (`model.sketch` in a config)
and the output projection are fitted in closed form. A non-causal model has no event features and no decayed counts.
"""

from collections.abc import Iterator
from copy import deepcopy
from typing import Self

import torch
from torch import Tensor, nn

from autorisk.batch import Batch, apply_with_padded_rows
from autorisk.config import ModelSettings
from autorisk.data.event_store import EventStore
from autorisk.data.point_in_time import CutoffTimes, EventSequences
from autorisk.data.schema import FittedSource
from autorisk.encoders.layers import apply_linear
from autorisk.errors import InputError
from autorisk.model.inputs.collate import collate_sequences
from autorisk.model.inputs.count_projection import CountProjection
from autorisk.model.inputs.temporal_features import TemporalFeaturizer
from autorisk.model.inputs.tiling import DEFAULT_TILING, split_by_tile_count
from autorisk.model.inputs.token_counts import add_age_counts
from autorisk.model.network import Network

_MAX_PARAMETER_COUNT = 10**9


class EmbeddingModel(nn.Module):
    """Maps each sequence to its embedding: an affine map of the network's vector and the count projection."""

    output_mean: Tensor  # [width]; registered only with a count projection
    output_projection: Tensor  # [width, width]; likewise
    device_marker: Tensor

    def __init__(
        self,
        schema: list[FittedSource],
        settings: ModelSettings,
        temporal_featurizer: TemporalFeaturizer | None = None,
    ) -> None:
        """`temporal_featurizer` is required if `settings.causal`, and must otherwise be None."""
        super().__init__()
        _validate_parameter_count(schema, settings)
        self.schema = schema
        self.settings = settings
        self.temporal_featurizer = temporal_featurizer
        self.network = Network(schema, settings, temporal_featurizer)
        self.count_projection = self.create_count_projection() if settings.sketch and self.is_trainable else None
        if self.count_projection:
            width = settings.hidden + sum(self.count_projection.block_widths)
            self.register_buffer("output_mean", torch.zeros(width))
            self.register_buffer("output_projection", torch.eye(width))
        # Tracks the device, since the model may have no parameters.
        self.register_buffer("device_marker", torch.zeros(0), persistent=False)

    @property
    def is_trainable(self) -> bool:
        """Whether the model has trainable parameters."""
        return self.network.readout.learned

    @property
    def device(self) -> torch.device:
        """The device of the model's tensors."""
        return self.device_marker.device

    @property
    def supports_prefix_sharing(self) -> bool:
        """Whether one forward pass over a sequence can give the embeddings at several cut-offs."""
        if self.temporal_featurizer is None:
            return False
        return self.count_projection is None or self.count_projection.supports_prefix_sharing

    def split_into_batches(self, sequences: EventSequences, max_tile_count: int) -> Iterator[EventSequences]:
        """Split `sequences` into consecutive groups of at most `max_tile_count` tiles, or of a single sequence."""
        tiling = self.temporal_featurizer.tiling if self.temporal_featurizer else DEFAULT_TILING
        return split_by_tile_count(sequences, max_tile_count, tiling)

    def collate(
        self,
        store: EventStore,
        sequences: EventSequences,
        sizes_per_doubling: int = 4,
        cutoffs: CutoffTimes | None = None,
    ) -> Batch:
        """Build this model's input batch.

        Args:
            store: The store that `sequences` refers to.
            sequences: The sequences of the batch.
            sizes_per_doubling: Granularity to which the tile count is rounded up; see `round_up_size`.
            cutoffs: The cut-offs to compute embeddings at, if the model `supports_prefix_sharing`. By default each
                sequence has only its own cut-off.
        """
        if not self.temporal_featurizer:
            return collate_sequences(store, sequences, None, sizes_per_doubling)
        batch = self.temporal_featurizer.collate(store, sequences, None, sizes_per_doubling, cutoffs)
        if self.count_projection and batch.shared_cutoffs:
            return batch._replace(cut_offs=add_age_counts(store, batch, batch.shared_cutoffs))
        return batch

    def forward(self, batch: Batch) -> Tensor:
        """Return one embedding for each sequence, or for each cut-off if the batch has shared cut-offs."""
        return self.project(self.compute_unprojected(batch))

    def compute_unprojected(self, batch: Batch) -> Tensor:
        """Return the input of `project`: the network's vectors, concatenated with the count projection if any."""
        encoded = self.network(batch)
        vectors = encoded.at_cut_offs if batch.shared_cutoffs else encoded.vectors
        if not self.count_projection:
            return vectors
        return torch.cat([vectors, self.count_projection(batch)], dim=1)

    def project(self, unprojected: Tensor) -> Tensor:
        """Center `unprojected`, shape [rows, width], and apply the output projection in fp32."""
        if not self.count_projection:
            return unprojected
        with torch.autocast(unprojected.device.type, enabled=False):
            centered = unprojected - self.output_mean
            return apply_with_padded_rows(lambda rows: apply_linear(rows, self.output_projection.T), centered)

    def create_count_projection(self) -> CountProjection:
        """Create an unfitted count projection for this model's fields."""
        field_embeddings = [source.fields for source in self.network.sources]
        return CountProjection(self.schema, list(field_embeddings), self.settings.hidden)

    def create_untrained_copy(self) -> EmbeddingModel:
        """Return a randomly initialized model with the same network architecture and no count projection."""
        settings = self.settings.model_copy(update={"sketch": False})
        model = EmbeddingModel(self.schema, settings, self.temporal_featurizer).to(self.device)
        # The read-out's buffers standardize its inputs, and do not depend on training.
        model.network.readout.load_state_dict(dict(self.network.readout.named_buffers()), strict=False)
        return model

    def copy(self) -> Self:
        """Return a deep copy that shares the read-only schema and temporal featurizer."""
        shared = {id(self.schema): self.schema, id(self.temporal_featurizer): self.temporal_featurizer}
        return deepcopy(self, shared)


def require_trainable(model: EmbeddingModel, purpose: str) -> None:
    """Raise `InputError` if `model` has no trainable parameters. `purpose` names the operation in the message."""
    if not model.is_trainable:
        raise InputError(
            f"model.encoder: is none, so there is no encoder for {purpose}; train with `encoder: autorisk`"
        )


def _validate_parameter_count(schema: list[FittedSource], settings: ModelSettings) -> None:
    """Check an upper bound on the parameter count, so that an oversized model is rejected before it is allocated."""
    token_count = sum(field.plugin.tokens + 256 for source in schema for field in source.fields)
    width = max(settings.hidden, settings.embedding_width)
    parameter_count = width * (4 * token_count + 12 * width * getattr(settings, "blocks", 1) + settings.max_events)
    if parameter_count > _MAX_PARAMETER_COUNT:
        raise InputError(
            f"model: would have up to {parameter_count / 1e9:,.1f} billion parameters, and the limit is one billion; "
            "lower `hidden`, `blocks`, or the fields' `max_values` and `hash_buckets`"
        )
