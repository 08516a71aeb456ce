"""Build analogies between users from their events, and measure how well embedding arithmetic solves them.

Users A and B differ in one trait and are otherwise similar, and so are C and D. If the trait is a direction in the
embedding space, then C is a near neighbor of A - B + D.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy.optimize import linear_sum_assignment

from autorisk.data.dataset import Dataset
from autorisk.data.event_store import EventStore
from autorisk.data.point_in_time import EventSequences, count_visible_events, gather_sample_sequences
from autorisk.evaluation.vector_index import find_latest_sample_indices, normalize_vectors, search_exact
from autorisk.features.segment_ops import compute_group_means, lookup_token_indices
from autorisk.fields.tokens import MISSING_TOKEN, RESERVED_TOKEN_COUNT
from autorisk.plugins import Field
from autorisk.utils.array_io import take_rows
from autorisk.utils.frequencies import find_top_values

RECALL_K = 10
_MAX_USERS = 2000
_MAX_EVENTS = 2_000_000
_USER_CHUNK_SIZE = 250
_MIN_PAIRS = 10
_MAX_FREQUENT_TOKENS = 64
_AMOUNT_BUCKET_COUNT = 32
_MAX_TOKEN_NAME_LENGTH = 60


@dataclass(frozen=True)
class AnalogyExample:
    """One analogy, described without user ids.

    Attributes:
        percentiles: The trait's percentile for each of the users "A", "B", "C" and "D".
        rank: The rank of C by similarity to A - B + D, from 1.
        neighbor_rank: The rank of C by similarity to D, from 1.
        user_count: The number of users searched.
    """

    percentiles: dict[str, int]
    rank: int
    neighbor_rank: int
    user_count: int


@dataclass(frozen=True)
class AnalogyScore:
    """Analogy recall for one field.

    Attributes:
        source: The source's name.
        field: The field's name.
        trait: A description of the trait.
        analogy_count: The number of quadruples (A, B, C, D).
        k: The number of nearest neighbors retrieved.
        recall: Recall@k of C for the query A - B + D.
        neighbor_recall: Recall@k of C for the query D.
        random_recall: Expected recall@k of a random ranking.
        example: The first quadruple.
    """

    source: str
    field: str
    trait: str
    analogy_count: int
    k: int
    recall: float
    neighbor_recall: float
    random_recall: float
    example: AnalogyExample


@dataclass(frozen=True)
class Trait:
    """A scalar property of users that is computed from one field, such as their typical amount.

    Attributes:
        source: The source's name.
        field: The field's name.
        description: The trait in words.
        values: Shape [user_count]; NaN for a user without events of the field.
        field_features: The field's distribution, shape [user_count, width], for Euclidean distance.
        residual_features: The same without the trait.
    """

    source: str
    field: str
    description: str
    values: np.ndarray
    field_features: np.ndarray
    residual_features: np.ndarray


def score_analogies(dataset: Dataset, embeddings: np.ndarray, max_events: int, seed: int) -> list[AnalogyScore]:
    """Return a score for each field that has enough matched pairs of users.

    Args:
        dataset: The samples and their events.
        embeddings: Shape [sample_count, width].
        max_events: The number of most recent events that an embedding is computed from.
        seed: Seed for sampling the users and for combining the pairs.
    """
    rng = np.random.default_rng(seed)
    sample_indices = _sample_users(dataset, max_events, rng)
    if len(sample_indices) < 4 * _MIN_PAIRS:
        return []
    sequences = gather_sample_sequences(
        dataset.store, dataset.user_indices[sample_indices], dataset.samples.cutoff_times[sample_indices], max_events
    )
    traits = list(_iter_traits(dataset.store, sequences))
    # Scaled so that three times as many events is about as distant as a very different distribution of one field.
    log_lengths = np.log(np.bincount(sequences.sequence_indices, minlength=len(sample_indices)))[:, None] / 2
    embeddings = np.asarray(embeddings[sample_indices], np.float32)
    scores = []
    for trait in traits:
        field_covariates = [trait.residual_features if other is trait else other.field_features for other in traits]
        high_users, low_users = _match_pairs(trait.values, np.hstack([log_lengths, *field_covariates]))
        if len(high_users) >= _MIN_PAIRS:
            order = rng.permutation(len(high_users))
            scores.append(_score_trait(trait, embeddings, high_users[order], low_users[order]))
    return scores


def _sample_users(dataset: Dataset, max_events: int, rng: np.random.Generator) -> np.ndarray:
    """Draw indices of samples that have events, one for each user: two samples of one user match trivially."""
    latest_indices = find_latest_sample_indices(dataset.samples)
    candidates = rng.permutation(latest_indices[dataset.user_indices[latest_indices] >= 0])
    sample_indices = np.empty(0, np.int64)
    total_event_count = 0
    for start in range(0, len(candidates), _USER_CHUNK_SIZE):
        chunk = candidates[start : start + _USER_CHUNK_SIZE]
        event_counts = count_visible_events(
            dataset.store, dataset.user_indices[chunk], dataset.samples.cutoff_times[chunk], max_events
        )
        sample_indices = np.append(sample_indices, chunk[event_counts > 0])
        total_event_count += event_counts.sum()
        if len(sample_indices) >= _MAX_USERS or total_event_count >= _MAX_EVENTS:
            break
    return sample_indices[:_MAX_USERS]


def _match_pairs(values: np.ndarray, covariates: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Match the top quartile of `values` to the bottom quartile by optimal assignment on `covariates`.

    Returns:
        The high user and the low user of each pair, for the closer half of the pairs.
    """
    valid_values = values[~np.isnan(values)]
    if not len(valid_values) or valid_values.min() == valid_values.max():
        return np.empty(0, np.int64), np.empty(0, np.int64)
    lower_quartile, upper_quartile = np.quantile(valid_values, [0.25, 0.75])
    # Comparing with the mean keeps the two sets disjoint when both quartiles are equal.
    high_users = np.flatnonzero((values >= upper_quartile) & (values > valid_values.mean()))
    low_users = np.flatnonzero((values <= lower_quartile) & (values < valid_values.mean()))
    squared_norms = (covariates**2).sum(axis=1)
    cross_terms = 2 * covariates[high_users] @ covariates[low_users].T
    squared_distances = squared_norms[high_users, None] + squared_norms[low_users] - cross_terms
    rows, columns = linear_sum_assignment(squared_distances)
    closest = np.argsort(squared_distances[rows, columns], kind="stable")[: len(rows) // 2]
    return high_users[rows[closest]], low_users[columns[closest]]


def _score_trait(trait: Trait, embeddings: np.ndarray, high_users: np.ndarray, low_users: np.ndarray) -> AnalogyScore:
    """Score one quadruple for each pair: it is (C, D), and the preceding pair is (A, B)."""
    a = np.roll(high_users, 1)
    b = np.roll(low_users, 1)
    c = high_users
    d = low_users
    unit_vectors = normalize_vectors(embeddings)
    query_users = np.stack([a, b, d], axis=1)

    def compute_answer_ranks(queries: np.ndarray) -> np.ndarray:
        """Return the rank of C for each query, from 1, not counting A, B and D."""
        ranking, _ = search_exact(unit_vectors, queries, len(unit_vectors))
        is_candidate = (ranking[:, :, None] != query_users[:, None, :]).all(axis=2)
        return is_candidate.cumsum(axis=1)[ranking == c[:, None]]

    ranks = compute_answer_ranks(embeddings[a] - embeddings[b] + embeddings[d])
    neighbor_ranks = compute_answer_ranks(embeddings[d])
    percentiles = {
        role: _compute_percentile_rank(trait.values, users[0]) for role, users in zip("ABCD", (a, b, c, d), strict=True)
    }
    return AnalogyScore(
        source=trait.source,
        field=trait.field,
        trait=trait.description,
        analogy_count=len(c),
        k=RECALL_K,
        recall=float(np.mean(ranks <= RECALL_K)),
        neighbor_recall=float(np.mean(neighbor_ranks <= RECALL_K)),
        random_recall=RECALL_K / (len(embeddings) - query_users.shape[1]),
        example=AnalogyExample(percentiles, int(ranks[0]), int(neighbor_ranks[0]), len(embeddings)),
    )


def _compute_percentile_rank(values: np.ndarray, index: int) -> int:
    """Return the mid-rank percentile of `values[index]`, from 0 to 100."""
    valid_values = values[~np.isnan(values)]
    return round(50 * (np.mean(valid_values < values[index]) + np.mean(valid_values <= values[index])))


def _iter_traits(store: EventStore, sequences: EventSequences) -> Iterator[Trait]:
    """Yield one trait for each amount field and each field with a vocabulary."""
    user_count = len(sequences.user_indices)
    for source_index, source in enumerate(store.sources):
        source_mask = sequences.source_indices == source_index
        event_rows = sequences.row_indices[source_mask]
        event_users = sequences.sequence_indices[source_mask]
        if not len(event_rows):
            continue
        # `source.codes` may have an additional last entry, for the event time.
        for field, field_codes in zip(source.fitted.declared_fields, source.codes, strict=False):
            if field.kind == "amount":
                amounts = take_rows(source.values[field.name], event_rows).to_numpy(zero_copy_only=False)
                yield _build_amount_trait(source.fitted.name, field.name, amounts, event_users, user_count)
            elif field.plugin.tokens:
                codes = field_codes.take(event_rows)
                token_users = event_users[codes.compute_event_indices()]
                tokens, counts = _count_frequent_tokens(codes.values, token_users, user_count)
                if (tokens >= RESERVED_TOKEN_COUNT).any():
                    yield _build_token_trait(source.fitted.name, field.name, field.plugin, tokens, counts)


def _build_amount_trait(
    source_name: str, field_name: str, amounts: np.ndarray, event_users: np.ndarray, user_count: int
) -> Trait:
    """Build the trait whose value is a user's mean quantile bucket. It leaves no residual features."""
    is_valid = ~np.isnan(amounts)
    ranks = np.searchsorted(np.sort(amounts[is_valid]), amounts)
    buckets = np.where(is_valid, 1 + _AMOUNT_BUCKET_COUNT * ranks // max(1, is_valid.sum()), MISSING_TOKEN)
    _, bucket_counts = _count_frequent_tokens(buckets, event_users, user_count)
    return Trait(
        source=source_name,
        field=field_name,
        description="amount level",
        values=compute_group_means(event_users[is_valid], buckets[is_valid], user_count),
        field_features=np.sqrt(_normalize_counts(bucket_counts)),
        residual_features=np.empty((user_count, 0)),
    )


def _build_token_trait(
    source_name: str, field_name: str, plugin: Field, tokens: np.ndarray, counts: np.ndarray
) -> Trait:
    """Build the trait whose value is the relative frequency of the token that varies most between users.

    The features are square roots of frequencies, so that Euclidean distance is the Hellinger distance.
    """
    frequencies = _normalize_counts(counts)
    has_events = counts.any(axis=1)
    candidate_columns = np.flatnonzero(tokens >= RESERVED_TOKEN_COUNT)
    gaps = _compute_quartile_gaps(np.sqrt(frequencies[has_events][:, candidate_columns]))
    column = candidate_columns[gaps.argmax()]
    return Trait(
        source=source_name,
        field=field_name,
        description=f"share of {_describe_token(plugin, int(tokens[column]))}",
        values=np.where(has_events, frequencies[:, column], np.nan),
        field_features=np.sqrt(frequencies),
        residual_features=np.sqrt(_normalize_counts(np.delete(counts, column, axis=1))),
    )


def _describe_token(plugin: Field, token: int) -> str:
    name = plugin.name_of(token)
    if name:
        return repr(name[:_MAX_TOKEN_NAME_LENGTH])
    return "a common subword" if plugin.reads == "text" else "one value"


def _count_frequent_tokens(
    tokens: np.ndarray, token_users: np.ndarray, user_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the most frequent tokens, and counts of shape [user_count, token_count + 1]; the last is for the rest."""
    frequent_tokens = find_top_values(np.bincount(tokens), _MAX_FREQUENT_TOKENS)
    column_count = len(frequent_tokens) + 1
    columns = lookup_token_indices(tokens, frequent_tokens)
    counts = np.bincount(token_users * column_count + columns, minlength=user_count * column_count)
    return frequent_tokens, counts.reshape(user_count, column_count)


def _normalize_counts(counts: np.ndarray) -> np.ndarray:
    return counts / counts.sum(axis=1, keepdims=True).clip(min=1)


def _compute_quartile_gaps(values: np.ndarray) -> np.ndarray:
    """Return, for each column, the mean of its top quartile minus the mean of its bottom quartile."""
    sorted_values = np.sort(values, axis=0)
    quartile_size = max(1, len(values) // 4)
    return sorted_values[-quartile_size:].mean(axis=0) - sorted_values[:quartile_size].mean(axis=0)
