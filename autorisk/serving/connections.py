"""The header timeout and the connection limit, neither of which uvicorn enforces on a client that sends nothing."""

import asyncio
import json
import resource
from http import HTTPStatus
from typing import Any, cast

from uvicorn.protocols.http.h11_impl import H11Protocol

HEADER_TIMEOUT_SECONDS = 10
CONNECTION_STATE_KEY = "connection"  # the key of the `LimitedConnection` in each request's ASGI `state`
_MAX_CONNECTIONS = 1024


def get_max_connections() -> int:
    """Return the connection limit. It leaves half of the file descriptors to files and to the listener's backlog."""
    soft_limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return _MAX_CONNECTIONS if soft_limit == resource.RLIM_INFINITY else min(_MAX_CONNECTIONS, soft_limit // 2)


class LimitedConnection(H11Protocol):
    """An HTTP connection that is closed if its headers are late, or if a new connection exceeds the limit.

    At the limit, the least recently active connection is evicted. Refusing the new one instead would let stalled
    clients block health checks.

    Attributes:
        is_waiting: Whether a complete request is queued or being computed. Such a connection is never evicted.
    """

    def __init__(
        self,
        *,
        open_connections: dict[LimitedConnection, None],
        max_connections: int,
        app_state: dict[str, Any],
        **uvicorn_arguments: Any,
    ) -> None:
        """Create a connection. `open_connections` is the server's ordered set of them, least recently active first."""
        super().__init__(app_state=app_state | {CONNECTION_STATE_KEY: self}, **uvicorn_arguments)
        self.is_waiting = False
        self._open_connections = open_connections
        self._max_connections = max_connections
        self._header_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(cast(asyncio.Transport, transport))
        self._open_connections[self] = None
        self.start_header_timer()
        if len(self._open_connections) > self._max_connections:
            evicted = next(connection for connection in self._open_connections if not connection.is_waiting)
            evicted.reject(HTTPStatus.SERVICE_UNAVAILABLE, f"connections: exceed {self._max_connections}; retry")

    def data_received(self, data: bytes) -> None:
        self._open_connections[self] = self._open_connections.pop(self, None)
        super().data_received(data)

    def connection_lost(self, exc: Exception | None) -> None:
        self._open_connections.pop(self, None)
        self.cancel_header_timer()
        super().connection_lost(exc)

    def start_header_timer(self) -> None:
        """Start the time within which the next request's headers must be complete."""
        self.cancel_header_timer()
        detail = f"headers: were not complete after {HEADER_TIMEOUT_SECONDS} s"
        if self in self._open_connections:
            self._header_timer = asyncio.get_running_loop().call_later(
                HEADER_TIMEOUT_SECONDS, self.reject, HTTPStatus.REQUEST_TIMEOUT, detail
            )

    def cancel_header_timer(self) -> None:
        """Cancel the timer of `start_header_timer`."""
        if self._header_timer:
            self._header_timer.cancel()
            self._header_timer = None

    def reject(self, status: HTTPStatus, detail: str) -> None:
        """Send an error response, and close the connection without waiting for the client to read it."""
        self._open_connections.pop(self, None)
        if not self.transport.is_closing():
            body = json.dumps({"detail": detail})
            headers = f"content-type: application/json\r\ncontent-length: {len(body)}\r\nconnection: close"
            self.transport.write(f"HTTP/1.1 {status.value} {status.phrase}\r\n{headers}\r\n\r\n{body}".encode())
        self.transport.abort()
