"""What a worker computes: request bodies in, response bodies out. It needs no HTTP library."""

import logging
import re
import traceback
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from http import HTTPStatus
from typing import Any, NamedTuple

from pydantic_core import from_json, to_json

from autorisk.artifacts.model_artifacts import ModelArtifacts
from autorisk.errors import InputError, suggest_name
from autorisk.scoring.repository import get_single_target
from autorisk.scoring.results import ResultBuilder
from autorisk.serving.handler import Applicant, RequestHandler
from autorisk.serving.openapi import build_component_schemas
from autorisk.serving.request import MAX_BATCH_SIZE, MAX_QUOTED_LENGTH, BatchRequest, ScoringRequest

logger = logging.getLogger(__name__)


class Route(StrEnum):
    """The routes that a worker computes."""

    EMBED = "/embed"
    SCORE = "/score"
    SCORE_BATCH = "/score/batch"


class Job(NamedTuple):
    """One HTTP request. `query_parameters` are defaults for the keys of each `ScoringRequest` in `body`."""

    route: Route
    body: bytes | bytearray
    query_parameters: dict[str, str]


class JobResult(NamedTuple):
    """The response to a `Job`, and a record of each score in it. The records hold no event or feature value."""

    status: HTTPStatus
    body: bytes
    decisions: list[dict[str, Any]]


class ServiceDescription(NamedTuple):
    """The fingerprints of the model and of each target's scorer, and the OpenAPI schemas of the bodies by name."""

    fingerprint: str
    scorer_fingerprints: dict[str, str]
    schemas: dict[str, Any]


class _StatusError(Exception):
    """An error whose HTTP status is not the 422 of an `InputError`."""

    def __init__(self, status: HTTPStatus, detail: str) -> None:
        super().__init__(detail)
        self.status = status


@dataclass
class _Item:
    """One `ScoringRequest` of a job. `applicant` is None if it is invalid, and `builder` if it is not to be scored."""

    id: str | int | None = None
    builder: ResultBuilder | None = None
    applicant: Applicant | None = None
    status: HTTPStatus = HTTPStatus.OK
    result: dict[str, Any] = field(default_factory=dict)

    def set_error(self, error: Exception) -> None:
        """Make `error` the result. An unexpected one is logged without its message, which may quote an event."""
        if isinstance(error, _StatusError):
            self.status = error.status
            detail = str(error)
        elif isinstance(error, InputError):
            self.status = HTTPStatus.UNPROCESSABLE_CONTENT
            detail = _translate_config_key(str(error))
        else:
            logger.error("%s\n%s", type(error).__name__, "".join(traceback.format_tb(error.__traceback__)))
            self.status = HTTPStatus.INTERNAL_SERVER_ERROR
            detail = "internal error; see the server's log"
        self.result = {"status": self.status.value, "detail": detail}

    def to_response(self) -> dict[str, Any]:
        """Return the result, with the request's id if it has one."""
        return self.result if self.id is None else {"id": self.id} | self.result


class ScoringService:
    """Computes the responses of one model.

    Args:
        artifacts: The model.
        builders: The result builder of each target, or None for a target without a scorer.
        allow_drift: Score a request even if a feature is on a different scale than in training.
        max_events: A job with more events gets status 413.
    """

    def __init__(
        self,
        artifacts: ModelArtifacts,
        builders: Mapping[str, ResultBuilder | None],
        allow_drift: bool,
        max_events: int,
    ) -> None:
        self._handler = RequestHandler(artifacts, allow_drift)
        self._builders = builders
        self._max_events = max_events
        scored_builders = {target: builder for target, builder in builders.items() if builder}
        self._handler.warm_up(scored_builders.values())
        self.description = ServiceDescription(
            artifacts.fingerprint,
            {target: builder.scorer.metadata.fingerprint for target, builder in scored_builders.items()},
            build_component_schemas(self._handler.dataset_builder, scored_builders, len(builders) > 1),
        )

    def process_jobs(self, jobs: list[Job]) -> list[JobResult]:
        """Return the result of each job. All their applicants share one computation, but none affects another."""
        parsed_jobs: list[_Item | list[_Item]] = []
        groups: defaultdict[tuple[ResultBuilder | None, bool], list[_Item]] = defaultdict(list)
        for job in jobs:
            try:
                items = self._parse_job(job)
            except Exception as error:
                failed_item = _Item()
                failed_item.set_error(error)
                parsed_jobs.append(failed_item)
                continue
            parsed_jobs.append(items if job.route is Route.SCORE_BATCH else items[0])
            for item in items:
                if item.applicant:
                    groups[item.builder, item.applicant.events.cutoff_time is None].append(item)
        for items in groups.values():
            self._compute_results(items)
        return [_build_job_result(parsed_job) for parsed_job in parsed_jobs]

    def _parse_job(self, job: Job) -> list[_Item]:
        try:
            content = from_json(job.body, cache_strings="keys")
        except ValueError as error:
            raise _StatusError(HTTPStatus.BAD_REQUEST, f"body: is not JSON ({error})") from None
        contents = BatchRequest.parse(content).requests if job.route is Route.SCORE_BATCH else [content]
        if len(contents) > MAX_BATCH_SIZE:
            detail = f"requests: found {len(contents):,}; send at most {MAX_BATCH_SIZE:,}"
            raise _StatusError(HTTPStatus.CONTENT_TOO_LARGE, detail)

        items = []
        event_count = 0
        for content in contents:
            item = _Item()
            items.append(item)
            row_count = 0
            try:
                if isinstance(content, dict):
                    content = job.query_parameters | content
                    item.id = content.get("id") if type(content.get("id")) in (str, int) else None
                request = ScoringRequest.parse(content)
                item.builder = None if job.route is Route.EMBED else self._get_builder(request.target)
                row_count = sum(map(len, request.events.values()))
                if event_count + row_count <= self._max_events:
                    item.applicant = self._handler.parse_request(request, item.builder)
                    row_count = max(row_count, item.applicant.events.row_count)  # with the items of list columns
            except Exception as error:
                item.set_error(error)
            event_count += row_count
            if event_count > self._max_events:
                detail = f"events: exceed {self._max_events:,} in one request; send fewer, or raise --max-events"
                raise _StatusError(HTTPStatus.CONTENT_TOO_LARGE, detail)
        return items

    def _get_builder(self, target: str | None) -> ResultBuilder:
        target = target or get_single_target(list(self._builders))
        if target not in self._builders:
            target = target[:MAX_QUOTED_LENGTH]
            raise InputError(f"target: the server has no {target!r}; {suggest_name(target, self._builders)}")
        builder = self._builders[target]
        if builder is None:
            raise _StatusError(HTTPStatus.CONFLICT, f"target: {target!r} has no scorer; see the server's log")
        return builder

    def _compute_results(self, items: list[_Item]) -> None:
        """Set the result of valid items with one builder. On an error, bisect them until it is confined to its item."""
        applicants = [item.applicant for item in items if item.applicant]
        try:
            results = self._handler.compute_results(applicants, items[0].builder)
        except Exception as error:
            if len(items) == 1:
                items[0].set_error(error)
            else:
                self._compute_results(items[: len(items) // 2])
                self._compute_results(items[len(items) // 2 :])
            return
        for item, result in zip(items, results, strict=True):
            item.result = result


def _build_job_result(parsed_job: _Item | list[_Item]) -> JobResult:
    if isinstance(parsed_job, list):
        items = parsed_job
        status = HTTPStatus.OK
        content: dict[str, Any] = {"results": [item.to_response() for item in items]}
    else:
        items = [parsed_job]
        status = parsed_job.status
        content = parsed_job.to_response()
    decisions = [_build_decision(item, item.builder) for item in items if item.builder and item.status.is_success]
    return JobResult(status, to_json(content), decisions)


def _build_decision(item: _Item, builder: ResultBuilder) -> dict[str, Any]:
    """Return the record of a score. It lists the keys to keep, because the text of a reason quotes input values."""
    keys = [
        *builder.provenance,
        *(key for key in item.result if key.startswith(("probability", "prediction", "points"))),
    ]
    return {
        "id": item.id,
        "target": builder.scorer.metadata.target,
        **{key: item.result[key] for key in keys},
        "reason_codes": [reason["code"] for reason in item.result.get("reasons", ())],
        "flags": item.result["flags"],
    }


def _translate_config_key(message: str) -> str:
    """Replace the config key at the start of an error message with the corresponding key of the request."""
    message = re.sub(r"^sources\.", "events.", message)
    return re.sub(r"^samples:", "features:", message)
