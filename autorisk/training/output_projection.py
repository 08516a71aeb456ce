"""Closed-form fitting of the output projection after pretraining, without labels.

The projection maps the network's vector and the count projection to the embedding. A regularized classifier with few
labels relies on a direction in proportion to its variance. So the projection gives variance to directions with a high
split-half reliability, and to those that drive a causal network's forecasts. For a non-causal network, it retains the
residual that the count projection does not predict.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from autorisk.batch import Batch
from autorisk.data.event_store import DiskEventStore
from autorisk.data.point_in_time import EventSequences
from autorisk.model.embedding_model import EmbeddingModel
from autorisk.model.inference import map_batches
from autorisk.model.inputs.collate import iter_batches
from autorisk.model.inputs.count_projection import CountProjection
from autorisk.model.inputs.tiling import find_segments
from autorisk.training.initialization import COUNTING_BATCH_TILES, gather_training_histories
from autorisk.utils.devices import move_to_device

_MAX_EVENTS = 1_500_000
_MAX_EVENTS_PER_USER = 1024
_TARGET_RMS = 0.25  # Of the embedding's entries.
_MAX_GAIN = 8.0  # A higher gain would amplify rounding errors.
_RESIDUAL_RMS_RATIO = 0.6  # Of a non-causal network's block to the count projection's.
_MIN_NETWORK_NORM_RATIO = 0.4  # Of a causal network's block to the count projection's.
_WHITENING_EXPONENT = 0.125  # Components are divided by this power of their variance; 0.5 would whiten them fully.
_RIDGE_FRACTION = 0.3  # Of the mean eigenvalue.
_MIN_RELIABILITY = 0.02


@torch.no_grad()
def fit_output_projection(
    model: EmbeddingModel,
    store: DiskEventStore,
    user_indices: np.ndarray,
    seed: int,
    use_bf16: bool,
    task_weights: Sequence[Tensor] = (),
) -> None:
    """Set `model.output_mean` and `model.output_projection`, if the model has a count projection.

    Args:
        model: The pretrained model.
        store: The training store.
        user_indices: The training users, in random order.
        seed: Seeds the split of unordered sources and the random rotation.
        use_bf16: Whether to run the network in bf16.
        task_weights: The linear maps that tasks apply to a causal network's vector, each [output_count, hidden].
    """
    if not model.count_projection:
        return
    model.eval()
    rng = np.random.default_rng(seed)
    max_history_length = min(_MAX_EVENTS_PER_USER, model.settings.max_events)
    histories = gather_training_histories(store, user_indices, max_history_length, _MAX_EVENTS)
    fitter = _ProjectionFitter(model, model.count_projection, store, histories, use_bf16, rng)
    if model.temporal_featurizer:
        counted_columns = sum(source.count_column_count for source in model.temporal_featurizer.event_featurizers)
        mean, projection = fitter.fit_causal(task_weights, counted_columns)
    else:
        mean, projection = fitter.fit_noncausal()
    model.output_mean.copy_(mean)
    model.output_projection.copy_(projection)


class _ProjectionFitter:
    """Computes the unprojected features of full and half histories, and fits a mean and a projection to them.

    The features are the network's `hidden` columns followed by the count projection's blocks.
    """

    def __init__(
        self,
        model: EmbeddingModel,
        count_projection: CountProjection,
        store: DiskEventStore,
        histories: EventSequences,
        use_bf16: bool,
        rng: np.random.Generator,
    ) -> None:
        self._model = model
        self._count_projection = count_projection
        self._store = store
        self._histories = histories
        self._use_bf16 = use_bf16
        self._rng = rng
        self._hidden_size = model.settings.hidden
        self._block_widths = count_projection.block_widths
        # The last block includes recency, which is informative because it changes, so it is exempt from shrinkage.
        self._stable_columns = slice(-self._block_widths[-1])

        in_first_half = _select_first_halves(store, histories, rng)
        self._half_masks = (in_first_half, ~in_first_half)
        first_half_lengths = np.bincount(histories.sequence_indices, in_first_half, len(histories.user_indices))
        self._first_half_fractions = torch.from_numpy(first_half_lengths / histories.lengths.clip(1))
        self._has_both_halves = (self._first_half_fractions > 0) & (self._first_half_fractions < 1)

    def fit_causal(self, task_weights: Sequence[Tensor], counted_columns: int) -> tuple[Tensor, Tensor]:
        """Return the mean and a rotated block-diagonal projection.

        `counted_columns` is the number of values whose decayed counts are inputs of the network.
        """
        features = self._apply(self._model.compute_unprojected, self._histories)
        centered = features - features.mean(0)
        network_features = centered[:, : self._hidden_size]
        count_features = centered[:, self._hidden_size :]
        half_counts = torch.stack(
            [self._project_counts(self._histories.take_events(mask)) for mask in self._half_masks]
        )
        count_block = _compute_block_gains(count_features, self._block_widths).diag()
        reliability_sample = half_counts[:, self._has_both_halves].double()
        _shrink_unreliable_directions(count_block[:, self._stable_columns], count_features, reliability_sample)

        network_block = _compute_forecast_directions(network_features, task_weights)
        min_count_norm = _TARGET_RMS * (len(features) * self._hidden_size) ** 0.5
        count_norm = (count_features @ count_block).norm().clamp(min=min_count_norm)
        # The network counts only the frequent values, so its weight falls with their share of the vocabulary.
        counted_fraction = counted_columns / max(1, self._count_projection.token_count)
        target_norm = float(np.clip(counted_fraction**0.25, _MIN_NETWORK_NORM_RATIO, 1)) * count_norm
        gain = target_norm / (network_features @ network_block).norm().clamp(min=1e-6)
        projection = torch.block_diag(gain.clamp(max=_MAX_GAIN) * network_block, count_block)
        self._rotate_columns(projection, slice(None))
        return features.mean(0), projection

    def fit_noncausal(self) -> tuple[Tensor, Tensor]:
        """Return the mean and a projection whose stable and recency columns are rotated separately."""
        half_features = torch.stack(
            [
                self._apply(self._model.compute_unprojected, self._histories.take_events(mask))
                for mask in self._half_masks
            ]
        )
        # The network's vector is a mean over events, so interpolating the halves approximates it without another pass.
        interpolated = torch.lerp(half_features[1], half_features[0], self._first_half_fractions[:, None])
        count_features = self._apply(self._count_projection, self._histories)
        features = torch.cat([interpolated[:, : self._hidden_size], count_features], dim=1)
        centered = features - features.mean(0)
        projection = compute_residual_projection(centered, self._hidden_size, self._block_widths)
        reliability_sample = half_features[:, self._has_both_halves]
        _shrink_unreliable_directions(projection[:, self._stable_columns], centered, reliability_sample)
        self._rotate_columns(projection, self._stable_columns)
        self._rotate_columns(projection, slice(self._stable_columns.stop, None))
        return features.mean(0), projection

    def _apply(self, function: Callable[[Batch], Tensor], sequences: EventSequences) -> Tensor:
        outputs, _ = map_batches(self._model, function, self._store, [sequences], self._use_bf16)
        return outputs.double()

    def _project_counts(self, sequences: EventSequences) -> Tensor:
        """Apply the count projection to batches without temporal features, which it does not need."""
        batches = iter_batches(self._store, sequences, COUNTING_BATCH_TILES)
        return torch.cat([self._count_projection(move_to_device(batch, self._model.device)) for batch in batches]).cpu()

    def _rotate_columns(self, projection: Tensor, columns: slice) -> None:
        """Apply a random rotation in place. Otherwise a classifier that standardizes columns would undo the scaling."""
        width = projection[:, columns].shape[1]
        projection[:, columns] @= torch.linalg.qr(torch.from_numpy(self._rng.normal(size=(width, width)))).Q


def compute_residual_projection(centered: Tensor, hidden_size: int, block_widths: list[int]) -> Tensor:
    """Return a square map that equalizes the count blocks and removes their ridge prediction from the network's block.

    Args:
        centered: Centered features, shape [user_count, hidden_size + sum(block_widths)].
        hidden_size: The width of the network's block.
        block_widths: The widths of the count projection's blocks.
    """
    network_features = centered[:, :hidden_size]
    count_gains = _compute_block_gains(centered[:, hidden_size:], block_widths)
    count_features = centered[:, hidden_size:] * count_gains
    gram = _add_ridge(count_features.T @ count_features, len(count_features))
    pseudoinverse = torch.linalg.solve(gram, count_features.T)
    coefficients = pseudoinverse @ network_features
    leverage = (count_features * pseudoinverse.T).sum(1, keepdim=True)
    leave_one_out_residuals = (network_features - count_features @ coefficients) / (1 - leverage)
    network_gain = _RESIDUAL_RMS_RATIO * _compute_gain(leave_one_out_residuals)
    projection = torch.cat([network_gain.expand(hidden_size), count_gains]).diag()
    projection[hidden_size:, :hidden_size] = -network_gain * count_gains[:, None] * coefficients
    return projection


def compute_reliability_shrinkage(halves: Tensor) -> Tensor:
    """Return a map [width, width] that scales each canonical direction by the root of its split-half correlation.

    Args:
        halves: The features of the two halves of each history, shape [2, user_count, width].
    """
    first, second = halves - halves.mean(1, keepdim=True)
    cholesky = torch.linalg.cholesky(_add_ridge(first.T @ first + second.T @ second, len(first)))
    whitening = torch.linalg.inv(cholesky)
    correlations, directions = torch.linalg.eigh(whitening @ (first.T @ second + second.T @ first) @ whitening.T)
    return whitening.T @ (directions * correlations.clamp(min=_MIN_RELIABILITY).sqrt()) @ directions.T @ cholesky.T


def _shrink_unreliable_directions(projection: Tensor, centered: Tensor, halves: Tensor) -> None:
    """Apply the reliability shrinkage to `projection` in place, and restore up to a factor 2 of its output's RMS."""
    if halves.shape[1] < 2:
        return
    shrunk = projection @ compute_reliability_shrinkage(halves @ projection)
    gain = _compute_rms(centered @ projection) / _compute_rms(centered @ shrunk).clamp(min=1e-6)
    projection.copy_(shrunk * gain.clamp(1, 2))


def _compute_forecast_directions(centered: Tensor, task_weights: Sequence[Tensor]) -> Tensor:
    """Return a map that scales each direction by its effect on the tasks' outputs, and then partially whitens."""
    if not task_weights:
        return torch.eye(centered.shape[1], dtype=torch.float64)
    weights = torch.cat(list(task_weights)).cpu().double()
    sensitivities, directions = torch.linalg.eigh(weights.T @ weights)
    scaling = directions * (sensitivities / sensitivities.mean()).clamp(min=1e-4).sqrt()
    scatter_matrix = (centered @ scaling).T @ (centered @ scaling) + 1e-9 * torch.eye(len(scaling))
    variances, components = torch.linalg.eigh(scatter_matrix)
    return scaling @ components * (variances / variances.mean()).clamp(min=1e-3) ** -_WHITENING_EXPONENT


def _select_first_halves(store: DiskEventStore, histories: EventSequences, rng: np.random.Generator) -> np.ndarray:
    """Return an event mask of the first half of each ordered segment, and a random half of each unordered one."""
    _, starts, lengths = find_segments(histories)
    event_count = len(histories.sequence_indices)
    is_before_midpoint = np.arange(event_count) < np.repeat(starts + lengths // 2, lengths)
    is_ordered = np.array([source.read_options.ordered for source in store.sources])[histories.source_indices]
    return np.where(is_ordered, is_before_midpoint, rng.random(event_count) < 0.5)


def _compute_block_gains(centered: Tensor, block_widths: list[int]) -> Tensor:
    """Return for each column the factor that scales its block to `_TARGET_RMS`."""
    return torch.cat([_compute_gain(block).expand(block.shape[1]) for block in centered.split(block_widths, dim=1)])


def _add_ridge(gram: Tensor, row_count: int) -> Tensor:
    max_rank = min(row_count, len(gram))
    return gram + (_RIDGE_FRACTION * gram.trace() / max_rank + 1e-6) * torch.eye(len(gram))


def _compute_rms(values: Tensor) -> Tensor:
    return values.square().mean().sqrt()


def _compute_gain(centered: Tensor) -> Tensor:
    return (_TARGET_RMS / _compute_rms(centered)).clamp(max=_MAX_GAIN)
