"""The count projection (`model.sketch` in a config): truncated SVDs of exact counts.

It retains what a narrow network loses: rare values, amounts that are atypical for their category, and extremes. It is
fitted once, without labels or gradients. Each of its three blocks is a fixed linear map of one kind of input:

- TF-IDF: the weights of all category values, subwords and amount buckets;
- residuals: for each token, the deviation of the amounts of its events from the token's and the user's means;
- summaries: histograms of gaps, ages, hours and weekdays, and statistics of each amount.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from scipy import sparse
from torch import Tensor, nn
from torch.nn import functional
lazy from sklearn.utils.extmath import randomized_svd

from autorisk.batch import Batch
from autorisk.data.schema import FittedSource
from autorisk.fields.time import AGE_ROWS, TimeField
from autorisk.model.inputs.token_counts import (
    AMOUNT_STATISTIC_COUNT,
    CutoffGrid,
    TokenCounts,
    TokenOccurrences,
    aggregate_tokens,
    compute_amount_statistics,
)
from autorisk.plugins import FieldEmbedding
from autorisk.utils.frequencies import compute_idf

_MIN_RELATIVE_SINGULAR_VALUE = 1e-4
# Lower bounds on the scales, so that a column that is constant in training gets a finite weight.
_MIN_HISTOGRAM_SCALE = 0.1
_MIN_STATISTIC_STD = 0.02


class _IdentifyingField(NamedTuple):
    """The token range of a field that is nearly constant for a user."""

    source_index: int
    start: int
    stop: int


class CountProjection(nn.Module):
    """Maps a batch to [samples, 3 * hidden]. A sample is a sequence, or a cut-off if the batch has shared cut-offs."""

    idf: Tensor  # [tokens]
    mean_amount_ranks: Tensor  # [tokens]: the smoothed mean amount rank of each token's events
    tfidf_basis: Tensor  # [tokens, block_widths[0]]
    residual_basis: Tensor  # [tokens, block_widths[1]]
    summary_basis: Tensor  # [histogram bins and statistics, block_widths[2]]

    def __init__(
        self, schema: list[FittedSource], field_embeddings: list[Sequence[FieldEmbedding]], hidden_size: int
    ) -> None:
        """`field_embeddings` has the network's embedding of each field of each source."""
        super().__init__()
        self._schema = schema
        self._field_embeddings = field_embeddings  # Not a ModuleList, so that their weights are not saved twice.
        self.token_count = 0
        self.token_offsets: dict[tuple[int, int], int] = {}  # By source index and field index.
        self._identifying_fields: list[_IdentifyingField] = []
        summary_count = 0
        has_residuals = False
        for source_index, source in enumerate(schema):
            for field_index, field in enumerate(source.fields):
                summary_count += field_embeddings[source_index][field_index].places
                if not field.plugin.tokens:
                    continue
                start = self.token_count
                self.token_offsets[source_index, field_index] = start
                self.token_count += field.plugin.tokens
                if field.is_identifying:
                    self._identifying_fields.append(_IdentifyingField(source_index, start, self.token_count))
            amount_count = sum(field.plugin.ranked for field in source.fields)
            summary_count += 1 + AMOUNT_STATISTIC_COUNT * amount_count
            has_categorical = any(field.plugin.tokens and not field.plugin.ranked for field in source.fields)
            has_residuals |= amount_count > 0 and has_categorical

        unit = hidden_size // 2
        self.block_widths = [4 * unit, unit, unit] if has_residuals else [5 * unit, 0, unit]
        row_count = max(1, self.token_count)
        self.register_buffer("idf", torch.zeros(row_count))
        self.register_buffer("mean_amount_ranks", torch.zeros(row_count))
        self.register_buffer("tfidf_basis", torch.zeros(row_count, self.block_widths[0]))
        self.register_buffer("residual_basis", torch.zeros(row_count, self.block_widths[1]))
        self.register_buffer("summary_basis", torch.zeros(summary_count, self.block_widths[2]))

    @property
    def supports_prefix_sharing(self) -> bool:
        """Whether shared cut-offs are supported. A third-party field's `rhythm_rows` might depend on the cut-off."""
        return all(
            type(field.plugin) is TimeField or not embedding.places
            for source, embeddings in zip(self._schema, self._field_embeddings, strict=True)
            for field, embedding in zip(source.fields, embeddings, strict=True)
        )

    @torch.no_grad()
    def forward(self, batch: Batch) -> Tensor:
        """Return the three blocks, concatenated, in fp32."""
        device = batch.user.device
        with torch.autocast(device.type, enabled=False):
            counts = self.count_tokens(batch)
            offsets = torch.searchsorted(counts.sample_indices, torch.arange(counts.sample_count, device=device))

            def project(values: Tensor, basis: Tensor) -> Tensor:
                return functional.embedding_bag(counts.token_ids, basis, offsets, mode="sum", per_sample_weights=values)

            blocks = [project(self._compute_tfidf(counts), self.tfidf_basis)]
            if self.block_widths[1]:
                blocks.append(project(self._compute_residuals(counts), self.residual_basis))
            blocks.append(torch.cat([counts.temporal_histograms, counts.statistics], 1) @ self.summary_basis)
            return torch.cat(blocks, dim=1)

    def _compute_tfidf(self, counts: TokenCounts) -> Tensor:
        """Return the sublinear TF-IDF weight of each entry, normalized for each sample."""
        return counts.normalize((1 + counts.counts.log()) * self.idf.index_select(0, counts.token_ids))

    def _compute_residuals(self, counts: TokenCounts) -> Tensor:
        """Return each entry's residual amount rank after removing the token's and the sample's means, IDF-weighted."""
        residuals = counts.rank_sums - counts.ranked_counts * self.mean_amount_ranks.index_select(0, counts.token_ids)
        sample_means = counts.compute_sample_sums(residuals) / counts.compute_sample_sums(counts.ranked_counts).clamp(
            min=1
        )
        standardized = (residuals - counts.ranked_counts * sample_means) / counts.ranked_counts.clamp(min=1).sqrt()
        return counts.normalize(standardized * self.idf.index_select(0, counts.token_ids))

    def count_tokens(self, batch: Batch) -> TokenCounts:
        """Compute the token counts, temporal histograms and amount statistics of each sample of `batch`."""
        grid = CutoffGrid(batch)
        age_counts = batch.cut_offs.age_counts if batch.cut_offs else {}
        source_event_counts = []
        histograms = []
        statistics = []
        occurrences = []
        for source_index, (fitted_source, source) in enumerate(zip(self._schema, batch.sources, strict=True)):
            bins = grid.locate_events(source_index)
            event_counts = grid.count_cumulatively(bins.bin_indices, 1)
            source_event_counts.append(event_counts)
            statistics.append(event_counts.log1p())
            first_amount_ranks = None
            for field_index, field in enumerate(fitted_source.fields):
                codes = source.fields[field_index].codes
                if field.plugin.ranked:
                    statistics.append(compute_amount_statistics(codes.values, field.plugin.tokens, bins, grid))
                    if first_amount_ranks is None:
                        first_amount_ranks = codes.values / field.plugin.tokens
                embedding = self._field_embeddings[source_index][field_index]
                rows = embedding.rhythm_rows(codes) if embedding.places else None
                if rows is not None:
                    flat_indices = bins.bin_indices[:, None] * embedding.places + rows
                    histogram = grid.count_cumulatively(flat_indices, embedding.places)
                    if (source_index, field_index) in age_counts:
                        histogram[:, AGE_ROWS] = age_counts[source_index, field_index]
                    histograms.append((histogram / event_counts.clamp(min=1)).sqrt())
            for field_index, field in enumerate(fitted_source.fields):
                offset = self.token_offsets.get((source_index, field_index))
                if offset is not None:
                    codes = source.fields[field_index].codes
                    ranks = None if field.plugin.ranked or field.is_identifying else first_amount_ranks
                    occurrences.append(TokenOccurrences.from_codes(codes, offset, self.token_count, bins, ranks))

        entries = aggregate_tokens(occurrences, max(1, self.token_count), grid)
        counts = entries.counts
        # An identifying value occurs in every event and would dominate, so it is counted once for each sample.
        for source_index, start, stop in self._identifying_fields:
            is_identifying = (entries.token_ids >= start) & (entries.token_ids < stop)
            frequencies = counts / source_event_counts[source_index][entries.sample_indices, 0]
            counts = torch.where(is_identifying, frequencies, counts)
        no_columns = source_event_counts[0][:, :0]  # `torch.cat` needs a tensor even if there are no histograms.
        return TokenCounts(
            *entries._replace(counts=counts.clamp(min=1)),
            temporal_histograms=torch.cat([no_columns, *histograms], dim=1),
            statistics=torch.cat(statistics, dim=1),
        )

    def fit(self, token_counts: TokenCounts, seed: int, tfidf_only_width: int | None = None) -> Tensor:
        """Fit the token weights and the bases.

        Args:
            token_counts: The counts of complete training histories, on the CPU.
            seed: The seed of the randomized SVD.
            tfidf_only_width: If set, only this many TF-IDF components are computed, and no basis is stored. A model
                without a count projection uses them to initialize its embeddings.

        Returns:
            The TF-IDF components, shape [tokens, width].
        """
        row_count = len(self.idf)
        document_frequencies = torch.bincount(token_counts.token_ids, None, row_count).float()
        rank_sums = torch.bincount(token_counts.token_ids, token_counts.rank_sums, row_count).float()
        ranked_counts = torch.bincount(token_counts.token_ids, token_counts.ranked_counts, row_count).float()
        self.idf.copy_(compute_idf(document_frequencies, token_counts.sample_count, log=torch.log))
        overall_mean_rank = rank_sums.sum() / ranked_counts.sum().clamp(min=1)
        self.mean_amount_ranks.copy_((rank_sums + overall_mean_rank) / (ranked_counts + 1))
        for field in self._identifying_fields:
            self.idf[field.start : field.stop] = 1  # These values are rare but not informative.

        tfidf_width = tfidf_only_width or self.block_widths[0]
        tfidf_basis = _fit_sparse_basis(token_counts, self._compute_tfidf(token_counts), row_count, tfidf_width, seed)
        if tfidf_only_width:
            return tfidf_basis
        self.tfidf_basis.copy_(tfidf_basis)
        if self.block_widths[1]:
            residuals = self._compute_residuals(token_counts)
            self.residual_basis.copy_(_fit_sparse_basis(token_counts, residuals, row_count, self.block_widths[1], seed))
        self.summary_basis.copy_(_fit_summary_basis(token_counts, self.block_widths[2]))
        return tfidf_basis


def _fit_sparse_basis(counts: TokenCounts, values: Tensor, token_count: int, width: int, seed: int) -> Tensor:
    """Return the top right singular vectors of the sample-by-token matrix of `values`, as [token_count, width].

    Columns beyond the numerical rank of the matrix are zero.
    """
    # A longer history has less sampling noise, so it gets a slightly higher weight.
    entry_weights = torch.bincount(counts.sample_indices, counts.counts)[counts.sample_indices] ** 0.25
    coordinates = (counts.sample_indices.int().numpy(), counts.token_ids.int().numpy())
    shape = (counts.sample_count, token_count)
    matrix = sparse.csr_array(((values * entry_weights).float().numpy(), coordinates), shape)
    _, singular_values, components = randomized_svd(matrix, min(width, *shape), n_iter=3, random_state=seed)
    is_significant = singular_values > _MIN_RELATIVE_SINGULAR_VALUE * singular_values[0]
    basis = torch.zeros(token_count, width)
    basis[:, : len(components)] = torch.from_numpy(components.T * is_significant)
    return basis


def _fit_summary_basis(counts: TokenCounts, width: int) -> Tensor:
    """Return the top principal axes of the histograms and statistics, with both scaled to a total variance of 1.

    The scaling is folded into the result, shape [histogram bins and statistics, width].
    """
    histograms = counts.temporal_histograms.double()
    histograms = histograms - histograms.mean(0)
    statistics = counts.statistics.double()
    statistics = statistics - statistics.mean(0)
    histogram_scale = (histograms.square().sum() / len(histograms)).sqrt().clamp(min=_MIN_HISTOGRAM_SCALE)
    statistic_stds = statistics.square().mean(0).sqrt().clamp(min=_MIN_STATISTIC_STD)
    histogram_weights = histogram_scale.reciprocal().expand(histograms.shape[1])
    statistic_weights = 1 / (statistic_stds * statistics.shape[1] ** 0.5)
    column_weights = torch.cat([histogram_weights, statistic_weights])
    scaled = torch.cat([histograms, statistics], dim=1) * column_weights
    axes = torch.linalg.eigh(scaled.T @ scaled).eigenvectors.flip(1)[:, :width]
    return functional.pad(axes * column_weights[:, None], (0, width - axes.shape[1])).float()
