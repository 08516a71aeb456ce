"""The HTTP routes and their authentication."""

import logging
import re
import secrets
import time
from collections.abc import Callable, Collection
from contextlib import AbstractAsyncContextManager
from http import HTTPStatus
from typing import Annotated, Any

from fastapi import Depends, FastAPI, HTTPException, Request, Response
from fastapi.responses import PlainTextResponse
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from pydantic import BaseModel, Field
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from autorisk.serving.audit_log import AuditLog
from autorisk.serving.connections import CONNECTION_STATE_KEY
from autorisk.serving.intake import RequestIntake
from autorisk.serving.metrics import ServerMetrics
from autorisk.serving.openapi import build_reference
from autorisk.serving.service import Route, ServiceDescription
from autorisk.version import __version__

_BearerCredentials = Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))]
_AUTHORIZATION_ERRORS = {401: "The bearer token is wrong.", 403: "`Host` is not a loopback address."}
_REQUEST_ERRORS = _AUTHORIZATION_ERRORS | {
    400: "The body is not JSON.",
    408: "The request was sent too slowly.",
    409: "The target has no scorer.",
    413: "The request is over a size limit.",
    422: "A field, row or value is invalid.",
    503: "The server is at capacity. Retry after `Retry-After` seconds.",
}

logger = logging.getLogger(__name__)


class Health(BaseModel):
    """The state of the server."""

    status: str = "ok"
    ready: bool = Field(description="False while requests may be rejected with status 503.")
    fingerprint: str = Field(description="Identifies the model.")


def create_app(
    intake: RequestIntake,
    description: ServiceDescription,
    metrics: ServerMetrics,
    *,
    lifespan: Callable[[FastAPI], AbstractAsyncContextManager[None]],
    audit_log: AuditLog | None,
    token: str | None,
    allowed_hosts: Collection[str],
) -> ASGIApp:
    """Create the ASGI application.

    Args:
        intake: Passes requests to the workers.
        description: What the workers serve.
        metrics: Records every request and score.
        lifespan: Runs the workers while the application is served.
        audit_log: Receives each score before the client does.
        token: The required bearer token, if any.
        allowed_hosts: The accepted values of the Host header when there is no token.
    """
    app = FastAPI(
        title="autorisk",
        version=__version__,
        redoc_url=None,
        lifespan=lifespan,
        # With a global OpenTelemetry provider, FastAPI would export query strings and exception messages.
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )

    async def authorize(request: Request, bearer: _BearerCredentials) -> None:
        if token:
            if not (bearer and secrets.compare_digest(bearer.credentials.encode(), token.encode())):
                detail = "Authorization: send `Bearer` and the token"
                raise HTTPException(HTTPStatus.UNAUTHORIZED, detail, {"WWW-Authenticate": "Bearer"})
            return
        # Prevents DNS rebinding, in which a web page resolves its own host name to the loopback address.
        host = re.sub(r":\d+$", "", request.headers.get("host", "")).strip("[]")
        if host not in allowed_hosts:
            raise HTTPException(HTTPStatus.FORBIDDEN, "Host: without a token, only the loopback address is accepted")

    async def respond(request: Request, route: Route) -> Response:
        result = await intake.process_request(request, route)
        if audit_log and result.decisions:
            try:
                audit_log.append(result.decisions)
            except OSError as error:
                logger.error("error: the audit log cannot be written: %s", error)
                raise HTTPException(HTTPStatus.SERVICE_UNAVAILABLE, "the audit log cannot be written") from None
        for decision in result.decisions:
            metrics.record_decision(decision)
        return Response(result.body, result.status, media_type="application/json")

    def build_route_options(schema_prefix: str) -> dict[str, Any]:
        responses = {200: {"content": _build_content(f"{schema_prefix}Response")}} | _describe_errors(_REQUEST_ERRORS)
        request_body = {"required": True, "content": _build_content(f"{schema_prefix}Request")}
        return {
            "dependencies": [Depends(authorize)],
            "responses": responses,
            "openapi_extra": {"requestBody": request_body},
        }

    @app.post(Route.SCORE, **build_route_options("Score"))
    async def score(request: Request) -> Response:
        """Score one applicant."""
        return await respond(request, Route.SCORE)

    @app.post(Route.SCORE_BATCH, **build_route_options("ScoreBatch"))
    async def score_batch(request: Request) -> Response:
        """Score several applicants. The results are in order, and that of an invalid request is its error."""
        return await respond(request, Route.SCORE_BATCH)

    @app.post(Route.EMBED, **build_route_options("Embed"))
    async def embed(request: Request) -> Response:
        """Compute the embedding of one applicant."""
        return await respond(request, Route.EMBED)

    @app.get("/health")
    async def get_health() -> Health:
        """Liveness: the status is 200 even if the server is at capacity."""
        return Health(ready=intake.is_ready, fingerprint=description.fingerprint)

    @app.get("/ready", responses={503: {"model": Health}})
    async def get_readiness(response: Response) -> Health:
        """Readiness: the body of `/health`, with status 503 unless `ready` is true."""
        response.status_code = HTTPStatus.OK if intake.is_ready else HTTPStatus.SERVICE_UNAVAILABLE
        return await get_health()

    @app.get(
        "/metrics",
        dependencies=[Depends(authorize)],
        response_class=PlainTextResponse,
        responses=_describe_errors(_AUTHORIZATION_ERRORS),
    )
    async def get_metrics() -> Response:
        """Return the Prometheus metrics of all workers."""
        return Response(metrics.render(), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    document = app.openapi()  # FastAPI serves this same object
    document["components"]["schemas"] |= description.schemas
    return _track_requests(app, metrics, document["paths"])


def _track_requests(app: ASGIApp, metrics: ServerMetrics, known_paths: Collection[str]) -> ASGIApp:
    """Wrap `app` so that each request is counted, and suspends the header timer of its connection."""

    async def call_app(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await app(scope, receive, send)
        start_time = time.perf_counter()
        connection = scope["state"][CONNECTION_STATE_KEY]
        connection.cancel_header_timer()

        async def send_and_record(message: Message) -> None:
            if message["type"] == "http.response.start":
                route = scope["path"] if scope["path"] in known_paths else "other"
                metrics.record_request(route, int(message["status"]), time.perf_counter() - start_time)
                connection.start_header_timer()
            await send(message)

        await app(scope, receive, send_and_record)

    return call_app


def _build_content(schema_name: str) -> dict[str, Any]:
    return {"application/json": {"schema": build_reference(schema_name)}}


def _describe_errors(description_by_status: dict[int, str]) -> dict[int | str, dict[str, Any]]:
    return {
        status: {"description": description, "content": _build_content("Error")}
        for status, description in description_by_status.items()
    }
