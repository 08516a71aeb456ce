"""Forecasting: from the vector at a cut-off, predict aggregates of the events in the windows that follow it."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from autorisk import ranks
from autorisk.batch import Batch, Encoded, ForecastShape, ForecastTargets, apply_with_padded_rows
from autorisk.plugins import FieldLossFunction, Task, TaskContext
from autorisk.tasks.declarations import ForecastDeclaration

_LOSS_SCALE = 10.0  # With equal task weights, this loss dominates those of the other tasks.
_CHANGE_LOSS_WEIGHT = 0.5  # The total weight of the changes; the counts and the totals each have a total weight of 1.
_MIN_TARGET_STD = 0.3  # Prevents standardization from amplifying the noise of a rare value.
_MIN_INITIAL_PROBABILITY = 0.005


class Forecast(ForecastDeclaration, Task):
    """A linear head predicts three groups of targets for each window.

    - Occurrence: whether each frequent value occurs (binary cross-entropy).
    - Distribution: the CDF of each amount at a few quantiles, if the amount occurs (squared error).
    - Regression: the log count of each frequent value and the log total of each amount, and their changes from the
      preceding window (Huber loss). Risk is often a decline from the user's own level, so the vector must encode the
      past level as well as the future one.
    """

    saved = True
    supports_padding = True
    occurrence_weights: Tensor
    distribution_weights: Tensor
    regression_weights: Tensor
    target_mean: Tensor  # [windows, regression targets]
    target_std: Tensor

    def __init__(self, hidden: int, forecast_shape: ForecastShape, cutoff_count: int) -> None:
        super().__init__(hidden)
        self.cut_offs = cutoff_count
        self.window_count = forecast_shape.window_count
        value_weights = torch.tensor(forecast_shape.value_weights, dtype=torch.float32)
        amount_weights = torch.tensor(forecast_shape.amount_weights, dtype=torch.float32)
        level_weights = torch.cat([value_weights, amount_weights])
        # Squaring favors the changes of source-level totals over those of single values, which are mostly noise.
        change_weights = _CHANGE_LOSS_WEIGHT * level_weights.square() / level_weights.square().sum()
        regression_weights = torch.cat([level_weights, change_weights])
        self.register_buffer("occurrence_weights", value_weights, persistent=False)
        self.register_buffer("distribution_weights", amount_weights, persistent=False)
        self.register_buffer("regression_weights", regression_weights, persistent=False)
        self.register_buffer("target_mean", torch.zeros(self.window_count, len(regression_weights)))
        self.register_buffer("target_std", torch.ones(self.window_count, len(regression_weights)))
        cdf_count = len(amount_weights) * (forecast_shape.band_count - 1)
        self.split_sizes = [len(value_weights), cdf_count, len(regression_weights)]
        self.head = nn.Linear(hidden, self.window_count * sum(self.split_sizes))
        nn.init.normal_(self.head.weight, std=0.1 * hidden**-0.5)

    @classmethod
    def create(cls, context: TaskContext) -> Self:
        assert context.future
        return cls(context.shape.hidden, context.future, context.settings.cut_offs)

    @torch.no_grad()
    def start_from(self, batches: Sequence[Batch]) -> None:
        """Fit the standardization of the regression targets, and initialize each logit's bias to its prior."""
        batch_targets = [batch.future for batch in batches if batch.future]
        targets = ForecastTargets(*map(torch.cat, zip(*batch_targets, strict=True)))
        is_observed = targets.is_observed[..., None].float()

        regression_targets = _compute_regression_targets(targets)
        self.target_mean.copy_(_compute_masked_mean(regression_targets, is_observed))
        variance = _compute_masked_mean((regression_targets - self.target_mean).square(), is_observed)
        self.target_std.copy_(variance.sqrt().clamp(min=_MIN_TARGET_STD))

        cdf, has_amount = _compute_amount_cdf(targets)
        priors = [
            _compute_masked_mean(targets.counts.clamp(max=1), is_observed),
            _compute_masked_mean(cdf, (has_amount * is_observed)[:, :, None]).flatten(1),
        ]
        prior_logits = [prior.logit(_MIN_INITIAL_PROBABILITY) for prior in priors]
        self.head.bias.copy_(torch.cat([*prior_logits, torch.zeros_like(self.target_mean)], dim=1).flatten())

    def reader(self) -> Tensor:
        return self.head.weight.detach()

    def forward(self, batch: Batch, encoded: Encoded, field_losses: FieldLossFunction) -> dict[str, Tensor]:
        targets = batch.future
        assert targets and encoded.at_cut_offs is not None
        outputs = apply_with_padded_rows(self.head, encoded.at_cut_offs.index_select(0, targets.cutoff_index))
        output_groups = outputs.unflatten(1, (self.window_count, -1)).split(self.split_sizes, -1)
        occurrence_logits, cdf_logits, regression_outputs = (group.float() for group in output_groups)
        cdf, has_amount = _compute_amount_cdf(targets)
        regression_targets = _compute_regression_targets(targets).sub_(self.target_mean).div_(self.target_std)

        occurrence_losses = functional.binary_cross_entropy_with_logits(
            occurrence_logits, targets.counts.clamp(max=1), reduction="none"
        )
        cdf_errors = functional.mse_loss(cdf_logits.sigmoid().view(cdf.shape), cdf, reduction="none")
        distribution_losses = cdf_errors.sum(2) * has_amount
        regression_losses = functional.huber_loss(regression_outputs, regression_targets, reduction="none")
        group_losses = [
            (occurrence_losses * self.occurrence_weights).sum(-1),
            (distribution_losses * self.distribution_weights).sum(-1),
            (regression_losses * self.regression_weights).sum(-1),
        ]
        total_loss = (torch.stack(group_losses).sum(0) * targets.is_observed).sum()
        return {"loss": _LOSS_SCALE * ranks.mean(total_loss, targets.is_observed.sum(), self.training)}


def _compute_masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    return (values * mask).sum(0) / mask.sum(0).clamp(min=1)


def _compute_regression_targets(targets: ForecastTargets) -> Tensor:
    """Concatenate the log counts and log totals, and their differences from those of the preceding window."""
    future_levels = torch.cat([(targets.counts + 1).log(), _compute_signed_log1p(targets.totals)], dim=-1)
    past_levels = torch.cat([(targets.past_counts + 1).log(), _compute_signed_log1p(targets.past_totals)], dim=-1)
    return torch.cat([future_levels, future_levels - past_levels], dim=-1)


def _compute_signed_log1p(values: Tensor) -> Tensor:
    return (values.abs() + 1).log().copysign(values)


def _compute_amount_cdf(targets: ForecastTargets) -> tuple[Tensor, Tensor]:
    """Compute the empirical CDF of each amount at the edges between its quantile bands.

    Returns:
        The CDF, shape [cutoffs, windows, edges, amounts], and a mask, shape [cutoffs, windows, amounts], that is 1
        where the amount occurs. The edges are not the last axis, because a short last axis is not vectorized.
    """
    *cumulative_counts, total_counts = accumulate(targets.band_counts.unbind(-1))
    cdf = torch.stack(cumulative_counts, dim=2).div_(total_counts.clamp(min=1)[:, :, None])
    return cdf, total_counts.clamp(max=1)
