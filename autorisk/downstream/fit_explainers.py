"""Fit what reason codes need: the surrogate `Explainer` and the `FieldEffects`. See `autorisk.scoring.explain`."""

from collections.abc import Mapping

import numpy as np
lazy from sklearn.linear_model import RidgeCV

from autorisk.data.labels import Labels
from autorisk.downstream.permutation import iter_field_replacements
from autorisk.estimators.cross_validation import assign_folds
from autorisk.estimators.ensembles import MatrixName
from autorisk.estimators.linear import LinearEstimator, fit_robust_scale, scale_asinh
from autorisk.features.aggregates import compute_column_quantiles
from autorisk.scoring.ensemble import FittedEnsemble
from autorisk.scoring.explain.field_effects import (
    PERCENTILES,
    FieldDescription,
    FieldEffects,
    build_regressors,
    compute_partial_scores,
    get_field_code,
)
from autorisk.scoring.explain.surrogate import (
    CodeAggregator,
    Explainer,
    build_contrasts,
    compute_contributions,
    get_column_values,
    is_exactly_attributable,
)
from autorisk.scoring.feature_matrices import FeatureMatrixCache
from autorisk.utils.progress import log_progress
from autorisk.utils.rounding import round_array_significant

_MAX_SURROGATE_ROWS = 10_000
_SURROGATE_FOLD_COUNT = 5  # One of them measures the surrogate's error.
_MAX_REFERENCE_ROWS = 4000
_MIN_REFERENCE_ROWS_PER_OUTCOME = 200
_REFERENCE_DIGITS = 3  # Medians are rounded, so that the model directory holds no individual's value.

# A pair is a training sample and the background sample whose values replace its own.
_MIN_PAIRS = 200
_MAX_PAIRS = 1000
_MAX_PAIRS_PER_SAMPLE = 2
_MAX_SCORED_EVENTS = 1_000_000  # Over all pairs and fields, unless `_MIN_PAIRS` requires more.
_MAX_PERMUTED_FIELDS = 24  # Each costs a pass over all fields, so without a limit the cost would be quadratic.
_PENALTIES_PER_PAIR = 10.0 ** np.arange(-4, 1.5, 0.5)
_MIN_UNUSUAL_EFFECT = 0.1  # In standard deviations of the score.


def fit_explainer(
    ensemble: FittedEnsemble, features: FeatureMatrixCache, labels: Labels, base_logits: Mapping[str, np.ndarray]
) -> Explainer:
    """Fit the surrogate and the reference statistics on the training samples.

    Args:
        ensemble: The ensemble to explain.
        features: The feature matrices of all samples.
        labels: The target.
        base_logits: Each base estimator's out-of-fold logits for all samples, NaN where there are none.
    """
    stack = ensemble.stack
    contrasts = build_contrasts(labels.output_count)
    outcome_count = len(contrasts)
    partial_scores = {
        name: weight * base_logits[name] @ contrasts.T
        for name, weight in zip(stack.base_estimators, stack.weights, strict=True)
    }
    scores = np.sum(list(partial_scores.values()), axis=0)
    candidate_rows = np.flatnonzero(labels.training_mask & ~np.isnan(scores[:, 0]))
    rows = np.random.default_rng(0).permutation(candidate_rows)[:_MAX_SURROGATE_ROWS]
    ranks = features.get_view(MatrixName.RANKS)[rows]

    opaque_scores = [values[rows] for name, values in partial_scores.items() if not is_exactly_attributable(name)]
    if opaque_scores:
        groups = features.dataset.samples.user_ids.dictionary_encode().indices.to_numpy()[rows]
        surrogate_weights, residual_variances = _fit_surrogate(ranks, np.sum(opaque_scores, axis=0), groups)
    else:
        surrogate_weights = np.zeros((ranks.shape[1], outcome_count), np.float32)
        residual_variances = np.zeros(outcome_count)

    reference_rows = _filter_reference_rows(labels, rows)
    rows_per_outcome = max(_MIN_REFERENCE_ROWS_PER_OUTCOME, _MAX_REFERENCE_ROWS // outcome_count)
    reference = features.select(reference_rows[:rows_per_outcome])
    reference_contributions = [
        compute_contributions(ensemble, reference, surrogate_weights, outcome).mean(axis=0)
        for outcome in range(outcome_count)
    ]
    values = get_column_values(ensemble, features.select(reference_rows[:_MAX_REFERENCE_ROWS]))
    medians = round_array_significant(compute_column_quantiles(values, np.array([0.5]))[0], _REFERENCE_DIGITS)
    is_mostly_missing = np.isnan(values).mean(axis=0) > 0.5

    scaled_columns = np.hstack([ranks, *(_compress_outliers(features[role][rows]) for role in ensemble.user_columns)])
    return Explainer(
        surrogate_weights=surrogate_weights,
        explained_variance=1 - residual_variances / scores[rows].var(axis=0).clip(1e-12),
        reference_values=np.where(is_mostly_missing, np.nan, medians),
        reference_flag_rates=(values == 1).mean(axis=0),
        reference_contributions=np.stack(reference_contributions),
        score_correlations=_standardize_columns(scores[rows]).T @ _standardize_columns(scaled_columns) / len(rows),
    )


def fit_field_effects(
    ensemble: FittedEnsemble, explainer: Explainer, features: FeatureMatrixCache, labels: Labels
) -> FieldEffects | None:
    """Permute each field in some training samples, and regress the score deltas.

    Of many fields, only the `_MAX_PERMUTED_FIELDS` with the largest effects are permuted. The rest get no correction.

    Returns:
        None if all base estimators are exactly attributable, since `explainer` then needs no correction.
    """
    assert ensemble.aggregates
    if all(map(is_exactly_attributable, ensemble.stack.base_estimators)):
        return None
    fields = _describe_fields(ensemble, features)
    codes = list(fields)
    samples, background = _draw_pairs(features, labels, min(len(codes), _MAX_PERMUTED_FIELDS))
    pair_count = len(samples.dataset.samples)
    aggregator = CodeAggregator(ensemble.aggregates.columns, codes)
    scores = _compute_scores(ensemble, samples)

    def compute_code_effects(subset: FeatureMatrixCache, outcome: int) -> np.ndarray:
        """Return the effects by code, without those of transitions."""
        effects = explainer.compute_effects(ensemble, subset, outcome)
        summed = aggregator.sum_effects(effects, get_column_values(ensemble, subset), explainer.reference_values)
        return summed - aggregator.sum_transition_effects(effects)

    effect_pairs = [
        (compute_code_effects(samples, outcome), compute_code_effects(background, outcome))
        for outcome in range(len(scores))
    ]
    importances = sum(np.var(sample_effects, axis=0) for sample_effects, _ in effect_pairs)
    is_permuted = np.isin(np.arange(len(codes)), np.argsort(-importances, kind="stable")[:_MAX_PERMUTED_FIELDS])
    score_deltas = _measure_score_deltas(
        ensemble, samples, background, codes, is_permuted, aggregator.transition_indices
    )

    weights_by_outcome = []
    means_by_outcome = []
    percentiles_by_outcome = []
    for outcome, deltas in enumerate(score_deltas):
        score_std = scores[outcome].std()
        sample_effects, background_effects = effect_pairs[outcome]
        blocks = build_regressors(ensemble, samples, sample_effects, codes, outcome)
        background_regressors = np.hstack(build_regressors(ensemble, background, background_effects, codes, outcome))
        scales = _compute_regressor_scales(blocks, score_std)
        # A delta depends on the background as much as on the sample, so it is regressed on their difference.
        differences = (np.hstack(blocks) - background_regressors) * scales
        ridge = RidgeCV(alphas=_PENALTIES_PER_PAIR * pair_count, fit_intercept=False, alpha_per_target=True)
        ridge.fit(differences, (deltas - (sample_effects - background_effects)) * is_permuted)

        weights = (ridge.coef_.reshape(len(codes), -1) * scales).T
        reference_means = background_regressors.mean(axis=0) @ weights
        corrected_effects = background_effects + background_regressors @ weights - reference_means
        percentiles = np.percentile(corrected_effects, PERCENTILES, axis=0)
        weights_by_outcome.append(weights)
        means_by_outcome.append(reference_means)
        percentiles_by_outcome.append(percentiles.clip(_MIN_UNUSUAL_EFFECT * score_std))
    return FieldEffects(
        fields,
        weights=np.array(weights_by_outcome, np.float32),
        reference_means=np.array(means_by_outcome, np.float32),
        percentile_values=np.array(percentiles_by_outcome, np.float32),
    )


def _fit_surrogate(ranks: np.ndarray, scores: np.ndarray, groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Regress `scores`, shape [row_count, outcome_count], on `ranks`.

    Returns:
        The weights, shape [aggregate_count, outcome_count], and each outcome's residual variance on validation rows.
    """
    outcome_count = scores.shape[1]
    weights = np.zeros((ranks.shape[1], outcome_count), np.float32)
    residual_variances = np.zeros(outcome_count)
    is_validation = assign_folds(groups, np.zeros((len(groups), 1), np.int64), _SURROGATE_FOLD_COUNT, seed=0) == 0
    is_training = ~is_validation
    for outcome, y in enumerate(scores.T):
        model = LinearEstimator.fit(ranks[is_training], y[is_training], groups[is_training], output_count=1, seed=0)
        weights[:, outcome] = model.weights[:, 0]
        residual_variances[outcome] = np.var(y[is_validation] - model.predict_logits(ranks[is_validation])[:, 0])
    return weights, residual_variances


def _filter_reference_rows(labels: Labels, rows: np.ndarray) -> np.ndarray:
    """Return those of `rows` in the reference population: the negative class of a binary target, or else all."""
    return rows[labels.class_indices[rows] == 0] if labels.is_binary else rows


def _compress_outliers(matrix: np.ndarray) -> np.ndarray:
    """Apply robust asinh scaling, without the missing-value indicators."""
    return scale_asinh(matrix, *fit_robust_scale(matrix))[:, : matrix.shape[1]]


def _standardize_columns(matrix: np.ndarray) -> np.ndarray:
    return (matrix - matrix.mean(axis=0)) / matrix.std(axis=0).clip(1e-6)


def _describe_fields(ensemble: FittedEnsemble, features: FeatureMatrixCache) -> dict[str, FieldDescription]:
    """Describe the timing and every field of each source by code, including the fields without an aggregate."""
    fields = {}
    for source in features.dataset.store.schema:
        fields[get_field_code(ensemble, source.name, None)] = FieldDescription(source.name, "the timing of the events")
        for field in source.declared_fields:
            code = get_field_code(ensemble, source.name, field.name)
            fields[code] = FieldDescription(source.name, f"the pattern of {field.name}")
    return fields


def _draw_pairs(
    features: FeatureMatrixCache, labels: Labels, field_count: int
) -> tuple[FeatureMatrixCache, FeatureMatrixCache]:
    """Draw training samples, and as many background samples from the reference population."""
    rng = np.random.default_rng(0)
    rows = rng.permutation(np.flatnonzero(labels.training_mask))
    events_per_pair = features.select(rows[:_MIN_PAIRS])[MatrixName.EVENT_COUNTS].mean() * field_count
    pair_budget = min(_MAX_SCORED_EVENTS / max(events_per_pair, 1), _MAX_PAIRS_PER_SAMPLE * len(rows))
    pair_count = int(np.clip(pair_budget, _MIN_PAIRS, _MAX_PAIRS))
    reference_rows = _filter_reference_rows(labels, rng.permutation(rows))
    return features.select(np.resize(rows, pair_count)), features.select(np.resize(reference_rows, pair_count))


def _compute_scores(ensemble: FittedEnsemble, features: FeatureMatrixCache) -> np.ndarray:
    """Return the scores without the stack's bias, shape [outcome_count, sample_count]."""
    return np.sum(list(compute_partial_scores(ensemble, features).values()), axis=0)


def _measure_score_deltas(
    ensemble: FittedEnsemble,
    samples: FeatureMatrixCache,
    background: FeatureMatrixCache,
    codes: list[str],
    is_permuted: np.ndarray,
    fixed_aggregates: np.ndarray,
) -> np.ndarray:
    """Return how far each score falls when a field has the background's values.

    The aggregates with indices `fixed_aggregates` keep their original values. The result has shape
    [outcome_count, sample_count, len(codes)], and is 0 for the codes where the mask `is_permuted` is false.
    """
    artifacts = samples.artifacts
    original_scores = _compute_scores(ensemble, samples)
    original_aggregates = samples[MatrixName.AGGREGATES][:, fixed_aggregates]
    user_matrices = {role: samples[role] for role in ensemble.user_columns}
    deltas = np.zeros((*original_scores.shape, len(codes)))

    def is_selected(source_name: str, field_name: str | None) -> bool:
        return bool(is_permuted[codes.index(get_field_code(ensemble, source_name, field_name))])

    replacements = iter_field_replacements(samples.dataset, background.dataset, is_selected)
    for source_name, field_name, dataset in log_progress(
        replacements, "Fitting the reasons", "fields", int(is_permuted.sum()), lambda _: 1
    ):
        modified = FeatureMatrixCache(artifacts, dataset, user_matrices, ensemble.aggregates)
        modified[MatrixName.AGGREGATES][:, fixed_aggregates] = original_aggregates
        code_index = codes.index(get_field_code(ensemble, source_name, field_name))
        deltas[..., code_index] += original_scores - _compute_scores(ensemble, modified)
    return deltas


def _compute_regressor_scales(blocks: list[np.ndarray], score_std: float) -> np.ndarray:
    """Return a scale for each column of the result of `build_regressors`.

    The score terms keep their relative sizes. All the embedding dimensions together get the variance of the score.
    """
    score_terms, *embedding_blocks = blocks
    score_scales = np.full(score_terms.shape[1], 1 / max(score_std, 1e-6))
    embedding_scales = [1 / (block.std(axis=0).clip(1e-3) * block.shape[1] ** 0.5) for block in embedding_blocks]
    return np.concatenate([score_scales, *embedding_scales])
