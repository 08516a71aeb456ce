"""The state of a training run, its step and time limits, and the learning rate schedule that follows from them."""

import time
from dataclasses import dataclass, field

import torch

from autorisk import ranks

_WARMUP_FRACTION = 0.05
_MIN_WARMUP_STEPS = 10
_MAX_WARMUP_STEPS = 500


@dataclass
class TrainState:
    """The counters and logged metrics that a resumed run continues from."""

    step_count: int = 0
    event_count: int = 0  # Unpadded events, summed over all ranks.
    max_sequence_length: int = 0
    previous_seconds: float = 0.0  # The training time before the last resume.
    curve: list[dict[str, float]] = field(default_factory=list)


class StoppingCriteria:
    """Tracks a run's progress towards a step limit, a time limit, or the nearer of both.

    Args:
        max_steps: The number of optimizer steps, or None for no limit.
        max_seconds: The time limit, or None. The timer starts on construction.
        time_schedule_start_fraction: The fraction of `max_seconds` after which time starts to drive the progress,
            which still reaches 1 at `max_seconds`. A run that stays well ahead of the time limit is then reproducible.
    """

    def __init__(
        self, max_steps: int | None, max_seconds: float | None, time_schedule_start_fraction: float = 0.0
    ) -> None:
        self.max_steps = max_steps
        self.max_seconds = max_seconds
        self.state = TrainState()
        self._time_schedule_start_fraction = time_schedule_start_fraction
        self._start_time = time.monotonic()
        self._synchronized_seconds: float | None = None

    @property
    def local_seconds(self) -> float:
        """The elapsed training time according to this process."""
        return self.state.previous_seconds + time.monotonic() - self._start_time

    @property
    def elapsed_seconds(self) -> float:
        """The elapsed training time. With several ranks, it is rank 0's at the last `synchronize_time`."""
        return self.local_seconds if self._synchronized_seconds is None else self._synchronized_seconds

    def synchronize_time(self) -> None:
        """Broadcast rank 0's elapsed time, so that all ranks use the same learning rate and stop at the same step."""
        if ranks.get_world_size() > 1:
            seconds = self.local_seconds if ranks.get_rank() == 0 else 0.0
            self._synchronized_seconds = ranks.all_reduce_sum(torch.tensor(seconds, dtype=torch.float64)).item()

    @property
    def progress(self) -> float:
        """The completed fraction of the run, from 0 to 1."""
        if self.max_steps == 0:
            return 1.0
        step_progress = self.state.step_count / self.max_steps if self.max_steps else 0.0
        time_progress = 0.0
        if self.max_seconds:
            start_fraction = self._time_schedule_start_fraction
            time_progress = (self.elapsed_seconds / self.max_seconds - start_fraction) / (1 - start_fraction)
        return min(1.0, max(step_progress, time_progress))

    def compute_learning_rate_factor(self) -> float:
        """Return the next step's multiplier of the peak learning rate: linear warmup, then linear decay to zero."""
        step_number = self.state.step_count + 1
        progress = self.progress
        # Warmup has a minimum number of steps, because compilation can use up its share of the time in the first one.
        warmup_factor = min(step_number / _MIN_WARMUP_STEPS, (progress + 0.005) / _WARMUP_FRACTION)
        warmup_factor = max(step_number / _MAX_WARMUP_STEPS, warmup_factor)
        decay_factor = (1 - progress) / (1 - _WARMUP_FRACTION)
        return min(1.0, warmup_factor, decay_factor)
