"""`autorisk finetune`: fine-tune the network on the labels."""

import time
from collections.abc import Sequence
from typing import Any

from autorisk.api.run import RunLike, load
from autorisk.downstream.cross_finetune import cross_finetune, save_finetune_result
from autorisk.downstream.labeled_dataset import open_labeled_dataset
from autorisk.downstream.sample_selection import select_targets
from autorisk.errors import InputError
lazy from autorisk.model.embedding_model import require_trainable


def finetune(
    run: RunLike,
    targets: str | Sequence[str] = (),
    *,
    max_minutes: float | None = None,
    max_steps: int | None = None,
) -> dict[str, Any]:
    """Fine-tune a copy of the network, with a head for each target. The pretrained model is not modified.

    Args:
        run: A run directory or a loaded `Run`.
        targets: The targets to train on, by default all.
        max_minutes: Time limit for the entire command. A run that reaches it is not reproducible.
        max_steps: Step limit for each fold's model. By default it follows from the number of labels.

    Returns:
        `targets`, `seconds`, `fingerprints` by target, the highest number of `steps`, and a summary of each fold's
        model in `models`.
    """
    if max_minutes is not None and not max_minutes > 0:
        raise InputError(f"max_minutes: found {max_minutes}; expected a number above 0")
    if max_steps is not None and max_steps < 0:
        raise InputError(f"max_steps: found {max_steps}; expected 0 or more")
    start_time = time.monotonic()
    run = load(run)
    require_trainable(run.model, "fine-tuning")
    with open_labeled_dataset(run) as labeled, run.run_directory.lock():
        target_labels = select_targets(labeled, [targets] if isinstance(targets, str) else targets)
        max_seconds = None if max_minutes is None else 60 * max_minutes - (time.monotonic() - start_time)
        result = cross_finetune(labeled, target_labels, max_steps, max_seconds)
        fingerprints = {labels.name: save_finetune_result(labeled, labels, result, False) for labels in target_labels}
    return {
        "targets": list(fingerprints),
        "seconds": time.monotonic() - start_time,
        "fingerprints": fingerprints,
        "steps": max(summary["steps"] for summary in result.fold_summaries),
        "models": result.fold_summaries,
    }
