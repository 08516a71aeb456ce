"""Write card.md in the model directory: training data, settings, metrics, limitations and library versions."""

import platform
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

from autorisk.artifacts.model_directory import load_table_config
from autorisk.clock import format_timestamp
from autorisk.config import Config
from autorisk.data.event_store import DiskEventStore
from autorisk.downstream.card_metrics import (
    EvaluationRecord,
    format_metrics_section,
    format_yaml_block,
    save_evaluation_records,
    write_card_text,
)
from autorisk.utils.serialization import read_json
from autorisk.version import __version__
lazy from autorisk.evaluation.results import Evaluation

_LIBRARIES = ("torch", "lightning", "numpy", "pyarrow", "duckdb")
_LIMITATIONS = """\
- The model describes the population and period above. Run `autorisk monitor`, and follow the actions on its page.
- The network reads the latest {max_events:,} events before the observation date. Lookups, `static` sources and
  `features` have no timestamps, so they cannot be checked for leakage.
- Protected columns are never inputs, yet behaviour can be a proxy for them. The report shows how far.
- Intervals cover the sampling error of the test sample, not of training. Only accepted applicants have outcomes.
- Reasons describe the model, not causes. Weights learned from personal data carry no formal privacy guarantee.
"""


def describe_provenance(store: DiskEventStore) -> dict[str, Any]:
    """Return the `data` and `versions` entries of train.json: the training events and the library versions."""
    sources = {
        source.name: {
            "events": int(event_counts.sum()),
            "users": int((event_counts > 0).sum()),
            "from": format_timestamp(source.first_training_time),
            "until": format_timestamp(source.last_training_time),
        }
        for source, event_counts in zip(store.schema, store.training_event_counts.T, strict=True)
    }
    versions = {"autorisk": __version__, "python": platform.python_version()}
    versions |= {library: version(library) for library in _LIBRARIES}
    return {"data": {"sources": sources, "fingerprints": store.fingerprint}, "versions": versions}


def write_model_card(model_directory: Path, config: Config, training_summary: dict[str, Any]) -> None:
    """Write card.md for the saved model in `model_directory`. `training_summary` is the content of train.json."""
    lookup_paths = {"sources": {"__all__": {"join": {"path"}}}}
    settings = load_table_config(model_directory).model_dump(mode="json", exclude=lookup_paths, exclude_defaults=True)
    settings |= config.model_dump(mode="json", include={"split", "model", "tasks", "train"}, exclude_none=True)
    training_metrics = {
        key: value for key, value in training_summary.items() if key not in ("data", "versions", "curve")
    }
    sections = {
        "Training data": format_yaml_block(training_summary["data"]),
        "Training": format_yaml_block(training_metrics),
        "Metrics": format_metrics_section(model_directory),
        "Limits": _LIMITATIONS.format(max_events=config.model.max_events),
        "Config": format_yaml_block(settings),
        "Versions": format_yaml_block(training_summary["versions"]),
    }
    fingerprint = read_json(model_directory / "model.json")["fingerprint"]
    header = f"# Model card\n\nAn autorisk model with fingerprint `{fingerprint}`.\n"
    text = "\n".join([header, *(f"## {title}\n\n{body}" for title, body in sections.items())])
    write_card_text(model_directory, text)


def record_evaluation(
    model_directory: Path, evaluation: Evaluation, training_digests: Mapping[str, Mapping[str, Any]]
) -> None:
    """Store the verdicts and metrics in the model directory, and update the card. Other targets' records remain.

    Args:
        model_directory: The directory of the evaluated model.
        evaluation: The results.
        training_digests: For each target name, the result of `compute_training_digests`. The card attributes the
            metrics only to a scorer with the same digests.
    """
    protocol = f"{evaluation.protocol} The data is synthetic." if evaluation.is_synthetic else evaluation.protocol
    records = {
        target.name: EvaluationRecord(
            training_digests=training_digests[target.name],
            selected_method=target.predictions.selected_method,
            verdict=[target.verdict, *target.detail_lines, protocol, *target.notes],
            metrics={result.method: result.metrics for result in target.methods},
        )
        for target in evaluation.targets
    }
    save_evaluation_records(model_directory, records)
