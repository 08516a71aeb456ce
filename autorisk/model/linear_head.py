"""The linear prediction head of a fine-tuned model. This module does not import torch."""

from collections.abc import Mapping
from typing import NamedTuple, Self

import numpy as np


class LinearHead(NamedTuple):
    """An affine map from embeddings to the logits of one target, or to its value for regression."""

    weights: np.ndarray  # [embedding_width, output_count]
    bias: np.ndarray  # [output_count]

    def compute_logits(self, embeddings: np.ndarray) -> np.ndarray:
        """Map [row_count, embedding_width] to [row_count, output_count], in float32."""
        return (embeddings @ self.weights + self.bias).astype(np.float32)

    def to_state(self) -> dict[str, np.ndarray]:
        """Return the arrays under their stored keys."""
        return {"weights": self.weights, "bias": self.bias}

    @classmethod
    def from_state(cls, state: Mapping[str, np.ndarray]) -> Self:
        """Restore a head from the result of `to_state`."""
        return cls(state["weights"], state["bias"])
