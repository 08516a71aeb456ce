"""Attribute a score to the aggregates and the user's columns, relative to a reference population.

Base estimators that read those columns and are additive are attributed exactly. The others (the network and TF-IDF)
are attributed through a surrogate: a ridge regression that approximates their part of the score from the ranks of the
aggregates. That decides which value a reason quotes. `field_effects` then corrects the total effect of each field.

Terms:

- An *outcome* is what is explained: the positive class, one of more than two classes, or a regression target.
- The *reference population* is the training samples of the negative class or, unless there are two classes, all.
- The *columns* are the aggregates, followed by the encoded columns of the user's baseline and features.
- A *code* identifies a group of columns: `SOURCE.FIELD` for aggregates, or the name of a user's column.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from autorisk.estimators.base import AdditiveEstimator
from autorisk.estimators.ensembles import BASE_ESTIMATORS, MatrixName
from autorisk.features.aggregates import AggregateColumn
from autorisk.features.user_features import get_column_slices
from autorisk.scoring.ensemble import FittedEnsemble
from autorisk.scoring.feature_matrices import FeatureMatrixCache

_INTERPRETABLE_MATRICES = (MatrixName.AGGREGATES, MatrixName.RANKS, MatrixName.BASELINE, MatrixName.FEATURES)


@dataclass
class Explainer:
    """The surrogate model, and the statistics of the reference population.

    Attributes:
        surrogate_weights: Coefficients of the ranks, shape [aggregate_count, outcome_count].
        explained_variance: The fraction of the score's variance that the columns explain, shape [outcome_count].
        reference_values: The median of each column, or NaN if it is mostly missing. Shape [column_count].
        reference_flag_rates: The fraction of samples for which each column is 1, shape [column_count].
        reference_contributions: The mean contribution of each column, shape [outcome_count, column_count].
        score_correlations: The correlation of each column's ranks with the score over the training samples, shape
            [outcome_count, column_count].
    """

    surrogate_weights: np.ndarray
    explained_variance: np.ndarray
    reference_values: np.ndarray
    reference_flag_rates: np.ndarray
    reference_contributions: np.ndarray
    score_correlations: np.ndarray

    def compute_effects(self, ensemble: FittedEnsemble, features: FeatureMatrixCache, outcome: int) -> np.ndarray:
        """Return each column's contribution minus its reference contribution, shape [sample_count, column_count]."""
        contributions = compute_contributions(ensemble, features, self.surrogate_weights, outcome)
        return contributions - self.reference_contributions[outcome]

    def to_state(self) -> dict[str, np.ndarray]:
        """Return the arrays to store."""
        return {
            "surrogate_weights": self.surrogate_weights,
            "explained_variance": self.explained_variance,
            "reference_values": self.reference_values,
            "reference_flag_rates": self.reference_flag_rates,
            "reference_contributions": self.reference_contributions,
            "score_correlations": self.score_correlations,
        }

    @classmethod
    def from_state(cls, state: Mapping[str, np.ndarray]) -> Self:
        """Restore an explainer from the result of `to_state`."""
        return cls(
            surrogate_weights=state["surrogate_weights"],
            explained_variance=state["explained_variance"],
            reference_values=state["reference_values"],
            reference_flag_rates=state["reference_flag_rates"],
            reference_contributions=state["reference_contributions"],
            score_correlations=state["score_correlations"],
        )


class CodeAggregator:
    """Sums the effects of columns by code.

    Attributes:
        transition_indices: The columns that measure how often one type of event follows another.
    """

    def __init__(self, columns: Sequence[AggregateColumn], codes: list[str]) -> None:
        """Map `columns`, which describe the leading columns of an explainer, to positions in `codes`."""
        one_hot = np.eye(len(codes), dtype=np.float32)
        self._to_primary_code = one_hot[[codes.index(column.field) for column in columns]]
        self._to_secondary_code = one_hot[[codes.index(column.secondary_field or column.field) for column in columns]]
        self._is_conditional = np.array([column.is_conditional for column in columns])
        self.transition_indices = np.flatnonzero([column.is_transition for column in columns])

    def sum_effects(self, effects: np.ndarray, values: np.ndarray, reference_values: np.ndarray) -> np.ndarray:
        """Sum column effects by code.

        Args:
            effects: The result of `Explainer.compute_effects`.
            values: The result of `get_column_values`.
            reference_values: `Explainer.reference_values`.

        Returns:
            Shape [sample_count, code_count].
        """
        columns = slice(len(self._is_conditional))
        # If the sample or the reference has no event of some category, the mean amount of that category only indicates
        # whether it occurs. Its effect then belongs to the category field, and not to the amount field.
        is_undefined = np.isnan(values[:, columns] - reference_values[columns])
        secondary_effects = effects[:, columns] * (self._is_conditional & is_undefined)
        primary_effects = effects[:, columns] - secondary_effects
        return primary_effects @ self._to_primary_code + secondary_effects @ self._to_secondary_code

    def sum_transition_effects(self, effects: np.ndarray) -> np.ndarray:
        """Return the part of `sum_effects` that comes from the columns in `transition_indices`."""
        return effects[:, self.transition_indices] @ self._to_primary_code[self.transition_indices]


def get_column_values(ensemble: FittedEnsemble, features: FeatureMatrixCache) -> np.ndarray:
    """Return the samples' values of the explainer's columns, shape [sample_count, column_count]."""
    return np.hstack([features[MatrixName.AGGREGATES], *(features[role] for role in ensemble.user_columns)])


def compute_contributions(
    ensemble: FittedEnsemble, features: FeatureMatrixCache, surrogate_weights: np.ndarray, outcome: int
) -> np.ndarray:
    """Attribute the score of `outcome` to the columns, up to a constant. Shape [sample_count, column_count]."""
    stack = ensemble.stack
    slices = _get_matrix_slices(ensemble)
    contrast = build_contrasts(stack.output_count)[outcome]
    ranks = features[MatrixName.RANKS]
    column_count = max(columns.stop for columns in slices.values())
    contributions = np.zeros((len(ranks), column_count), np.float32)
    contributions[:, slices[MatrixName.RANKS]] = ranks * surrogate_weights[:, outcome]
    for name, weight in zip(stack.base_estimators, stack.weights, strict=True):
        if not is_exactly_attributable(name):
            continue
        matrix_name = BASE_ESTIMATORS[name].matrix_name
        estimators = ensemble.estimators[name]
        scaled_contrast = contrast * weight / len(estimators)
        for estimator in estimators:
            assert isinstance(estimator, AdditiveEstimator)
            contributions[:, slices[matrix_name]] += estimator.compute_contributions(
                features[matrix_name], scaled_contrast
            )
    return contributions


def is_exactly_attributable(name: str) -> bool:
    """Return whether the logits of the base estimator `name` decompose exactly over the explainer's columns."""
    spec = BASE_ESTIMATORS.get(name)
    if spec is None or spec.matrix_name not in _INTERPRETABLE_MATRICES:
        return False
    return issubclass(spec.estimator_class, AdditiveEstimator)


def build_contrasts(output_count: int) -> np.ndarray:
    """Return the linear map from logits to the score of each outcome, shape [outcome_count, output_count].

    The score of a class is its logit minus the mean of the other logits. That of a regression target is its prediction.
    """
    if output_count == 1:
        return np.ones((1, 1))
    contrasts = (output_count * np.eye(output_count) - 1) / (output_count - 1)
    return contrasts[1:] if output_count == 2 else contrasts


def _get_matrix_slices(ensemble: FittedEnsemble) -> dict[str, slice]:
    """Return the range of the explainer's columns that each feature matrix covers."""
    assert ensemble.aggregates
    start = len(ensemble.aggregates.columns)
    slices: dict[str, slice] = {MatrixName.AGGREGATES: slice(0, start), MatrixName.RANKS: slice(0, start)}
    for role, specs in ensemble.user_columns.items():
        width = max(columns.stop for columns in get_column_slices(specs).values())
        slices[role] = slice(start, start + width)
        start += width
    return slices
