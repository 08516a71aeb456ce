"""Bag-of-tokens counts of each sample's history, and their TF-IDF."""

from collections.abc import Iterable

import numpy as np
from scipy import sparse

from autorisk.data.event_store import EventStore
from autorisk.data.point_in_time import EventSequences
from autorisk.features.segment_ops import count_sparse
from autorisk.utils.frequencies import compute_idf
from autorisk.utils.ragged import compute_offsets


def count_tokens(store: EventStore, sequence_chunks: Iterable[EventSequences]) -> sparse.csr_array:
    """Count the tokens of every field that has a vocabulary.

    Returns:
        Shape [sequence_count, token_count], with the vocabularies concatenated in schema order.
    """
    vocabulary_sizes = [
        field.plugin.tokens for source in store.schema for field in source.fields if field.plugin.tokens
    ]
    column_offsets = compute_offsets(np.array(vocabulary_sizes, np.int32))
    column_count = sum(vocabulary_sizes) or 1
    blocks = []
    for sequences in sequence_chunks:
        rows = [np.zeros(0, np.int32)]
        columns = [np.zeros(0, np.int32)]
        field_tokens = gather_field_tokens(store, sequences).values()
        for column_offset, (sequence_indices, tokens) in zip(column_offsets, field_tokens, strict=True):
            rows.append(sequence_indices)
            columns.append(column_offset + tokens)
        shape = (len(sequences.user_indices), column_count)
        blocks.append(count_sparse(np.concatenate(rows), np.concatenate(columns), shape))
    return sparse.vstack(blocks, "csr") if len(blocks) > 1 else blocks[0]


def gather_field_tokens(
    store: EventStore, sequences: EventSequences
) -> dict[tuple[int, int], tuple[np.ndarray, np.ndarray]]:
    """Map (source_index, field_index) to (sequence_indices, tokens) for every field that has a vocabulary."""
    field_tokens = {}
    for source_index, source in enumerate(store.sources):
        events = sequences.find_source_events(source_index, len(store.sources))
        rows = sequences.row_indices[events]
        event_sequences = sequences.sequence_indices[events].astype(np.int32)
        for field_index, (field, stored_codes) in enumerate(zip(source.fitted.fields, source.codes, strict=True)):
            if not field.plugin.tokens:
                continue
            codes = stored_codes.take(rows)
            sequence_indices = event_sequences
            if codes.offsets is not None:
                sequence_indices = event_sequences.repeat(np.diff(codes.offsets))
            field_tokens[source_index, field_index] = (sequence_indices, codes.values)
    return field_tokens


def fit_idf(counts: sparse.csr_array) -> np.ndarray:
    """Return the smoothed inverse document frequency of each column of `counts`, with each row as one document."""
    document_count, token_count = counts.shape
    document_frequencies = np.bincount(counts.indices, minlength=token_count)
    return compute_idf(document_frequencies, document_count).astype(np.float32)


def compute_tfidf(counts: sparse.csr_array, idf: np.ndarray) -> sparse.csr_array:
    """Multiply the sublinear term frequencies `1 + log(count)` by `idf`, and L2-normalize each row."""
    weights = (1 + np.log(counts.data)) * idf[counts.indices]
    row_lengths = np.diff(counts.indptr)
    is_nonempty = row_lengths > 0
    norms = np.sqrt(np.add.reduceat(np.square(weights), counts.indptr[:-1][is_nonempty]))
    weights /= np.repeat(norms, row_lengths[is_nonempty])
    return sparse.csr_array((weights, counts.indices, counts.indptr), counts.shape)
