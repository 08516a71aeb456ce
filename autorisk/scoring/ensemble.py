"""The predictive part of a scorer: fitted base estimators, and the stack that combines them."""

from dataclasses import dataclass, field
from uuid import uuid4

import numpy as np

from autorisk.artifacts.finetuned import FinetunedModel
from autorisk.estimators.base import Estimator
from autorisk.estimators.ensembles import BASE_ESTIMATORS, FINETUNED
from autorisk.estimators.stacking import Stack
from autorisk.features.aggregates import AggregateTransformer
from autorisk.features.user_features import UserFeatureSpecs
from autorisk.scoring.feature_matrices import FeatureMatrixCache


@dataclass
class FittedEnsemble:
    """A fitted method.

    Attributes:
        stack: Combines and calibrates the base logits.
        estimators: For each base estimator other than `FINETUNED`, one model for each fold. Their logits are averaged.
        finetuned: The target's fine-tuned model, if it has one. The stack need not use it.
        aggregates: None for a scorer of format 2.
        user_columns: The columns of the samples table that the estimators read, by role.
    """

    stack: Stack
    estimators: dict[str, list[Estimator]]
    finetuned: FinetunedModel | None
    aggregates: AggregateTransformer | None
    user_columns: UserFeatureSpecs
    # Distinguishes this ensemble's logits from another's in a shared `FeatureMatrixCache`.
    _cache_id: str = field(default_factory=lambda: uuid4().hex, init=False, repr=False, compare=False)

    @property
    def uses_finetuned(self) -> bool:
        """Whether the fine-tuned network is one of the base estimators."""
        return FINETUNED in self.stack.base_estimators

    def predict(self, features: FeatureMatrixCache) -> np.ndarray:
        """Return class probabilities, or regression outputs. Shape [sample_count, output_count]."""
        return self.stack.predict(self.compute_base_logits(features))

    def compute_base_logits(self, features: FeatureMatrixCache) -> dict[str, np.ndarray]:
        """Return each base estimator's logits. They are cached in `features`, because reasons read them again."""
        features.aggregates = self.aggregates
        cache_keys = {name: f"logits/{self._cache_id}/{name}" for name in self.stack.base_estimators}
        for name, cache_key in cache_keys.items():
            if not features.is_cached(cache_key):
                features.update({cache_key: self._predict_logits(name, features)})
        return {name: features[cache_key] for name, cache_key in cache_keys.items()}

    def _predict_logits(self, name: str, features: FeatureMatrixCache) -> np.ndarray:
        if name == FINETUNED:
            assert self.finetuned
            return features.compute_finetuned_logits(self.finetuned)
        x = features[BASE_ESTIMATORS[name].matrix_name]
        return np.mean([estimator.predict_logits(x) for estimator in self.estimators[name]], axis=0)
