"""The targets of the forecast task: event counts and amounts in time windows around the cutoffs.

The host only finds the bounds of the windows. On the model's device, the bounds of a cutoff divide time into intervals,
each event is scattered into one interval for each cutoff of its history, and a window is a sum of intervals.
"""

import numpy as np
import torch
from torch import Tensor, nn

from autorisk.batch import Batch, ForecastShape, ForecastTargets
from autorisk.model.inputs.event_features import EventFeatureTensors
from autorisk.model.inputs.temporal_features import TemporalFeaturizer

_BAND_EDGES = (0.05, 0.25, 0.5, 0.75, 0.95)  # The ranks between the quantile bands of an amount.
_BAND_COUNT = len(_BAND_EDGES) + 1
_MAX_ABSOLUTE_AMOUNT = 1e6  # In units of the typical magnitude.


def compute_forecast_shape(featurizer: TemporalFeaturizer) -> ForecastShape:
    """Return the dimensions of the targets. A field's total weight is the square root of its number of columns."""
    sources = [featurizer.event_featurizers[index] for index in featurizer.stream_indices]
    count_group_sizes = [size for source in sources for size in source.count_group_sizes]
    amount_group_sizes = [size for source in sources for size in source.amount_group_sizes]
    window_count = 1 + len(featurizer.horizons)
    return ForecastShape(
        window_count,
        _BAND_COUNT,
        _compute_column_weights(count_group_sizes),
        _compute_column_weights(amount_group_sizes),
    )


def _compute_column_weights(group_sizes: list[int]) -> np.ndarray:
    weights = np.repeat(np.array(group_sizes, float) ** -0.5, group_sizes)
    return weights / max(weights.sum(), 1e-9)


class WindowAggregator(nn.Module):
    """Computes `Batch.future` from `Batch.forecast_windows`. It has no parameters."""

    band_edges: Tensor

    def __init__(self, featurizer: TemporalFeaturizer) -> None:
        super().__init__()
        self.featurizer = featurizer
        self.register_buffer("band_edges", torch.tensor(_BAND_EDGES), persistent=False)

    def forward(self, batch: Batch) -> ForecastTargets:
        """Return the targets, in fp32. Autocast must be disabled."""
        windows = batch.forecast_windows
        assert windows and batch.cut_offs
        cutoff_times = batch.cut_offs.time.index_select(0, windows.cutoff_index)[:, None]
        edges = torch.cat([windows.past_starts, cutoff_times, windows.future_ends], dim=1).sort(dim=1).values
        # [forecasts, 2 * windows, intervals]. Interval i spans edges[i] to edges[i + 1].
        in_future = (edges[:, None, :-1] >= cutoff_times[..., None]) & (
            edges[:, None, 1:] <= windows.future_ends[..., None]
        )
        in_past = (edges[:, None, :-1] >= windows.past_starts[..., None]) & (
            edges[:, None, 1:] <= cutoff_times[..., None]
        )
        membership = torch.cat([in_future, in_past], dim=1).float()

        window_count = windows.future_ends.shape[1]
        counts = []
        totals = []
        band_counts = []
        for source_index, known_times in zip(self.featurizer.stream_indices, windows.known_times, strict=True):
            interval_sums = self._sum_by_interval(batch, source_index, known_times, edges)
            featurizer = self.featurizer.event_featurizers[source_index]
            sizes = [featurizer.count_column_count, featurizer.amount_column_count]
            source_counts, source_totals, source_bands = (membership @ interval_sums).split(
                [*sizes, _BAND_COUNT * sizes[1]], dim=2
            )
            counts.append(source_counts)
            totals.append(source_totals)
            band_counts.append(source_bands[:, :window_count].unflatten(2, (_BAND_COUNT, sizes[1])))
        future_counts, past_counts = torch.cat(counts, dim=2).chunk(2, dim=1)
        future_totals, past_totals = torch.cat(totals, dim=2).chunk(2, dim=1)
        return ForecastTargets(
            cutoff_index=windows.cutoff_index,
            is_observed=windows.is_observed,
            counts=future_counts,
            past_counts=past_counts,
            totals=future_totals,
            past_totals=past_totals,
            band_counts=torch.cat(band_counts, dim=3).mT,
        )

    def _sum_by_interval(self, batch: Batch, source_index: int, known_times: Tensor, edges: Tensor) -> Tensor:
        """Return [forecasts, intervals, columns]: the counts, then the totals, then the counts in each band."""
        windows = batch.forecast_windows
        assert windows and batch.cut_offs
        featurizer = self.featurizer.event_featurizers[source_index]
        events = EventFeatureTensors.from_codes(batch.cut_offs.event_features[source_index])
        amount_columns = events.amount_columns.long() + featurizer.count_column_count
        bands = torch.bucketize(events.ranks.contiguous(), self.band_edges)
        band_columns = amount_columns + (1 + bands) * featurizer.amount_column_count
        columns = torch.cat([events.count_columns.long(), amount_columns, band_columns], dim=1)
        amounts = events.scaled_amounts.nan_to_num().clamp(-_MAX_ABSOLUTE_AMOUNT, _MAX_ABSOLUTE_AMOUNT)
        ones = amounts.new_ones(events.count_columns.shape)
        terms = torch.cat([ones, amounts, events.ranks.isnan().logical_not().float()], dim=1)

        # Each event is paired with the forecasts of its history, as [events, max_cutoffs_per_sequence].
        tiles = batch.sources[source_index].slot // batch.layout.tile
        offsets = torch.arange(batch.cut_offs.max_cutoffs_per_sequence, device=tiles.device)
        is_pair = offsets < windows.forecast_counts.index_select(0, tiles)[:, None]
        forecasts = (windows.first_forecasts.index_select(0, tiles)[:, None] + offsets).clamp(max=len(edges) - 1)
        pair_edges = edges.index_select(0, forecasts.flatten()).unflatten(0, forecasts.shape)
        intervals = (pair_edges <= known_times[:, None, None]).sum(2) - 1
        interval_count = edges.shape[1] - 1
        is_counted = is_pair & (intervals >= 0) & (intervals < interval_count)

        column_count = featurizer.count_column_count + (1 + _BAND_COUNT) * featurizer.amount_column_count
        row_starts = (forecasts * interval_count + intervals.clamp(0, interval_count - 1)) * column_count
        indices = row_starts[:, :, None] + columns[:, None]
        sums = terms.new_zeros(len(edges) * interval_count * column_count)
        sums.scatter_add_(0, indices.flatten(), (terms[:, None] * is_counted[:, :, None].float()).flatten())
        return sums.view(len(edges), interval_count, column_count)
