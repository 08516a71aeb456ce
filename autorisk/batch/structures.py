"""The named tuples that make up a batch. Times are microseconds since 1970 unless stated otherwise."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from autorisk.batch.codes import Codes


class Layout(NamedTuple):
    """The assignment of a batch's tiles to sequences, and its padding mask.

    Attributes:
        valid: True for slots that hold an event and False for padding, shape [tile_count, tile_size].
        owner: The sequence index of each tile, ascending and below `tile_count`, shape [tile_count]. A padding tile
            has its own tile index.
        segment: Equal for the tiles that a convolution may cross, shape [tile_count].
        time: In a causal model, the time since the start of the sequence, in units of the median history duration,
            shape [tile_count, tile_size].
        max_sequence_tiles: An upper bound on the tiles of one sequence, if it is known on the host.
    """

    valid: Tensor
    owner: Tensor
    segment: Tensor
    time: Tensor | None = None
    max_sequence_tiles: int | None = None

    @property
    def tile(self) -> int:
        """The number of slots per tile, which is below `TILE_SIZE` in a causal model of short histories."""
        return self.valid.shape[1]

    def owner_of(self, slot: Tensor) -> Tensor:
        """Return the sequence index of each of the flat slot indices in `slot`."""
        return self.owner.index_select(0, slot // self.tile)

    def sum_by_sequence(self, tile_values: Tensor) -> Tensor:
        """Sum `tile_values`, shape [tile_count, ...], into a tensor of the same shape whose row i is sequence i's."""
        return torch.zeros_like(tile_values).index_add(0, self.owner, tile_values)


class Timing(NamedTuple):
    """The temporal context of each event in its sequence. All attributes have shape [event_count].

    Attributes:
        previous_time: The time of the previous event, or the event's own time if it is the first.
        is_first: Whether the event is the first of its segment.
        cut_off: The time from which the event's age is measured.
    """

    previous_time: Tensor
    is_first: Tensor
    cut_off: Tensor


class FieldBatch(NamedTuple):
    """One field of one source's events in a batch.

    Attributes:
        codes: The encoded values.
        is_positional: Whether the field describes the position in the sequence, as time does, and not the event.
        is_identifying: Whether the field is nearly constant per user, which makes matching sequences by it trivial.
        mask: True for the events whose value is hidden from the network, shape [event_count].
    """

    codes: Codes
    is_positional: bool
    is_identifying: bool
    mask: Tensor | None = None

    def with_mask(self, events: Tensor) -> FieldBatch:
        """Return a copy that is also masked where `events`, a Boolean tensor of shape [event_count], is true."""
        return self._replace(mask=events if self.mask is None else events | self.mask)


class SourceBatch(NamedTuple):
    """The events of one source in a batch, in slot order.

    Attributes:
        slot: Each event's flat index among the batch's slots. In a causal model, simultaneous events share a slot.
        row: Each event's row index in the event store, which has the original values.
        fields: One entry for each field of the source.
        time: Each event's time, or `clock.NEVER` in a source without times.
        context: In a causal model, the features that are derived from the fields; see `EventFeatures.to_codes`.
    """

    slot: Tensor
    row: Tensor
    fields: list[FieldBatch]
    time: Tensor
    context: FieldBatch | None = None

    def with_fields(self, change: Callable[[FieldBatch], FieldBatch]) -> SourceBatch:
        """Apply `change` to each field, and to `context`, which is derived from them and would leak masked values."""
        return self._replace(fields=list(map(change, self.fields)), context=self.context and change(self.context))


class CutoffBatch(NamedTuple):
    """The cutoffs at which a causal model reads out its sequences, sorted by sequence and time.

    Attributes:
        sequence_index: Shape [cutoff_count].
        time: Shape [cutoff_count].
        slot: The last slot of the timeline before each cutoff, or -1, shape [cutoff_count].
        counts: Exponentially decayed counts of the events before each cutoff, shape [cutoff_count, feature_count].
            They are None in `Task.prepare`, because the network computes them on its device.
        last_cutoff_index: The index of each sequence's final cutoff, shape [sequence_count].
        is_untimed_tile: Whether a tile holds events that are not on the timeline, shape [tile_count].
        first_visible_cutoff: For each source, the index of the first cutoff that sees each event. For an event that
            follows all cutoffs of its sequence, it is -1 or a cutoff of another sequence.
        age_counts: Histograms of event ages by (source index, time field index), shape [cutoff_count, bucket_count].
            The count projection uses them when several cutoffs share one forward pass.
        event_features: For each source, the codes of `SourceBatch.context` before any task corrupted them.
        max_cutoffs_per_sequence: An upper bound.
    """

    sequence_index: Tensor
    time: Tensor
    slot: Tensor
    counts: Tensor | None
    last_cutoff_index: Tensor
    is_untimed_tile: Tensor
    first_visible_cutoff: list[Tensor]
    age_counts: dict[tuple[int, int], Tensor]
    event_features: list[Codes]
    max_cutoffs_per_sequence: int


class ForecastWindows(NamedTuple):
    """The time windows around some of a batch's cutoffs, from which the device computes `ForecastTargets`.

    Attributes:
        cutoff_index: Indices into the batch's cutoffs, shape [forecast_count].
        is_observed: Whether the entire future window is in the training period, shape [forecast_count, window_count].
        future_ends: The exclusive end of each window that starts at the cutoff, with the same shape.
        past_starts: The start of each window that ends at the cutoff, with the same shape.
        first_forecasts: The first forecast of the history that each tile belongs to, shape [tile_count].
        forecast_counts: The number of forecasts of that history, shape [tile_count].
        known_times: For each event stream, the time from which each event is known.
    """

    cutoff_index: Tensor
    is_observed: Tensor
    future_ends: Tensor
    past_starts: Tensor
    first_forecasts: Tensor
    forecast_counts: Tensor
    known_times: list[Tensor]


class ForecastTargets(NamedTuple):
    """Event statistics in several windows after some of a batch's cutoffs. Window 0 is the next time with events.

    Attributes:
        cutoff_index: Indices into the batch's cutoffs, shape [cutoff_count].
        is_observed: Whether the entire window is in the training period, shape [cutoff_count, window_count].
        counts: The event count of each frequent value, shape [cutoff_count, window_count, value_count].
        past_counts: As `counts`, for windows of the same lengths before the cutoff.
        totals: The sum of each amount, overall and by event type, divided by the amount's typical magnitude, shape
            [cutoff_count, window_count, amount_count].
        past_totals: As `totals`, for windows of the same lengths before the cutoff.
        band_counts: The event count in each quantile band of each amount, shape
            [cutoff_count, window_count, amount_count, band_count].
    """

    cutoff_index: Tensor
    is_observed: Tensor
    counts: Tensor
    past_counts: Tensor
    totals: Tensor
    past_totals: Tensor
    band_counts: Tensor


class ForecastShape(NamedTuple):
    """The dimensions of `ForecastTargets`, with the loss weight of each value and each amount."""

    window_count: int
    band_count: int
    value_weights: np.ndarray
    amount_weights: np.ndarray


class Batch(NamedTuple):
    """Several packed sequences: the input of the network and the tasks.

    Attributes:
        layout: The tiles of each sequence.
        sources: One entry for each source.
        user: The user index of each sequence, shape [sequence_count].
        length: The event count of each sequence, shape [sequence_count].
        targets: The prediction targets that the tasks added in `Task.prepare`.
        cut_offs: Set in a causal model.
        future: Set when a causal model is trained with a causal task. It is None in `Task.prepare`.
        forecast_windows: The input from which `future` is computed.
        pair_count: For a paired task, sequences 2i and 2i + 1 are a pair for every i below this. None means all.
        is_padded: Whether the batch has static shapes; see `Task.supports_padding`.
    """

    layout: Layout
    sources: list[SourceBatch]
    user: Tensor
    length: Tensor
    targets: dict[str, Any]
    cut_offs: CutoffBatch | None = None
    future: ForecastTargets | None = None
    forecast_windows: ForecastWindows | None = None
    pair_count: int | None = None
    is_padded: bool = False

    @property
    def shared_cutoffs(self) -> CutoffBatch | None:
        """`cut_offs` if any sequence has more than one cutoff, and otherwise None."""
        if self.cut_offs and len(self.cut_offs.sequence_index) > len(self.user):
            return self.cut_offs
        return None


class Encoded(NamedTuple):
    """The output of the network.

    Attributes:
        events: The hidden state of each slot, shape [tile_count * tile_size, hidden].
        vectors: The embedding of each sequence, shape [sequence_count, hidden].
        at_cut_offs: In a causal model, the embedding at each cutoff, shape [cutoff_count, hidden].
    """

    events: Tensor
    vectors: Tensor
    at_cut_offs: Tensor | None = None
