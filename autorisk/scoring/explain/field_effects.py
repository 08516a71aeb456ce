"""The effect of each event field: how far a score falls when the field takes a reference sample's values.

Permuting each field of each sample would cost dozens of predictions, and the model directory would have to hold real
histories. So fields are permuted only on training samples, when the scorer is fitted. A ridge regression learns the
resulting score deltas from what scoring computes anyway: the effects of the aggregates, the base logits, and the
embedding. Through the last two, it also finds the field behind a risk that no aggregate captures.

Aggregates of event transitions, such as a repayment after a reminder, are excluded and keep their own effect.
Permuting one field breaks a transition and rarely creates one, so it would attribute a missing repayment to the wrong
field.

See `surrogate` for the terms outcome, reference population and code.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from scipy import sparse

from autorisk.estimators.ensembles import BASE_ESTIMATORS, FINETUNED, MatrixName
from autorisk.estimators.linear import TfidfEstimator
from autorisk.features.tfidf import compute_tfidf
from autorisk.scoring.ensemble import FittedEnsemble
from autorisk.scoring.explain.surrogate import build_contrasts, is_exactly_attributable
from autorisk.scoring.feature_matrices import FeatureMatrixCache

PERCENTILES = np.arange(90, 100)


class FieldDescription(NamedTuple):
    """How a reason refers to an event field."""

    source: str
    description: str  # Such as "the pattern of amount".


@dataclass
class FieldEffects:
    """The regression that corrects each field's summed column effects towards its permutation effect.

    Attributes:
        fields: By code, in the order of the last axis of the arrays.
        weights: Shape [outcome_count, regressor_count, code_count].
        reference_means: The regression's mean output in the reference population, shape [outcome_count, code_count].
        percentile_values: The `PERCENTILES` of the corrected effects in the reference population, raised to a minimum
            effect. Shape [outcome_count, len(PERCENTILES), code_count].
    """

    fields: dict[str, FieldDescription]
    weights: np.ndarray
    reference_means: np.ndarray
    percentile_values: np.ndarray

    def compute_corrections(
        self, ensemble: FittedEnsemble, features: FeatureMatrixCache, code_effects: np.ndarray, outcome: int
    ) -> np.ndarray:
        """Return what to add to `code_effects`: the effects without transitions, shape [sample_count, code_count]."""
        regressors = np.hstack(build_regressors(ensemble, features, code_effects, list(self.fields), outcome))
        return regressors @ self.weights[outcome] - self.reference_means[outcome]

    def to_state(self) -> dict[str, np.ndarray]:
        """Return the arrays to store."""
        fields = {code: [field.source, field.description] for code, field in self.fields.items()}
        return {
            "fields_json": np.frombuffer(json.dumps(fields).encode(), np.uint8),
            "weights": self.weights,
            "reference_means": self.reference_means,
            "percentile_values": self.percentile_values,
        }

    @classmethod
    def from_state(cls, state: Mapping[str, np.ndarray]) -> Self:
        """Restore the regression from the result of `to_state`."""
        fields = {code: FieldDescription(*entry) for code, entry in json.loads(state["fields_json"].tobytes()).items()}
        return cls(fields, state["weights"], state["reference_means"], state["percentile_values"])


def get_field_code(ensemble: FittedEnsemble, source_name: str, field_name: str | None) -> str:
    """Return the code of an event field. A `field_name` of None denotes the number and the timing of the events."""
    assert ensemble.aggregates
    source_plan = next(plan for plan in ensemble.aggregates.plan.sources if plan.name == source_name)
    return f"{source_name}.{field_name or source_plan.activity_field}"


def compute_partial_scores(ensemble: FittedEnsemble, features: FeatureMatrixCache) -> dict[str, np.ndarray]:
    """Return what each base estimator adds to the score of each outcome, shape [outcome_count, sample_count]."""
    stack = ensemble.stack
    base_logits = ensemble.compute_base_logits(features)
    contrasts = build_contrasts(stack.output_count)
    return {
        name: weight * contrasts @ base_logits[name].T
        for name, weight in zip(stack.base_estimators, stack.weights, strict=True)
    }


def build_regressors(
    ensemble: FittedEnsemble, features: FeatureMatrixCache, code_effects: np.ndarray, codes: list[str], outcome: int
) -> list[np.ndarray]:
    """Build the inputs of the regression.

    Args:
        ensemble: The ensemble being explained.
        features: The samples.
        code_effects: The summed column effects without transitions, shape [sample_count, len(codes)].
        codes: The codes of all event fields.
        outcome: The index of the outcome.

    Returns:
        Blocks with one row for each sample. The first holds terms in the unit of the score. If the ensemble uses the
        network, the second holds the embeddings.
    """
    partial_scores = {
        name: scores[outcome]
        for name, scores in compute_partial_scores(ensemble, features).items()
        if not is_exactly_attributable(name)
    }
    tfidf_terms = [
        _attribute_tfidf_to_fields(ensemble, features, name, codes, outcome)
        for name in partial_scores
        if name != FINETUNED and BASE_ESTIMATORS[name].matrix_name == MatrixName.TOKEN_COUNTS
    ]
    score_terms = np.column_stack([code_effects, *partial_scores.values(), *tfidf_terms])
    if len(tfidf_terms) == len(partial_scores):
        return [score_terms]
    if ensemble.finetuned and FINETUNED in partial_scores:
        return [score_terms, features.get_finetuned_embeddings(ensemble.finetuned)]
    return [score_terms, features[MatrixName.EMBEDDINGS]]


def _attribute_tfidf_to_fields(
    ensemble: FittedEnsemble, features: FeatureMatrixCache, name: str, codes: list[str], outcome: int
) -> np.ndarray:
    """Sum the score terms of the TF-IDF estimator `name` by token field. Shape [sample_count, len(codes)]."""
    stack = ensemble.stack
    token_counts = features[MatrixName.TOKEN_COUNTS]
    shape = (token_counts.shape[0], len(codes))
    fields = [(source.name, field) for source in features.dataset.store.schema for field in source.declared_fields]
    field_code_indices = [codes.index(get_field_code(ensemble, source, field.name)) for source, field in fields]
    token_code_indices = np.repeat(field_code_indices, [field.plugin.tokens for _, field in fields])
    if not len(token_code_indices):
        return np.zeros(shape)
    estimators = [estimator for estimator in ensemble.estimators[name] if isinstance(estimator, TfidfEstimator)]
    mean_weights = np.mean([estimator.weights for estimator in estimators], axis=0)
    token_weights = mean_weights @ build_contrasts(stack.output_count)[outcome]
    tfidf = compute_tfidf(token_counts, estimators[0].idf)  # The folds have almost the same IDF, so one serves all.
    terms = (tfidf.data * token_weights[tfidf.indices], token_code_indices[tfidf.indices], tfidf.indptr)
    return sparse.csr_array(terms, shape).toarray() * stack.weights[stack.base_estimators.index(name)]
