"""Closed-form fitting before pretraining: the temporal featurizer, the count projection and the initial embeddings."""

import numpy as np
import torch

from autorisk.clock import MAX_TIMESTAMP
from autorisk.config import ModelSettings
from autorisk.data.event_store import DiskEventStore
from autorisk.data.point_in_time import EventSequences, gather_sequences
from autorisk.model.embedding_model import EmbeddingModel
from autorisk.model.inputs.collate import iter_batches
from autorisk.model.inputs.temporal_features import TemporalFeaturizer
from autorisk.model.inputs.token_counts import TokenCounts

COUNTING_BATCH_TILES = 1024
_MAX_USERS = 30_000
_MAX_FEATURIZER_EVENTS = 1_000_000
_MAX_SVD_EVENTS = 3_000_000
_MAX_SVD_EVENTS_PER_USER = 2000
_INITIAL_EMBEDDING_RMS = 0.5


def fit_temporal_featurizer(
    store: DiskEventStore, user_indices: np.ndarray, settings: ModelSettings
) -> TemporalFeaturizer:
    """Fit the time scales, frequent values and amount quantiles of a causal model on the training users."""
    histories = gather_training_histories(store, user_indices, settings.max_events, _MAX_FEATURIZER_EVENTS)
    return TemporalFeaturizer.fit(store, histories, min_tile_size=getattr(settings, "kernel", 1) - 1)


def initialize_model(model: EmbeddingModel, store: DiskEventStore, user_indices: np.ndarray, seed: int) -> None:
    """Fit the count projection, and initialize the token embeddings if `model.start` is "cooccurrence".

    Both come from one truncated SVD of the TF-IDF matrix of users by tokens, as in latent semantic analysis.
    """
    settings = model.settings
    projection = model.count_projection or model.create_count_projection()
    max_history_length = min(_MAX_SVD_EVENTS_PER_USER, settings.max_events)
    histories = gather_training_histories(store, user_indices, max_history_length, _MAX_SVD_EVENTS)
    batches = iter_batches(store, histories, COUNTING_BATCH_TILES)
    token_counts = TokenCounts.concatenate([projection.count_tokens(batch) for batch in batches])
    components = projection.fit(
        token_counts, seed, tfidf_only_width=None if model.count_projection else settings.hidden
    )
    frequencies = torch.bincount(token_counts.token_ids, token_counts.counts, len(projection.idf)).float()
    if settings.start != "cooccurrence" or not frequencies.any():
        return

    embeddings = components[:, : settings.hidden] * projection.idf[:, None]
    embeddings *= _INITIAL_EMBEDDING_RMS / (embeddings.square().mean(1) @ frequencies / frequencies.sum()).sqrt()
    for (source_index, field_index), offset in projection.token_offsets.items():
        tokens = slice(offset, offset + model.schema[source_index].fields[field_index].plugin.tokens)
        source = model.network.sources[source_index]
        source.fields[field_index].start_from(embeddings[tokens, : source.field_width], frequencies[tokens])


def gather_training_histories(
    store: DiskEventStore, user_indices: np.ndarray, max_history_length: int, max_total_events: int
) -> EventSequences:
    """Return the histories up to the training cutoff of the first `user_indices`, with about `max_total_events`."""
    lengths = np.minimum(store.training_event_counts[user_indices[:_MAX_USERS]].sum(axis=1), max_history_length)
    user_count = min(len(lengths), 1 + np.searchsorted(np.cumsum(lengths), max_total_events))
    user_indices = user_indices[:user_count]
    source_cutoffs = store.training_cutoffs[user_indices]
    has_time = [source.read_options.has_time for source in store.sources]
    cutoff_times = source_cutoffs[:, has_time].min(axis=1, initial=MAX_TIMESTAMP)
    return gather_sequences(store, user_indices, source_cutoffs, max_history_length)._replace(cutoff_times=cutoff_times)
