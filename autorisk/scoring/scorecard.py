"""The conversion of default probabilities to scorecard points."""

import math
from dataclasses import dataclass

import numpy as np

from autorisk.errors import InputError

_MIN_PROBABILITY = 1e-12


@dataclass(frozen=True)
class Scorecard:
    """A linear scale on the log odds of good to bad. More points mean less risk.

    Attributes:
        base_score: The points at odds of `base_odds`.
        base_odds: The number of good outcomes for each bad one at `base_score`.
        pdo: The points that double the odds.
    """

    base_score: float = 600
    base_odds: float = 50
    pdo: float = 20

    def __post_init__(self) -> None:
        if not (math.isfinite(self.base_score) and 0 < self.base_odds < math.inf and 0 < self.pdo < math.inf):
            raise InputError(f"{self} is invalid; use finite numbers, with `base_odds` and `pdo` above 0")

    def points(self, probability: np.ndarray) -> np.ndarray:
        """Convert probabilities of a bad outcome to points."""
        clipped = probability.clip(_MIN_PROBABILITY, 1 - _MIN_PROBABILITY)
        return self.base_score + self.pdo * np.log2((1 - clipped) / clipped / self.base_odds)
