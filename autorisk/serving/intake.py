"""Admission of requests to the queue, within limits on time and memory."""

import asyncio
from http import HTTPStatus
from typing import Any

from fastapi import HTTPException, Request
from starlette.requests import ClientDisconnect

from autorisk.serving.connections import CONNECTION_STATE_KEY
from autorisk.serving.service import Job, JobResult, Route
from autorisk.serving.workers import WorkerPool

CLIENT_CLOSED_REQUEST = 499  # nginx's status for an abandoned request, which only the metrics show
_BODY_IDLE_TIMEOUT_SECONDS = 8
_BODY_TIMEOUT_SECONDS = 60


class RequestIntake:
    """Reads request bodies and submits them to `pool`.

    Args:
        pool: The workers.
        max_body_bytes: A larger body gets status 413.
        max_buffered_bytes: The limit on all bodies that are being read, queued or computed. Above it, a request gets
            status 503.
    """

    def __init__(self, pool: WorkerPool, max_body_bytes: int, max_buffered_bytes: int) -> None:
        self._pool = pool
        self._max_body_bytes = max_body_bytes
        self._max_buffered_bytes = max_buffered_bytes
        self._buffered_bytes = 0

    @property
    def is_ready(self) -> bool:
        """Whether a request of any permitted size would be accepted."""
        return self._has_capacity(self._max_body_bytes)

    async def process_request(self, request: Request, route: Route) -> JobResult:
        """Return the workers' result for `request`. Raises `HTTPException` if it is rejected or abandoned."""
        declared_byte_count = int(request.headers.get("content-length", 0))
        self._check_limits(declared_byte_count, declared_byte_count)
        body = bytearray()
        try:
            await self._read_body(request, body)
            self._check_limits(len(body), 0)
            return await self._wait_for_result(request, Job(route, body, dict(request.query_params)))
        except ClientDisconnect:
            raise HTTPException(CLIENT_CLOSED_REQUEST, "the client has disconnected") from None
        finally:
            self._buffered_bytes -= len(body)

    def _has_capacity(self, byte_count: int) -> bool:
        has_memory = self._buffered_bytes + byte_count <= self._max_buffered_bytes
        return has_memory and not self._pool.is_full and not self._pool.has_failed

    def _check_limits(self, body_byte_count: int, additional_byte_count: int) -> None:
        if body_byte_count > self._max_body_bytes:
            detail = f"body: exceeds {self._max_body_bytes / 2**20:g} MB; send fewer events, or raise --max-body-mb"
            raise HTTPException(HTTPStatus.CONTENT_TOO_LARGE, detail)
        if not self._has_capacity(additional_byte_count):
            raise _create_unavailable_error("the server is at capacity")

    async def _read_body(self, request: Request, body: bytearray) -> None:
        """Append the request's body to `body`, and count it in `_buffered_bytes`."""
        loop = asyncio.get_running_loop()
        deadline = loop.time() + _BODY_TIMEOUT_SECONDS
        try:
            async with asyncio.timeout(_BODY_IDLE_TIMEOUT_SECONDS) as timeout:
                async for chunk in request.stream():
                    self._check_limits(len(body) + len(chunk), len(chunk))
                    body += chunk
                    self._buffered_bytes += len(chunk)
                    timeout.reschedule(min(deadline, loop.time() + _BODY_IDLE_TIMEOUT_SECONDS))
        except TimeoutError:
            detail = f"body: stalled for {_BODY_IDLE_TIMEOUT_SECONDS} s, or took over {_BODY_TIMEOUT_SECONDS} s"
            raise HTTPException(HTTPStatus.REQUEST_TIMEOUT, detail, {"Connection": "close"}) from None

    async def _wait_for_result(self, request: Request, job: Job) -> JobResult:
        connection = request.scope["state"][CONNECTION_STATE_KEY]
        connection.is_waiting = True
        result = self._pool.submit(job)
        disconnection = asyncio.ensure_future(request.receive())  # after the body, the only message is a disconnect
        try:
            futures: list[asyncio.Future[Any]] = [result, disconnection]
            await asyncio.wait(futures, return_when=asyncio.FIRST_COMPLETED)
            if not result.done():
                raise ClientDisconnect
            if result.cancelled():
                raise _create_unavailable_error("a worker has failed")
            return result.result()
        finally:
            connection.is_waiting = False
            disconnection.cancel()
            self._pool.cancel(result)


def _create_unavailable_error(cause: str) -> HTTPException:
    return HTTPException(HTTPStatus.SERVICE_UNAVAILABLE, f"{cause}; retry later", {"Retry-After": "1"})
