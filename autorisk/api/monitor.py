"""`autorisk monitor`: test new data for drift, and back-test a saved scorer on it."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from autorisk.api.run import RunLike, load
from autorisk.config import ConfigLike
from autorisk.data.dataset import DataSelection
from autorisk.downstream.scorer_lifecycle import ensure_explainers, load_or_fit_scorer
from autorisk.errors import InputError
from autorisk.estimators.ensembles import BEST
from autorisk.monitoring.monitor import monitor_events, monitor_scorer
from autorisk.monitoring.results import MonitoringResult
from autorisk.scoring.repository import ScorerRepository, get_target_names
from autorisk.utils.object_storage import get_filesystem, is_storage_url, upload_path
from autorisk.utils.temporary_directory import create_temporary_directory
lazy from autorisk.reporting.monitoring_report import write_monitoring_report


def monitor(
    run: RunLike,
    out: str | os.PathLike[str] | None = None,
    config: ConfigLike | None = None,
    *,
    sources: Mapping[str, Any] | None = None,
    samples: Any = None,
    target: str | None = None,
    method: str = BEST,
) -> MonitoringResult:
    """Compare the inputs, scores and matured labels of each month with training. A saved scorer is never refitted.

    `config`, `sources`, `samples`, `target` and `method` are as for `Run.score`. If the run has no target, only the
    events are tested.

    Args:
        run: A run directory, a model directory or a loaded `Run`.
        out: The directory in which to write monitor.html and monitor.json, or an s3:// or gs:// prefix. By default
            nothing is written.
    """
    run = load(run)
    if out is not None and Path(out).is_file():
        raise InputError(f"{out}: is a file; pass a directory as --out")
    if "://" in str(out):
        get_filesystem(str(out))  # Rejects an unsupported URL before any work is done.
    selection = DataSelection(config, sources, samples)
    if target or get_target_names(run):
        repository = ScorerRepository(run, target, method)
        scorer = load_or_fit_scorer(repository)
        ensure_explainers(repository, scorer)
        with run.open_dataset(selection) as dataset:
            result = monitor_scorer(repository, scorer, dataset)
    else:
        with run.open_dataset(selection) as dataset:
            result = monitor_events(run, dataset)
    if is_storage_url(out):
        with create_temporary_directory() as directory:
            write_monitoring_report(result, directory)
            for path in directory.glob("monitor.*"):  # One by one, so that other objects under the prefix remain.
                upload_path(path, f"{str(out).rstrip('/')}/{path.name}")
    elif out is not None:
        write_monitoring_report(result, Path(out))
    return result
