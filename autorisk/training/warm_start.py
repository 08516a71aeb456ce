"""Initialization from a previous run (`train --from`). Known values keep their embeddings, and new ones are added."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from autorisk.artifacts.lineage import validate_has_store, validate_no_leakage
from autorisk.artifacts.model_artifacts import ModelArtifacts
from autorisk.config import Config, ModelSettings
from autorisk.data.event_store import DiskEventStore, StoredSource
from autorisk.data.schema import FittedSource
from autorisk.errors import InputError
from autorisk.fields.tokens import RESERVED_TOKEN_COUNT, UNKNOWN_TOKEN
from autorisk.model.embedding_model import EmbeddingModel
from autorisk.model.inputs.temporal_features import TemporalFeaturizer
from autorisk.plugins import Field
from autorisk.utils.array_io import take_rows

_MAX_MATCHING_EVENTS = 500_000
_NO_PREVIOUS_TOKEN = -1


class WarmStart:
    """A previous model, with a mapping from each token of the new store to that model's token for the same value.

    Args:
        previous: The finished run to start from.
        config: The new run's config.
        settings: The new run's resolved model settings.
        store: The new run's training store.

    Attributes:
        seen_until: For each user of `store`, the timestamp from which the previous model saw no events.

    Raises:
        InputError: If the architectures differ, or if the previous model has seen data that is held out in `config`.
    """

    def __init__(
        self, previous: ModelArtifacts, config: Config, settings: ModelSettings, store: DiskEventStore
    ) -> None:
        validate_has_store(previous, "--from")
        _validate_same_architecture(previous.model, settings, store.schema)
        self._previous = previous
        self.seen_until = previous.get_seen_until(store.user_ids)
        validate_no_leakage(previous, config, store, "--from")
        # Indexed by source, then by field.
        self._token_maps = [
            [_map_to_previous_tokens(source, index, field.plugin) for index, field in enumerate(previous_source.fields)]
            for source, previous_source in zip(store.sources, previous.schema, strict=True)
        ]

    def remap_temporal_featurizer(self, schema: list[FittedSource]) -> TemporalFeaturizer | None:
        """Return the previous model's featurizer, if any, with its frequent values converted to the new tokens."""
        featurizer = self._previous.model.temporal_featurizer
        if not featurizer:
            return None
        event_featurizers = []
        for source, token_maps in zip(featurizer.event_featurizers, self._token_maps, strict=True):
            frequent_tokens = [
                _map_to_new_tokens(token_maps[field_index], tokens)
                for field_index, tokens in zip(source.category_fields, source.frequent_tokens, strict=True)
            ]
            event_featurizers.append(replace(source, frequent_tokens=frequent_tokens))
        return replace(featurizer, schema=schema, event_featurizers=event_featurizers)

    @torch.no_grad()
    def copy_weights(self, model: EmbeddingModel, tasks: Mapping[str, nn.Module]) -> None:
        """Copy the previous network's weights and saved task weights. A new value gets the embedding of `[UNK]`."""
        weights = {key: tensor.cpu() for key, tensor in self._previous.model.network.state_dict().items()}
        for source_index, source in enumerate(model.network.sources):
            for field_index, embedding in enumerate(source.fields):
                prefix = f"sources.{source_index}.fields.{field_index}."
                token_map = self._token_maps[source_index][field_index]
                previous_token_count = self._previous.schema[source_index].fields[field_index].plugin.tokens
                # Either model may lack a key, because the output bias depends on the vocabulary size.
                previous_weights = {key: weights.pop(key) for key in list(weights) if key.startswith(prefix)}
                for key, tensor in embedding.state_dict(prefix=prefix).items():
                    if key in previous_weights:
                        tensor = _remap_token_rows(previous_weights[key], tensor, token_map, previous_token_count)
                    weights[key] = tensor
        model.network.load_state_dict(weights)
        for name, task in tasks.items():
            task_weights = self._previous.task_weights(name)
            if task_weights:
                task.load_state_dict(task_weights)


def _validate_same_architecture(previous: EmbeddingModel, settings: ModelSettings, schema: list[FittedSource]) -> None:
    if _list_field_signatures(previous.schema) != _list_field_signatures(schema):
        raise InputError("--from: that run has other sources or fields; list the same ones in the same order")
    previous_values = previous.settings.model_dump(exclude_none=True)
    values = settings.model_dump(exclude_none=True)
    for key in previous_values | values:
        if previous_values.get(key) != values.get(key):
            raise InputError(
                f"model.{key}: is {values.get(key)}, and {previous_values.get(key)} in the run of --from; "
                "make it the same"
            )


def _list_field_signatures(schema: list[FittedSource]) -> list[tuple[str, str, str, bool]]:
    return [
        (source.name, field.name, field.kind, source.read_options.ordered)
        for source in schema
        for field in source.fields
    ]


def _map_to_previous_tokens(source: StoredSource, field_index: int, previous_field: Field) -> np.ndarray:
    """Return for each token of a field the token of `previous_field` for the same value, or `_NO_PREVIOUS_TOKEN`."""
    field = source.fitted.fields[field_index]
    token_map = np.full(field.plugin.tokens, _NO_PREVIOUS_TOKEN)
    if not len(token_map):
        return token_map

    # Tokens without a name, such as amount buckets, are matched by encoding the same events with both fields.
    stored_codes = source.codes[field_index]
    rows = np.unique(np.linspace(0, stored_codes.event_count - 1, _MAX_MATCHING_EVENTS).astype(np.int64))
    codes = stored_codes.take(rows)
    previous_codes = previous_field.encode_arrays(take_rows(source.values[field.name], rows))
    if codes.offsets is not None and previous_codes.offsets is not None:
        aligned_events = np.flatnonzero(np.diff(codes.offsets) == np.diff(previous_codes.offsets))
        codes = codes.take(aligned_events)
        previous_codes = previous_codes.take(aligned_events)
    token_map[codes.values] = previous_codes.values

    previous_token_by_name = {previous_field.name_of(token): token for token in range(previous_field.tokens)}
    for token in range(len(token_map)):
        name = field.plugin.name_of(token)
        if name is not None:
            token_map[token] = previous_token_by_name.get(name, _NO_PREVIOUS_TOKEN)
    return token_map


def _map_to_new_tokens(token_map: np.ndarray, previous_tokens: np.ndarray) -> np.ndarray:
    """Apply the inverse of `token_map`. A value that no longer exists maps to a token past the new vocabulary."""
    inverse_size = max(token_map.max(initial=0), previous_tokens.max(initial=0)) + 1
    inverse_map = np.full(inverse_size, len(token_map))
    # Reversed, so that the lowest of several new tokens for one previous token is assigned last and wins.
    matched_tokens = np.flatnonzero(token_map != _NO_PREVIOUS_TOKEN)[::-1]
    inverse_map[token_map[matched_tokens]] = matched_tokens
    return np.where(previous_tokens < RESERVED_TOKEN_COUNT, previous_tokens, inverse_map[previous_tokens])


def _remap_token_rows(previous: Tensor, current: Tensor, token_map: np.ndarray, previous_token_count: int) -> Tensor:
    """Reorder `previous` by `token_map` if it has one row per token and at most one extra. Else return it unchanged."""
    if not len(token_map) or previous.dim() == 0:
        return previous
    extra_row_count = len(previous) - previous_token_count
    if extra_row_count not in (0, 1) or len(current) - len(token_map) != extra_row_count:
        return previous
    token_rows = previous[np.where(token_map == _NO_PREVIOUS_TOKEN, UNKNOWN_TOKEN, token_map)]
    return torch.cat([token_rows, previous[previous_token_count:]])
