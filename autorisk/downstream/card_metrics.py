"""The Metrics section of the model card, which must be updated whenever a scorer or an evaluation is saved.

It pairs the records in evaluation.json with the saved scorers. `autorisk.reporting` writes the rest of the card.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from textwrap import fill, indent
from typing import Any, Self

import yaml

from autorisk.migrations.scorer import migrate_evaluation_record, migrate_scorer_metadata
from autorisk.scoring.scorer_format import SCORER_FORMAT, SCORERS_DIRECTORY
from autorisk.utils.atomic_io import atomic_write
from autorisk.utils.serialization import read_json, write_json

CARD_FILE = "card.md"
_EVALUATION_FILE = "evaluation.json"
_METRICS_HEADING = "\n## Metrics\n\n"
_LINE_WIDTH = 110
_CODE_INDENT = "    "
_METRIC_DECIMALS = 3

_NOT_EVALUATED_TEXT = "Not evaluated yet. `autorisk evaluate` fills this in.\n"
_NO_SCORER_TEXT = (
    "None yet. `autorisk score` fits the model that was evaluated here, as long as its inputs stay as they are."
)
_UNEVALUATED_SCORER_TEXT = (
    "None, because this scorer was not fitted on what `autorisk evaluate` last saw. "
    "Run `autorisk score --refit` and `autorisk evaluate` on the same data."
)


@dataclass
class EvaluationRecord:
    """The latest evaluation of one target.

    Attributes:
        training_digests: The result of `compute_training_digests`. The metrics apply to scorers with the same digests.
        selected_method: The method that `best` selected.
        verdict: The paragraphs of the verdict on `selected_method`.
        metrics: By method, and then by metric name.
    """

    training_digests: Mapping[str, Any]
    selected_method: str
    verdict: list[str]
    metrics: dict[str, dict[str, float]]

    def applies_to(self, scorer_state: Mapping[str, Any]) -> bool:
        """Return whether the scorer with this content of scorer.json is one of the evaluated models."""
        has_same_inputs = all(scorer_state.get(key) == value for key, value in self.training_digests.items())
        return has_same_inputs and scorer_state["method"] in self.metrics

    def round_metrics(self, method: str) -> dict[str, float]:
        """Return the metrics of `method`, rounded for display."""
        return {name: round(value, _METRIC_DECIMALS) for name, value in self.metrics[method].items()}

    def to_state(self) -> dict[str, Any]:
        """Return the target's entry of evaluation.json."""
        return {
            "training_digests": dict(self.training_digests),
            "selected_method": self.selected_method,
            "verdict": self.verdict,
            "metrics": self.metrics,
        }

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> Self:
        """Restore a record from the result of `to_state`."""
        return cls(state["training_digests"], state["selected_method"], state["verdict"], state["metrics"])


def save_evaluation_records(model_directory: Path, records: Mapping[str, EvaluationRecord]) -> None:
    """Merge `records`, by target, into evaluation.json, and update the card."""
    merged = _read_evaluation_records(model_directory) | dict(records)
    write_json(model_directory / _EVALUATION_FILE, {target: record.to_state() for target, record in merged.items()})
    update_card_metrics(model_directory)


def update_card_metrics(model_directory: Path) -> None:
    """Rewrite the Metrics section of the card, if the model directory has a card."""
    path = model_directory / CARD_FILE
    if not path.exists():
        return
    prefix, heading, remainder = path.read_text("utf-8").partition(_METRICS_HEADING)
    _, next_heading, suffix = remainder.partition("\n## ")
    write_card_text(model_directory, prefix + heading + format_metrics_section(model_directory) + next_heading + suffix)


def format_metrics_section(model_directory: Path) -> str:
    """Return the Markdown of the Metrics section, without its heading."""
    scorer_states = _read_scorer_states(model_directory)
    sections = [
        _format_target(target, record, [state for state in scorer_states if state["target"] == target])
        for target, record in _read_evaluation_records(model_directory).items()
    ]
    return "\n".join(sections) or _NOT_EVALUATED_TEXT


def write_card_text(model_directory: Path, text: str) -> None:
    """Replace the card atomically."""
    with atomic_write(model_directory / CARD_FILE) as temporary_path:
        temporary_path.write_text(text, "utf-8")


def format_yaml_block(content: Any) -> str:
    """Format `content` as YAML in an indented code block, which user-supplied names cannot escape."""
    return indent(yaml.safe_dump(content, sort_keys=False, allow_unicode=True, width=_LINE_WIDTH), _CODE_INDENT)


def _format_target(target: str, record: EvaluationRecord, scorer_states: list[dict[str, Any]]) -> str:
    """List each scorer with its own metrics. Include the verdict only if its model is saved, or no scorer is yet."""
    summary: dict[str, Any] = {"target": target}
    if scorer_states:
        summary["scorers"] = [_summarize_scorer(record, state) for state in scorer_states]
        is_verdict_current = any(
            record.applies_to(state) and state["method"] == record.selected_method for state in scorer_states
        )
    else:
        summary["scorers"] = _NO_SCORER_TEXT
        summary["method"] = record.selected_method
        summary["metrics"] = record.round_metrics(record.selected_method)
        is_verdict_current = True
    verdict = record.verdict if is_verdict_current else []
    paragraphs = [indent(fill(line, _LINE_WIDTH, break_on_hyphens=False), _CODE_INDENT) for line in verdict]
    return "\n\n".join([*paragraphs, format_yaml_block(summary)])


def _summarize_scorer(record: EvaluationRecord, scorer_state: Mapping[str, Any]) -> dict[str, Any]:
    method = scorer_state["method"]
    metrics = record.round_metrics(method) if record.applies_to(scorer_state) else _UNEVALUATED_SCORER_TEXT
    return {"fingerprint": scorer_state["fingerprint"], "method": method, "metrics": metrics}


def _read_scorer_states(model_directory: Path) -> list[dict[str, Any]]:
    """Return the content of each saved scorer.json. Directories that start with a dot are incomplete writes."""
    paths = sorted(model_directory.glob(f"{SCORERS_DIRECTORY}/[!.]*/{SCORER_FORMAT.metadata_filename}"))
    return [migrate_scorer_metadata(state, state["format"]) for state in map(read_json, paths)]


def _read_evaluation_records(model_directory: Path) -> dict[str, EvaluationRecord]:
    path = model_directory / _EVALUATION_FILE
    if not path.exists():
        return {}
    return {
        target: EvaluationRecord.from_state(migrate_evaluation_record(state))
        for target, state in read_json(path).items()
    }
