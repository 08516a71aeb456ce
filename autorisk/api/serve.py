"""`autorisk serve`: load a model and its scorers, and serve them over HTTP."""

import ipaddress
import logging
import os
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from autorisk.api.run import Run, RunLike, load
from autorisk.downstream.scorer_lifecycle import ensure_explainers, load_or_fit_scorer
from autorisk.errors import InputError
from autorisk.estimators.ensembles import BEST
from autorisk.scoring.explain.wording import WordingLike, load_wording
from autorisk.scoring.repository import NoScorerError, get_target_names
from autorisk.scoring.results import ResultBuilder, ScoreOptions
from autorisk.scoring.scorecard import Scorecard
from autorisk.scoring.scorer import Scorer
from autorisk.serving.audit_log import AuditLog
from autorisk.serving.service import ScoringService
from autorisk.serving.workers import WorkerPool
from autorisk.utils.environment import use_environment_default
lazy from autorisk.serving.server import create_server, run_server  # need the `serve` extra

_MIN_TOKEN_LENGTH = 16
_MAX_BODY_MB = 1024
_MIN_BUFFERED_BYTES = 64 * 2**20  # of request bodies, for each worker

logger = logging.getLogger(__name__)


def serve(
    run: RunLike,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    token: str | None = None,
    target: str | None = None,
    method: str = BEST,
    scorecard: Scorecard | None = None,
    max_body_mb: float = 16,
    wording: WordingLike = None,
    allow_drift: bool = False,
    workers: int = 1,
    audit_log: str | os.PathLike[str] | None = None,
    max_events: int = 500_000,
    max_queue: int = 32,
) -> None:
    """Serve scores and embeddings over HTTP until SIGINT or SIGTERM.

    `method`, `scorecard` and `wording` are as for `Run.score`.

    Args:
        run: A run directory, a model directory or a loaded `Run`.
        host: The address to bind. Any address other than loopback requires a token.
        port: The port to bind, or 0 for any free port.
        token: The bearer token that requests must send, by default the value of AUTORISK_TOKEN.
        target: Serve only this target. By default all are served, and a request selects one.
        max_body_mb: Size limit of a request body, in MiB.
        allow_drift: Score a request even if a feature is on a different scale than in training.
        workers: The number of processes that compute responses. Above 1, a calling script needs a `__main__` guard.
        audit_log: A file to which one JSON line is appended for each score.
        max_events: The limit on the events of one request, or of all the requests of one batch.
        max_queue: The number of requests that may wait, for each worker. Further ones get status 503.
    """
    token = token or os.environ.get("AUTORISK_TOKEN")
    _validate_server_options(host, port, token, max_body_mb)
    for name, value in {"workers": workers, "max_events": max_events, "max_queue": max_queue}.items():
        if value < 1:
            raise InputError(f"{name}: found {value}; expected 1 or more")
    # For a single request, the tokenizer's threads only contend with torch's.
    with use_environment_default("TOKENIZERS_PARALLELISM", "false"):
        opened_audit_log = AuditLog(audit_log) if audit_log else None
        run = load(run)
        options = ScoreOptions(target, method, 0, scorecard or Scorecard(), allow_drift, load_wording(wording))
        scorers = _load_or_fit_scorers(run, options)
        if workers == 1:
            load_service = partial(_create_service, run, scorers, options, max_events)
        else:
            has_scorer = {name: scorer is not None for name, scorer in scorers.items()}
            load_service = partial(_load_saved_service, run.path, has_scorer, options, max_events)
        max_body_bytes = int(max_body_mb * 2**20)
        with closing(WorkerPool(load_service, workers, workers * max_queue)) as pool:
            server = create_server(
                pool,
                host=host,
                token=token,
                audit_log=opened_audit_log,
                max_body_bytes=max_body_bytes,
                max_buffered_bytes=workers * max(_MIN_BUFFERED_BYTES, 2 * max_body_bytes),
            )
            run_server(server, host, port)
        if pool.has_failed:
            raise ChildProcessError("serve: a worker has died, possibly for lack of memory; start the server again")


def _validate_server_options(host: str, port: int, token: str | None, max_body_mb: float) -> None:
    if not token and not _is_loopback(host):
        raise InputError(f"host: {host!r} is not a loopback address, so it needs a bearer token; set AUTORISK_TOKEN")
    if token and len(token) < _MIN_TOKEN_LENGTH:
        raise InputError(f"token: is too short; use at least {_MIN_TOKEN_LENGTH} characters")
    if not 0 <= port < 2**16:
        raise InputError(f"port: found {port}; expected 0 to 65535")
    if not 0 < max_body_mb <= _MAX_BODY_MB:
        raise InputError(f"max_body_mb: found {max_body_mb:g}; expected a number above 0 and up to {_MAX_BODY_MB}")
    if not all(map(find_spec, ("fastapi", "uvicorn", "prometheus_client"))):
        raise InputError("serve: needs the `serve` extra; in a clone, run `pip install '.[serve]'`")


def _load_or_fit_scorers(run: Run, options: ScoreOptions) -> dict[str, Scorer | None]:
    """Load each target's scorer, after fitting and saving it if the run lacks it.

    A target that cannot have one maps to None, unless it or its method was requested explicitly. Any other error, such
    as a locked run, aborts the start-up: the server would report itself healthy and never return a score.
    """
    scorers: dict[str, Scorer | None] = {}
    for target in [options.target] if options.target else get_target_names(run):
        try:
            scorers[target] = load_or_fit_scorer(replace(options, target=target).get_repository(run))
        except NoScorerError as error:
            if options.target or options.method != BEST:
                raise
            logger.warning("warning: target %r will not be scored: %s", target, error)
            scorers[target] = None
    return scorers


def _load_saved_service(
    path: Path, has_scorer: dict[str, bool], options: ScoreOptions, max_events: int
) -> ScoringService:
    """Create the service of a worker process from the saved scorers of the targets in `has_scorer`."""
    run = load(path)
    scorers: dict[str, Scorer | None] = dict.fromkeys(has_scorer)
    for target in filter(has_scorer.get, has_scorer):
        scorers[target] = replace(options, target=target).get_repository(run).load()
        if scorers[target] is None:
            raise InputError(f"{path}: the scorer of {target!r} changed while the workers started; start them again")
    return _create_service(run, scorers, options, max_events)


def _create_service(
    run: Run, scorers: dict[str, Scorer | None], options: ScoreOptions, max_events: int
) -> ScoringService:
    builders = {
        target: _create_result_builder(run, scorer, replace(options, target=target)) if scorer else None
        for target, scorer in scorers.items()
    }
    return ScoringService(run, builders, options.allow_drift, max_events)


def _create_result_builder(run: Run, scorer: Scorer, options: ScoreOptions) -> ResultBuilder:
    with suppress(InputError):  # without its run's data, a scorer of format 2 still scores and rejects only reasons
        ensure_explainers(options.get_repository(run), scorer)
    builder = ResultBuilder(run, scorer, options)
    if scorer.explainer or options.wording:
        builder.get_reason_generator()  # also raises for invalid wording
    return builder


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
