"""The limits of a real server on loopback, whose service blocks until a test releases it."""

import http.client
import socket
import threading
import time
from contextlib import ExitStack
from http import HTTPStatus

import pytest
from opentelemetry import trace

from autorisk.serving import connections, intake
from autorisk.serving.audit_log import AuditLog
from autorisk.serving.server import create_server
from autorisk.serving.service import JobResult, ServiceDescription
from autorisk.serving.workers import WorkerPool

pytestmark = pytest.mark.integration

TIMEOUT_SECONDS = 30


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


class BlockingServer:
    """A server with a queue of 2 and bodies of up to 100 bytes, 250 in all. Its service, itself, echoes bodies."""

    description = ServiceDescription("fingerprint", {}, {})

    def __init__(self, stack, audit_log_path):
        self.bodies = []
        self.release = threading.Event()
        self.audit_log_path = audit_log_path
        self.pool = WorkerPool(lambda: self, 1, 2)
        self._stack = stack
        limits = {"max_body_bytes": 100, "max_buffered_bytes": 250}
        server = create_server(self.pool, host="127.0.0.1", token=None, audit_log=AuditLog(audit_log_path), **limits)
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        self._address = listener.getsockname()
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        stack.callback(thread.join)
        stack.callback(setattr, server, "should_exit", True)
        stack.callback(self.release.set)
        wait_until(lambda: server.started)

    def process_jobs(self, jobs):
        self.bodies += [job.body for job in jobs]
        self.release.wait()
        return [JobResult(HTTPStatus.OK, bytes(job.body), [{"target": "bad", "flags": []}]) for job in jobs]

    def connect(self, data):
        client = self._stack.enter_context(socket.create_connection(self._address, TIMEOUT_SECONDS))
        client.sendall(data)
        return client

    def post(self, body, declared_length=None):
        headers = b"POST /score HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n"
        return self.connect(headers % (declared_length or len(body)) + body)

    def get(self, path):
        return read_response(self.connect(b"GET %s HTTP/1.1\r\nHost: localhost\r\n\r\n" % path.encode()))

    def occupy_worker(self, body=b"first"):
        client = self.post(body)
        wait_until(lambda: self.bodies)
        return client


def read_response(client):
    with http.client.HTTPResponse(client) as response:
        response.begin()
        return response.status, response.read()


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setattr(connections, "_MAX_CONNECTIONS", 20)
    with ExitStack() as stack:
        yield BlockingServer(stack, tmp_path / "audit.jsonl")


def test_full_queue_rejects_requests_and_answers_health(server):
    clients = [server.occupy_worker(), server.post(b"second"), server.post(b"third")]
    wait_until(lambda: server.pool.queue_length == 2)
    assert read_response(server.post(b"", declared_length=5))[0] == 503
    assert server.get("/health") == (200, b'{"status":"ok","ready":false,"fingerprint":"fingerprint"}')
    assert server.get("/ready")[0] == 503
    assert b"autorisk_queue_length 2.0" in server.get("/metrics")[1]
    server.release.set()
    assert list(map(read_response, clients)) == [(200, b"first"), (200, b"second"), (200, b"third")]
    assert server.get("/ready")[0] == 200


def test_buffered_bytes_limited_and_released(server):
    clients = [server.occupy_worker(b"a" * 100), server.post(b"b" * 100)]
    wait_until(lambda: server.pool.queue_length == 1)
    assert read_response(server.post(b"c" * 51))[0] == 503
    server.release.set()
    assert [read_response(client)[0] for client in clients] == [200, 200]
    assert read_response(server.post(b"c" * 100))[0] == 200


def test_abandoned_request_not_computed(server):
    first_client = server.occupy_worker()
    with server.post(b"abandoned"):
        wait_until(lambda: server.pool.queue_length == 1)
    wait_until(lambda: server.pool.queue_length == 0)
    server.release.set()
    assert read_response(first_client)[0] == read_response(server.post(b"last"))[0] == 200
    assert server.bodies == [b"first", b"last"]


def test_declared_length_rejected_before_body(server):
    assert read_response(server.post(b"", declared_length=101))[0] == 413


def test_stalled_body_times_out(server, monkeypatch):
    monkeypatch.setattr(intake, "_BODY_IDLE_TIMEOUT_SECONDS", 0.01)
    assert read_response(server.post(b"half", declared_length=8))[0] == 408


def test_header_timeout_applies_to_each_request_but_not_to_computation(server, monkeypatch):
    monkeypatch.setattr(connections, "HEADER_TIMEOUT_SECONDS", 0.5)
    client = server.occupy_worker()
    assert read_response(server.connect(b"POST /score HTTP/1.1\r\n"))[0] == 408
    server.release.set()
    assert read_response(client)[0] == 200
    client.sendall(b"POST /score HTTP/1.1\r\n")
    assert read_response(client)[0] == 408


def test_connection_limit_evicts_stalled_client(server):
    waiting_client = server.occupy_worker()
    oldest_stalled_client = server.connect(b"")
    for _ in range(18):
        assert server.get("/health")[0] == 200
    assert server.get("/health")[0] == 200
    assert read_response(oldest_stalled_client)[0] == 503
    server.release.set()
    assert read_response(waiting_client)[0] == 200


def test_score_is_withheld_if_audit_log_fails(server):
    server.release.set()
    server.audit_log_path.unlink()
    server.audit_log_path.mkdir()
    assert read_response(server.post(b"score"))[0] == 503


def test_requests_not_traced(server, monkeypatch):
    tracer_names = []

    class RecordingProvider(trace.TracerProvider):
        def get_tracer(self, name, *arguments, **options):
            tracer_names.append(name)
            return trace.NoOpTracer()

    monkeypatch.setattr(trace, "get_tracer_provider", RecordingProvider)
    assert server.get("/health")[0] == 200
    assert tracer_names == []
