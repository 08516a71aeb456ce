"""`autorisk evaluate`: compare the methods on held-out rows, and write the metrics and the report."""

import logging
from collections.abc import Sequence
from pathlib import Path

from autorisk.api.run import RunLike, load
from autorisk.downstream.cross_finetune import load_or_finetune_logits
from autorisk.downstream.labeled_dataset import open_labeled_dataset
from autorisk.downstream.sample_selection import get_test_mask, select_targets
from autorisk.downstream.training_digests import compute_training_digests
from autorisk.downstream.training_features import TrainingFeatures
from autorisk.evaluation.results import Evaluation
from autorisk.evaluation.runner import evaluate_targets
from autorisk.reporting.model_card import record_evaluation
from autorisk.utils.hashing import hash_file
from autorisk.utils.serialization import write_json
lazy from autorisk.model.embedding_model import require_trainable
lazy from autorisk.reporting.evaluation_report import write_evaluation_report
lazy from autorisk.reporting.report_data import describe_scope

logger = logging.getLogger(__name__)


def evaluate(
    run: RunLike,
    targets: str | Sequence[str] = (),
    *,
    few_shot: bool = False,
    report: bool = True,
    trust: str | Sequence[str] = (),
) -> Evaluation:
    """Compare all methods on held-out rows, and write metrics.json into the run directory.

    Args:
        run: A run directory or a loaded `Run`.
        targets: The targets to evaluate, by default all.
        few_shot: Also compute learning curves of AUC against the number of labels.
        report: Also write report.html and report.json.
        trust: Patterns of the inputs (a column, `SOURCE.FIELD` or `SOURCE`) that are verified to be known at the
            observation date. However predictive they are, they do not prevent a verdict. `*` matches any text.
    """
    run = load(run)
    if few_shot:
        require_trainable(run.model, "--few-shot to tune")
    with open_labeled_dataset(run) as labeled, run.run_directory.lock():
        target_labels = select_targets(labeled, [targets] if isinstance(targets, str) else targets)
        for labels in target_labels:
            get_test_mask(labeled, labels)  # raises for an unusable split before any model is fitted
        features = TrainingFeatures(labeled)
        finetuned_logits = (
            {} if features.constraints.named_inputs_only else load_or_finetune_logits(labeled, target_labels)
        )
        training_digests = {
            labels.name: compute_training_digests(
                labeled, features.get_user_matrices(), labels, run.load_finetuned(labels.name)
            )
            for labels in target_labels
        }
        evaluation = evaluate_targets(
            labeled,
            features,
            target_labels,
            finetuned_logits,
            training_digests,
            trusted_patterns=[trust] if isinstance(trust, str) else trust,
            include_ablation=report,
            include_few_shot=few_shot,
        )
        record_evaluation(run.model_directory, evaluation, training_digests)

        metrics_path = run.path / "metrics.json"
        previous_hash = hash_file(metrics_path) if metrics_path.exists() else None
        write_json(metrics_path, evaluation.metrics)
        if report:
            evaluation.scope = describe_scope(labeled, features, evaluation.as_of)
            write_evaluation_report(evaluation, run.path / "report.html")
        elif previous_hash != hash_file(metrics_path):
            _archive_stale_report(run.path)
    return evaluation


def _archive_stale_report(run_path: Path) -> None:
    """Rename the report files, which no longer match metrics.json."""
    for path in (run_path / "report.json", run_path / "report.html"):
        if path.exists():
            archive_path = path.replace(path.with_stem("earlier_report"))
            logger.warning("The metrics have changed, so the previous report was renamed to %s", archive_path)
