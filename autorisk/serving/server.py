"""Run the application on uvicorn."""

import logging
import socket
from functools import partial
from typing import Any

import uvicorn

from autorisk.serving.app import create_app
from autorisk.serving.audit_log import AuditLog
from autorisk.serving.connections import LimitedConnection, get_max_connections
from autorisk.serving.intake import RequestIntake
from autorisk.serving.metrics import ServerMetrics
from autorisk.serving.workers import WorkerPool

_SHUTDOWN_TIMEOUT_SECONDS = 10  # for requests that are still open when a signal arrives

logger = logging.getLogger(__name__)


def create_server(
    pool: WorkerPool,
    *,
    host: str,
    token: str | None,
    audit_log: AuditLog | None,
    max_body_bytes: int,
    max_buffered_bytes: int,
) -> uvicorn.Server:
    """Create a server that stops if a worker dies. `create_app` and `RequestIntake` describe the arguments."""

    def stop_server() -> None:
        server.should_exit = True

    app = create_app(
        RequestIntake(pool, max_body_bytes, max_buffered_bytes),
        pool.description,
        ServerMetrics(lambda: pool.queue_length),
        lifespan=lambda _: pool.run(on_failure=stop_server),
        audit_log=audit_log,
        token=token,
        allowed_hosts=[host, "localhost", "127.0.0.1", "::1"],
    )
    max_connections = get_max_connections()
    protocol: Any = partial(LimitedConnection, open_connections={}, max_connections=max_connections)
    config = uvicorn.Config(
        app,
        http=protocol,
        ws="none",
        lifespan="on",
        # asyncio accepts a whole backlog in each iteration, and an eviction frees its descriptor 3 iterations later.
        backlog=max_connections // 5,
        log_level="error",  # a warning for each malformed request would let clients fill the log
        access_log=False,
        timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT_SECONDS,
    )
    server = uvicorn.Server(config)
    return server


def run_server(server: uvicorn.Server, host: str, port: int) -> None:
    """Listen on `host` and `port` until SIGINT or SIGTERM, or until `server` stops itself."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with socket.create_server((host, port), family=family) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # avoids a 40 ms delayed ACK per response
        logger.info("Serving on http://%s:%d, with its documentation at /docs", host, listener.getsockname()[1])
        server.run([listener])
