"""Decide whether a lift is significant, and format the sentences that report the decision."""

import shlex
from enum import StrEnum
from typing import NamedTuple

from autorisk.data.labels import Labels
from autorisk.downstream.constraints import OMITTED_ESTIMATORS_NOTE
from autorisk.downstream.labeled_dataset import LabeledDataset
from autorisk.downstream.sample_selection import (
    MIN_USERS_FOR_VERDICT,
    get_overlap_mask,
    get_test_mask,
    has_enough_for_verdict,
)
from autorisk.downstream.training_features import TrainingFeatures
from autorisk.estimators.intervals import Lift, format_signed
from autorisk.evaluation.comparison import GainComponent, MethodComparison
from autorisk.evaluation.method_metrics import METRIC_TITLES
from autorisk.evaluation.predictions import AGGREGATES_METHOD, BASELINE_METHOD, FEATURES_METHOD
from autorisk.evaluation.validity_checks import ValidityChecks

# AUC or R². It detects leakage that no univariate score shows, such as a word in a text field.
_MIN_IMPLAUSIBLE_METRIC = 0.99
_REFERENCE_TITLES = {
    BASELINE_METHOD: "your champion score",
    FEATURES_METHOD: "a model on your features",
    AGGREGATES_METHOD: "the aggregates-only model",
}
_GAIN_TITLES = {
    GainComponent.SEQUENCES: "from behavioural features, over your own inputs",
    GainComponent.NETWORK: "from the network, over the ensemble without it",
}


class Outcome(StrEnum):
    """The result of comparing the selected method with the reference. The values appear in metrics.json."""

    LIFT = "lift"
    NO_LIFT = "no lift"
    WORSE = "worse"
    TOO_FEW_LABELS = "too few"
    INVALID = "suspect"  # A validity check failed, so the metrics cannot be trusted.

    @property
    def is_conclusive(self) -> bool:
        """Whether conclusions may be drawn from the metrics."""
        return self not in (Outcome.TOO_FEW_LABELS, Outcome.INVALID)


class Verdict(NamedTuple):
    """An outcome and its explanation."""

    outcome: Outcome
    message: str


def decide_verdict(
    labeled: LabeledDataset, labels: Labels, comparison: MethodComparison, checks: ValidityChecks
) -> Verdict:
    """Return the outcome for one target, and the line that states it with its metrics."""
    outcome, explanation = _classify_lift(labeled, labels, comparison, checks)
    sentences = [f"Target {labels.name!r}: {explanation}", _format_metrics(labeled, comparison)]
    if comparison.stale_scorer:
        sentences.append(_describe_stale_scorer(comparison, comparison.stale_scorer.reason))
    if checks.trusted_signals:
        names = ", ".join(repr(score.name) for score in checks.trusted_signals)
        sentences.append(f"The leakage check was waived for {names}.")
    elif checks.is_all_trusted:
        sentences.append("The leakage check was waived for all inputs.")
    return Verdict(outcome, " ".join(sentences))


def format_lift_with_interval(lift: Lift) -> str:
    """Format `lift` for the parentheses of a verdict."""
    value, low, high = format_signed(lift.value, lift.low, lift.high)
    return f"{value}, 95% interval {low} to {high}"


def format_gain_summary(comparison: MethodComparison, outcome: Outcome) -> str:
    """Describe each component of the lift. Returns an empty string if `outcome` is not conclusive."""
    if not outcome.is_conclusive:
        return ""
    metric_title = METRIC_TITLES[comparison.predictions.primary_metric]
    sentences = []
    for component, gain in comparison.gains.items():
        caveat = "" if gain.is_gain or gain.is_loss else ", not significant"
        sentences.append(f"{metric_title} uplift {_GAIN_TITLES[component]}: {gain}{caveat}.")
    return " ".join(sentences)


def build_notes(labeled: LabeledDataset, features: TrainingFeatures, labels: Labels) -> list[str]:
    """Return sentences on the rows and the estimators that were excluded, and on how the labels were interpreted."""
    target_config = labeled.get_target_config(labels)
    samples_config = labeled.samples_config
    excluded_count = int((get_overlap_mask(labeled, labels) & ~get_test_mask(labeled, labels)).sum())
    reserved_count = int((labeled.reserved_mask & labels.training_mask).sum())
    notes = []
    if labels.is_binary and labels.classes != ["0", "1"]:
        notes.append(f"The positive class is {labels.classes[1]!r}.")
    if labels.immature_count:
        notes.append(f"{labels.immature_count:,} outcomes were immature at the split, and were not fitted on.")
    if labeled.oot_from is not None and not (target_config.known_at or target_config.horizon):
        notes.append("The target has no `known_at` or `horizon`, so all earlier labels count as known at the split.")
    if excluded_count:
        notes.append(
            f"{excluded_count:,} held-out rows are not evaluated, since their users or groups have training labels."
        )
    if labels.unknown_class_count:
        notes.append(f"{labels.unknown_class_count:,} rows have a class that no training row has, and are left out.")
    if reserved_count:
        notes.append(f"{reserved_count:,} labels were used in pretraining, so their rows are in neither sample.")
    if samples_config.weight:
        notes.append(f"Every fit and figure is weighted by {samples_config.weight!r}. Counts of rows are not.")
    if samples_config.every and labeled.is_cross_validated:
        notes.append("Without `split.oot_from`, pretraining saw only each user's events before their first `as_of`.")
    if features.constraints.named_inputs_only:
        notes.append(OMITTED_ESTIMATORS_NOTE)
    return notes


def _classify_lift(
    labeled: LabeledDataset, labels: Labels, comparison: MethodComparison, checks: ValidityChecks
) -> Verdict:
    """Apply the rules in order of priority. The message of the result has no metrics yet."""
    predictions = comparison.predictions
    invalid_reason = _find_invalid_reason(labeled, labels, comparison, checks)
    if invalid_reason:
        return Verdict(Outcome.INVALID, f"no verdict, because {invalid_reason}.")
    if not has_enough_for_verdict(labeled, labels, predictions.sample_indices):
        condition = "who differ from the median" if labels.is_regression else "in each of two classes"
        return Verdict(
            Outcome.TOO_FEW_LABELS,
            f"too few labels; a verdict needs {MIN_USERS_FOR_VERDICT} test users {condition}.",
        )
    if predictions.selected_method == predictions.reference_method:
        reference_title = _REFERENCE_TITLES[predictions.reference_method]
        return Verdict(
            Outcome.NO_LIFT, f"no uplift; on the development sample, no method outperformed {reference_title}."
        )
    lift = comparison.selected.lifts[predictions.primary_metric]
    if lift.is_loss:
        return Verdict(Outcome.WORSE, "the challenger is significantly worse.")
    if not lift.is_gain:
        return Verdict(Outcome.NO_LIFT, "no significant uplift.")
    spurious_reason = _explain_spurious_lift(labeled, checks, METRIC_TITLES[predictions.primary_metric])
    if spurious_reason:
        return Verdict(Outcome.NO_LIFT, spurious_reason)

    message = "significant uplift."
    if not comparison.has_event_gain:
        message += " It comes from your features: the events add no significant uplift to them."
    if checks.unseen_users_lift:
        message += f" For users without a training label it is {checks.unseen_users_lift}."
    return Verdict(Outcome.LIFT, message)


def _find_invalid_reason(
    labeled: LabeledDataset, labels: Labels, comparison: MethodComparison, checks: ValidityChecks
) -> str | None:
    """Return the reason why the comparison is invalid regardless of the lift, if there is one."""
    if checks.leaks:
        leak = max(checks.leaks, key=lambda score: score.value)
        statistic_name = "rank correlation" if labels.is_regression else "AUC"
        return (
            f"{leak.name!r} alone nearly determines the label ({statistic_name} {leak.value:.3f}); remove it if it was "
            f"recorded after the outcome, or pass `--trust {shlex.quote(leak.name)}` if it is known at the "
            "observation date"
        )
    test_indices = comparison.predictions.sample_indices
    if not has_enough_for_verdict(labeled, labels, test_indices):
        return None
    overlap_count = int(get_overlap_mask(labeled, labels)[test_indices].sum())
    if overlap_count and not checks.unseen_users_lift:
        return (
            f"{overlap_count:,} of the {len(test_indices):,} test samples are of users or groups who also have "
            f"training labels, so a model may only recognise them; {_get_overlap_hint(labeled)}"
        )
    is_explained = checks.is_all_trusted or any(
        score.value >= _MIN_IMPLAUSIBLE_METRIC for score in checks.trusted_signals
    )
    if (
        comparison.selected.metrics[comparison.predictions.primary_metric] >= _MIN_IMPLAUSIBLE_METRIC
        and not is_explained
    ):
        return (
            "the model is nearly perfect, which suggests target leakage; remove any input that was recorded after the "
            "outcome, or pass `--trust '*'` if all are known at the observation date"
        )
    if checks.has_scale_change:
        return (
            f"your {labeled.samples_config.baseline!r} changes its scale within the test period, so it does not "
            "rank as one score; put it on one scale"
        )
    drop = checks.coverage_drop
    if drop:
        return (
            f"your {drop.column_name!r} has a usable value in {drop.test_coverage:.0%} of the test samples and "
            f"{drop.training_coverage:.0%} of the development sample; populate it as in development, or keep to the "
            "rows that have it with `where`"
        )
    return None


def _explain_spurious_lift(labeled: LabeledDataset, checks: ValidityChecks, metric_title: str) -> str | None:
    """Return a message if a significant lift disappears against a naive baseline or on a subset of the rows."""
    naive_baseline = checks.naive_baseline
    if naive_baseline and not naive_baseline.lift.is_gain:
        return (
            f"no significant uplift, since {naive_baseline.title} has {metric_title} {naive_baseline.metric_value:.3f}."
        )
    if checks.scored_rows_lift and not checks.scored_rows_lift.is_gain:
        return (
            f"no significant uplift where your score has a value: {checks.scored_rows_lift}. Any gain comes from the "
            f"{checks.unscored_fraction:.0%} of the samples that it does not score."
        )
    if checks.unseen_users_lift and not checks.unseen_users_lift.is_gain:
        return (
            f"no significant uplift: for users without a training label it is {checks.unseen_users_lift}, and the "
            f"others may only have been recognised; {_get_overlap_hint(labeled)}."
        )
    return None


def _get_overlap_hint(labeled: LabeledDataset) -> str:
    if labeled.oot_from is None:
        return "hold out whole users, or split by `oot_from` and give the target a `horizon`"
    return "give the target a `horizon` or `known_at`"


def _format_metrics(labeled: LabeledDataset, comparison: MethodComparison) -> str:
    predictions = comparison.predictions
    metric = predictions.primary_metric
    if labeled.oot_from is not None:
        split_description = "out of time"
    elif labeled.config.split:
        split_description = "held out"
    else:
        split_description = "cross-validated"
    test_description = f"{predictions.row_count:,} samples, {split_description}"
    is_refit = comparison.stale_scorer is not None and comparison.stale_scorer.predictions is None
    command = "score --refit" if is_refit else "score"
    prefix = (
        f"The challenger, which `{command}` uses, has {METRIC_TITLES[metric]} {comparison.selected.metrics[metric]:.3f}"
    )
    if predictions.selected_method == predictions.reference_method:
        return f"{prefix} ({test_description})."
    lift = comparison.selected.lifts[metric]
    reference_title = _REFERENCE_TITLES[predictions.reference_method]
    return (
        f"{prefix}, against {comparison.reference.metrics[metric]:.3f} for {reference_title} "
        f"({format_lift_with_interval(lift)}; {test_description})."
    )


def _describe_stale_scorer(comparison: MethodComparison, reason: str) -> str:
    if comparison.predictions.selected_method == comparison.refit_method:
        return f"Until then `score` uses a stale scorer, which cannot be measured on this sample: {reason}."
    metric = comparison.predictions.primary_metric
    refit_value = comparison.methods[comparison.refit_method].metrics[metric]
    return (
        f"That saved scorer is stale: {reason}. `autorisk score --refit` replaces it by {comparison.refit_method!r}, "
        f"with {METRIC_TITLES[metric]} {refit_value:.3f}."
    )
