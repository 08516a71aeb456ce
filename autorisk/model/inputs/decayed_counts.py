"""Exponentially decayed counts and amount statistics at each cutoff, computed on the model's device.

Each event is scattered once, into the first cutoff that sees it. A segmented prefix scan then carries those sums to the
later cutoffs of the sequence. All shapes follow from the shapes of the inputs, and no value is read back.
"""

import torch
from einops import rearrange
from torch import Tensor, nn
from torch.nn import functional

from autorisk.batch import Batch, CutoffBatch
from autorisk.model.inputs.event_features import EventFeatureTensors, EventFeaturizer
from autorisk.model.inputs.temporal_features import TemporalFeaturizer

_PRIOR_WEIGHT = 0.1  # Shrinks the mean rank of an amount with few recent events towards the median.
_VARIANCE_EPSILON = 1e-3
_MIN_DECAY_EXPONENT = -60.0  # Smaller factors would give subnormal products, which are slow on a CPU.


class DecayedCounts(nn.Module):
    """Computes `CutoffBatch.counts`, shape [cutoff_count, featurizer.feature_count]. It has no parameters."""

    decay_rates: Tensor  # [decay_count]: the base-2 exponent per microsecond. The last is 0, for the plain sums.

    def __init__(self, featurizer: TemporalFeaturizer) -> None:
        super().__init__()
        self.featurizer = featurizer
        self.min_age = float(featurizer.half_lives[0] / 4)  # In microseconds; bounds the recency feature.
        self.register_buffer("decay_rates", torch.from_numpy(-1 / featurizer.half_lives).float(), persistent=False)

    def forward(self, batch: Batch) -> Tensor:
        """Return the features of all sources side by side, in fp32."""
        blocks = []
        for source_index, event_featurizer in enumerate(self.featurizer.event_featurizers):
            blocks += self._compute_source_features(batch, source_index, event_featurizer)
        return torch.cat(blocks, dim=1)

    def _compute_source_features(self, batch: Batch, source_index: int, featurizer: EventFeaturizer) -> list[Tensor]:
        cutoffs = batch.cut_offs
        assert cutoffs
        source = batch.sources[source_index]
        events = EventFeatureTensors.from_codes(cutoffs.event_features[source_index])
        first_cutoffs = cutoffs.first_visible_cutoff[source_index].clamp(min=0)
        # False for padding, and for the events of a training sequence that follow its last cutoff.
        is_visible = cutoffs.sequence_index.index_select(0, first_cutoffs) == batch.layout.owner_of(source.slot)
        is_visible &= cutoffs.first_visible_cutoff[source_index] >= 0
        has_decay = self.featurizer.schema[source_index].read_options.is_on_timeline
        event_times = source.time if has_decay else torch.zeros_like(source.time)
        cutoff_times = cutoffs.time if has_decay else torch.zeros_like(cutoffs.time)
        weights = self._compute_decay(cutoff_times.index_select(0, first_cutoffs) - event_times) * is_visible

        # Both have shape [terms_per_event, event_count] and index a flattened [cutoff_count, column_count].
        count_indices = first_cutoffs * featurizer.count_column_count + events.count_columns.T
        amount_indices = first_cutoffs * featurizer.amount_column_count + events.amount_columns.T
        has_amount = (events.ranks.T.isnan().logical_not() & is_visible).float()
        ranks = (events.ranks.T - 0.5).nan_to_num() * has_amount
        amounts = events.scaled_amounts.T.nan_to_num()
        accumulator = _CutoffAccumulator(cutoffs, self._compute_step_decays(cutoffs, cutoff_times))

        count_terms = weights[None, :, None].expand(-1, -1, len(count_indices), -1)
        [counts] = accumulator.sum(count_terms, count_indices, featurizer.count_column_count)
        amount_terms = torch.stack([has_amount, ranks, amounts, ranks.square()])[:, None] * weights[:, None]
        weight_sums, rank_sums, totals, square_sums = accumulator.sum(
            amount_terms, amount_indices, featurizer.amount_column_count
        )

        # Events and amounts are numbered from 1, so that a maximum of 0 means none.
        event_numbers = torch.arange(1, len(is_visible) + 1, device=is_visible.device) * is_visible
        [last_events] = accumulator.max(
            event_numbers.expand(1, *count_indices.shape), count_indices, featurizer.count_column_count
        )
        amount_numbers = torch.arange(1, ranks.numel() + 1, device=ranks.device).view_as(ranks) * (has_amount > 0)
        [last_amounts] = accumulator.max(amount_numbers[None], amount_indices, featurizer.amount_column_count)
        shifted_extremes = accumulator.max(
            torch.stack([has_amount + ranks, has_amount - ranks]), amount_indices, featurizer.amount_column_count
        )

        ages = (cutoff_times[:, None] - functional.pad(event_times, (1, 0))[last_events]).float().abs()
        recency = last_events.clamp(max=1) * self.featurizer.median_span / (ages + self.min_age)
        weight_sums = weight_sums + _PRIOR_WEIGHT
        mean_ranks = rank_sums / weight_sums
        variances = (square_sums[-1] / weight_sums[-1] - mean_ranks[-1].square()).clamp(min=0)
        return [
            _flatten_decays(_compute_log1p(counts)),
            (counts[-1] / counts[-1, :, :1].clamp(min=1)).sqrt(),  # Column 0 counts all events.
            _compute_log1p(recency),
            _flatten_decays(mean_ranks),
            (variances + _VARIANCE_EPSILON).sqrt(),
            _flatten_decays(totals.asinh()),
            functional.pad(ranks.flatten(), (1, 0))[last_amounts],
            *(shifted_extremes - shifted_extremes.sign()),
        ]

    def _compute_decay(self, elapsed_microseconds: Tensor) -> Tensor:
        """Return the decay factors, shape [decay_count, len(elapsed_microseconds)]."""
        exponents = self.decay_rates[:, None] * elapsed_microseconds.float()
        return exponents.clamp(_MIN_DECAY_EXPONENT, 0).exp2()

    def _compute_step_decays(self, cutoffs: CutoffBatch, times: Tensor) -> dict[int, Tensor]:
        """By stride of the scan, return the decay from the cutoff that many rows before, or 0 across sequences."""
        decays = {}
        for level in range((cutoffs.max_cutoffs_per_sequence - 1).bit_length()):
            stride = 2**level
            is_same_sequence = cutoffs.sequence_index[stride:] == cutoffs.sequence_index[:-stride]
            decays[stride] = self._compute_decay(times[stride:] - times[:-stride]) * is_same_sequence
        return decays


class _CutoffAccumulator:
    """Reduces event terms into the cutoffs that see them, by a scatter and then a Hillis-Steele scan."""

    def __init__(self, cutoffs: CutoffBatch, step_decays: dict[int, Tensor]) -> None:
        self.cutoff_count = len(cutoffs.time)
        self.step_decays = step_decays

    def sum(self, terms: Tensor, indices: Tensor, column_count: int) -> Tensor:
        """Reduce [statistics, decays, *indices.shape] to decayed sums, [statistics, decays, cutoffs, columns]."""
        sums = self._scatter(terms, indices, column_count, "sum")
        for stride, decays in self.step_decays.items():
            sums[:, :, stride:] += sums[:, :, :-stride] * decays[..., None]
        return sums

    def max(self, terms: Tensor, indices: Tensor, column_count: int) -> Tensor:
        """Reduce non-negative [statistics, *indices.shape] to maxima, [statistics, cutoffs, columns]."""
        maxima = self._scatter(terms, indices, column_count, "amax")
        for stride, decays in self.step_decays.items():
            is_same_sequence = decays[-1, :, None].to(maxima.dtype)
            maxima[:, stride:] = torch.maximum(maxima[:, stride:], maxima[:, :-stride] * is_same_sequence)
        return maxima

    def _scatter(self, terms: Tensor, indices: Tensor, column_count: int, reduction: str) -> Tensor:
        terms = terms.flatten(-2)
        output = terms.new_zeros(*terms.shape[:-1], self.cutoff_count * column_count)
        output.scatter_reduce_(-1, indices.flatten().expand_as(terms), terms, reduction)
        return output.unflatten(-1, (self.cutoff_count, column_count))


def _compute_log1p(values: Tensor) -> Tensor:
    """Compute log(1 + x), accurate to 1e-7 in absolute terms. `torch.log1p` is several times slower on a CPU."""
    return (values + 1).log()


def _flatten_decays(values: Tensor) -> Tensor:
    return rearrange(values, "decay cutoff column -> cutoff (column decay)")
