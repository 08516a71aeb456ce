"""Run every analysis, and assemble the `Evaluation`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow.compute as pc
from threadpoolctl import threadpool_limits

from autorisk.clock import convert_utc_to_local
from autorisk.data.labels import Labels
from autorisk.data.samples import get_local_timezone
from autorisk.downstream.labeled_dataset import LabeledDataset
from autorisk.downstream.training_features import TrainingFeatures
from autorisk.estimators.cross_validation import CrossFitLogits
from autorisk.evaluation.ablation import run_ablation
from autorisk.evaluation.analogies import score_analogies
from autorisk.evaluation.comparison import compare_methods
from autorisk.evaluation.fairness import compute_attribute_auc, evaluate_groups
from autorisk.evaluation.policy_analysis import analyze_policy
from autorisk.evaluation.protected_groups import ProtectedGroups, read_protected_groups
from autorisk.evaluation.results import Evaluation, SplitType, TargetResult
from autorisk.evaluation.saved_scorer import StaleScorer, find_stale_scorer
from autorisk.evaluation.validity_checks import run_validity_checks
from autorisk.evaluation.verdict import Outcome, build_notes, decide_verdict, format_gain_summary
from autorisk.io.parsing.timestamps import TimestampKind
from autorisk.monitoring.event_drift import detect_held_out_drift
lazy from autorisk.evaluation.few_shot import compute_few_shot_curves

_SYNTHETIC_ID_PREFIX = "synthetic-"


def evaluate_targets(
    labeled: LabeledDataset,
    features: TrainingFeatures,
    targets: Sequence[Labels],
    finetuned_logits: Mapping[str, CrossFitLogits],
    training_digests: Mapping[str, Mapping[str, Any]],
    *,
    trusted_patterns: Sequence[str],
    include_ablation: bool,
    include_few_shot: bool,
) -> Evaluation:
    """Evaluate each target, and add the diagnostics that apply to the entire run.

    Args:
        labeled: The samples and their split.
        features: The feature matrices of `labeled`.
        targets: The targets to evaluate.
        finetuned_logits: Cross-fitted logits by target name, for the targets that have a fine-tuned network.
        training_digests: The result of `compute_training_digests` by target name, to compare with the saved scorers.
        trusted_patterns: The inputs that the leakage check accepts however predictive they are.
        include_ablation: Whether to measure the gain from each source and field.
        include_few_shot: Whether to compute few-shot learning curves for classification targets.
    """
    groups_by_column = read_protected_groups(labeled)
    results = [
        evaluate_target(
            labeled,
            features,
            labels,
            finetuned_logits=finetuned_logits.get(labels.name),
            stale_scorer=find_stale_scorer(labeled, features, labels, training_digests[labels.name]),
            trusted_patterns=trusted_patterns,
            groups_by_column=groups_by_column,
            include_ablation=include_ablation,
            include_few_shot=include_few_shot,
        )
        for labels in targets
    ]
    artifacts = labeled.artifacts
    sample_ids = labeled.dataset.samples.sample_ids
    return Evaluation(
        name=artifacts.path.name,
        fingerprint=artifacts.fingerprint,
        is_synthetic=(
            sample_ids is not None and pc.starts_with(sample_ids, _SYNTHETIC_ID_PREFIX).true_count == len(sample_ids)
        ),
        split=_get_split_type(labeled),
        protocol=_describe_protocol(labeled),
        targets=results,
        vectors=labeled.embeddings,
        event_counts=labeled.event_counts,
        as_of=_get_local_cutoff_times(labeled),
        training_summary=artifacts.summary,
        drift=detect_held_out_drift(artifacts, labeled.dataset, labeled.held_out_mask),
        analogies=score_analogies(labeled.dataset, labeled.embeddings, artifacts.max_events, labeled.config.train.seed),
        attribute_aucs={name: compute_attribute_auc(labeled, groups) for name, groups in groups_by_column.items()},
    )


def evaluate_target(
    labeled: LabeledDataset,
    features: TrainingFeatures,
    labels: Labels,
    *,
    finetuned_logits: CrossFitLogits | None = None,
    stale_scorer: StaleScorer | None = None,
    trusted_patterns: Sequence[str] = (),
    groups_by_column: dict[str, ProtectedGroups] | None = None,
    include_ablation: bool = False,
    include_few_shot: bool = False,
) -> TargetResult:
    """Compare all methods on one target, decide the verdict, and run the analyses. See `evaluate_targets`."""
    with threadpool_limits(1, "blas"):  # As in `score`, so that both fit the same stacks.
        comparison = compare_methods(labeled, features, labels, finetuned_logits, stale_scorer)
    checks = run_validity_checks(labeled, features, labels, comparison, trusted_patterns)
    outcome, verdict = decide_verdict(labeled, labels, comparison, checks)
    predictions = comparison.predictions
    needs_ablation = include_ablation and outcome is not Outcome.INVALID
    needs_few_shot = include_few_shot and not labels.is_regression
    return TargetResult(
        name=labels.name,
        outcome=outcome,
        verdict=verdict,
        gains={component.value: gain for component, gain in comparison.gains.items()},
        gain_summary=format_gain_summary(comparison, outcome),
        notes=build_notes(labeled, features, labels),
        methods=list(comparison.methods.values()),
        predictions=predictions,
        training_row_count=int(labels.training_mask.sum()),
        score_psi=comparison.score_psi,
        policy_analysis=analyze_policy(
            predictions, outcome, comparison.has_event_gain, is_stale=stale_scorer is not None
        ),
        groups=evaluate_groups(predictions, groups_by_column or {}),
        ablations=run_ablation(labeled, features, labels, predictions) if needs_ablation else [],
        few_shot=compute_few_shot_curves(labeled, labels) if needs_few_shot else [],
    )


def _get_split_type(labeled: LabeledDataset) -> SplitType:
    split = labeled.config.split
    if not split:
        return SplitType.CROSS_VALIDATION
    return SplitType.COLUMN if split.column else SplitType.OUT_OF_TIME


def _describe_protocol(labeled: LabeledDataset) -> str:
    split = labeled.config.split
    if not split:
        unit = "group" if labeled.samples_config.group else "user"
        return f"Cross-validated in {labeled.make_folds().count} folds, each {unit} in one."
    if split.column:
        return f"Held out: the samples that column {split.column!r} marks. Fitting and model selection used the others."
    return f"Out of time: the samples from {split.oot_from} on. Fitting and model selection used what was known before."


def _get_local_cutoff_times(labeled: LabeledDataset) -> np.ndarray | None:
    """Return each sample's `as_of` as `datetime64` in local time, or None if the samples have no dates."""
    samples = labeled.dataset.samples
    if samples.as_of is None or samples.timestamp_kind == TimestampKind.COUNTER:
        return None
    timezone = get_local_timezone(labeled.config)
    local_times = convert_utc_to_local(samples.as_of, timezone) if timezone else samples.as_of
    return local_times.astype("datetime64[us]")
