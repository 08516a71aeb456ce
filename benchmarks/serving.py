"""Latency, throughput and overload behaviour of `autorisk serve` on loopback, beside an earlier release.

    python -m benchmarks.serving DIRECTORY --baseline CHECKOUT

The earlier release trains the models in DIRECTORY, unless they exist, so both servers compute the same scores.
"""

import argparse
import asyncio
import json
import os
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import autorisk
from benchmarks.tables import format_table

_METHOD = "everything"
_MODELS = {
    "one": ["transactions.yaml", "sources.transactions.fields.item=null"],
    "three": ["config.yaml"],
}
_AS_OF = "2025-02-01"
_BATCH_SIZE = 100
_MAX_OVERLOAD_CONNECTIONS = 400

type Connection = tuple[asyncio.StreamReader, asyncio.StreamWriter]


def start_command(checkout: Path, *arguments: object) -> subprocess.Popen[str]:
    """Start an `autorisk` command with the code of `checkout`."""
    command = [sys.executable, "-m", "autorisk", *map(str, arguments)]
    environment = os.environ | {"PYTHONPATH": str(checkout)}
    return subprocess.Popen(command, cwd=checkout, env=environment, stderr=subprocess.PIPE, text=True)


def train_models(directory: Path, checkout: Path) -> None:
    """Train the default models. Few steps change their weights, but not the work of a request."""
    commands: list[list[object]] = [["synth", directory / "lender", "--users", 300]]
    for name, (config, *overrides) in _MODELS.items():
        overrides += ["train.max_steps=3", "train.tune_minutes=0.02"]
        commands.append(["train", directory / "lender" / config, "--out", directory / name, *overrides])
        commands.append(["score", directory / name, "--method", _METHOD, "--out", directory / f"{name}.parquet"])
    for arguments in commands:
        process = start_command(checkout, *arguments)
        _, log = process.communicate()
        if process.returncode:
            raise RuntimeError(log)


@contextmanager
def start_server(checkout: Path, run: Path, *options: object) -> Iterator[subprocess.Popen[str]]:
    """Start a server on a free loopback port, without waiting for it."""
    with start_command(checkout, "serve", run, "--port", 0, "--method", _METHOD, *options) as process:
        try:
            yield process
        finally:
            process.terminate()


def wait_for_port(process: subprocess.Popen[str]) -> int:
    """Return the port of a server once it is ready."""
    assert process.stderr
    return next(int(match[1]) for line in process.stderr if (match := re.search(r"127\.0\.0\.1:(\d+)", line)))


def read_memory_mb(process_id: int) -> int:
    """Return the resident memory of a process and its descendants."""
    directory = Path("/proc", str(process_id))
    child_ids = (directory / "task" / str(process_id) / "children").read_text().split()
    page_count = int((directory / "statm").read_text().split()[1])
    return page_count * os.sysconf("SC_PAGE_SIZE") // 2**20 + sum(map(read_memory_mb, map(int, child_ids)))


def make_applicant(directory: Path, model: str, event_count: int) -> tuple[dict[str, pd.DataFrame], pd.DataFrame]:
    """Return one applicant's sources and sample. With three sources, a fifth of the events are SMS."""
    loan = pd.read_csv(directory / "lender" / "loans.csv")[:1].assign(applied_at=_AS_OF)

    def sample_rows(name: str, row_count: int) -> pd.DataFrame:
        rows = pd.read_parquet(directory / "lender" / f"{name}.parquet").sample(row_count, random_state=0)
        return rows.assign(account_id=loan.account_id[0]).reset_index(drop=True)

    if model == "one":
        return {"transactions": sample_rows("transactions", event_count)}, loan
    apps = sample_rows("apps", 1)
    sms = sample_rows("sms", event_count // 5)
    transactions = sample_rows("transactions", event_count - len(sms) - len(apps.app_name_encoded[0]))
    return {"transactions": transactions, "sms": sms, "applist": apps}, loan


def build_body(sources: dict[str, pd.DataFrame], loan: pd.DataFrame) -> dict[str, Any]:
    """Return the body of POST /score."""

    def to_records(frame: pd.DataFrame) -> list[dict[str, Any]]:
        return json.loads(frame.drop(columns="account_id").to_json(orient="records", date_format="iso"))

    events = {name: to_records(rows) for name, rows in sources.items()}
    return {"as_of": _AS_OF, "events": events, "features": to_records(loan)[0]}


def encode_request(route: str, body: dict[str, Any]) -> bytes:
    """Return a whole HTTP request. The client shares the cores with the server, so it uses no HTTP library."""
    content = json.dumps(body).encode()
    return f"POST {route} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(content)}\r\n\r\n".encode() + content


async def send_request(connection: Connection, request: bytes) -> tuple[int, Any, float]:
    """Return the status, the body and the latency in milliseconds."""
    reader, writer = connection
    start_time = time.perf_counter()
    writer.write(request)
    head = await reader.readuntil(b"\r\n\r\n")
    [length] = re.findall(rb"content-length: (\d+)", head)
    content = await reader.readexactly(int(length))
    return int(head.split()[1]), json.loads(content), 1000 * (time.perf_counter() - start_time)


async def send_requests(port: int, request: bytes, count: int) -> list[float]:
    """Send `request` `count` times in sequence, and return the latencies."""
    connection = await asyncio.open_connection("127.0.0.1", port)
    responses = [await send_request(connection, request) for _ in range(count)]
    connection[1].close()
    assert {status for status, _, _ in responses} == {200}, responses[0]
    return [latency for _, _, latency in responses]


async def measure_throughput(port: int, request: bytes, client_count: int, request_count: int) -> float:
    """Return the requests a second when each client sends `request_count` requests."""
    start_time = time.perf_counter()
    await asyncio.gather(*(send_requests(port, request, request_count) for _ in range(client_count)))
    return client_count * request_count / (time.perf_counter() - start_time)


async def measure_overload(port: int, process_id: int, request: bytes, rate: float, seconds: int) -> list[list[object]]:
    """Send `rate` requests a second whether or not they are answered, and return the rows of a table."""
    idle_connections = [await asyncio.open_connection("127.0.0.1", port)]
    _, expected, _ = await send_request(idle_connections[0], request)
    responses = []
    connection_slots = asyncio.Semaphore(_MAX_OVERLOAD_CONNECTIONS)

    async def send_one() -> None:
        async with connection_slots:
            connection = idle_connections.pop(0) if idle_connections else None
            if connection is None or connection[0].at_eof():
                connection = await asyncio.open_connection("127.0.0.1", port)
            responses.append(await send_request(connection, request))
            idle_connections.append(connection)

    request_count = int(rate * seconds)
    memory_mb = []
    start_time = time.perf_counter()
    async with asyncio.TaskGroup() as tasks:
        for index in range(1, request_count + 1):
            await asyncio.sleep(start_time + index / rate - time.perf_counter())
            tasks.create_task(send_one())
            if index % (request_count // 5) == 0:
                memory_mb.append(read_memory_mb(process_id))
    accepted = [(body["probability"], latency) for status, body, latency in responses if status == 200]
    probabilities, latencies = np.array(accepted).T
    return [
        [f"requests in {time.perf_counter() - start_time:.0f} s", len(responses)],
        ["accepted", len(accepted)],
        ["status 503", sum(status == 503 for status, _, _ in responses)],
        ["99th percentile of the accepted, ms", f"{np.percentile(latencies, 99):.0f}"],
        ["largest difference in probability", f"{np.abs(probabilities - expected['probability']).max():.0e}"],
        ["MB after each fifth", ", ".join(map(str, memory_mb))],
    ]


def format_latencies(latencies: list[float]) -> str:
    """Return the median and, in parentheses, the 99th percentile."""
    return f"{np.median(latencies):.1f} ({np.percentile(latencies, 99):.1f})"


def measure_latency(directory: Path, model: str, ports: list[int], event_count: int, round_count: int) -> list[object]:
    """Return a table row. The servers and `Run.score` take turns, and the first round only warms them up."""
    sources, loan = make_applicant(directory, model, event_count)
    request = encode_request("/score", build_body(sources, loan))
    run = autorisk.load(directory / model)
    latencies: list[list[float]] = [[], [], []]
    for _ in range(1 + round_count):
        for port, server_latencies in zip(ports, latencies, strict=False):
            server_latencies += asyncio.run(send_requests(port, request, 5))
        for _ in range(5):
            start_time = time.perf_counter()
            run.score(sources=sources, samples=loan, method=_METHOD)
            latencies[-1].append(1000 * (time.perf_counter() - start_time))
    return [model, event_count, *(format_latencies(values[5:]) for values in latencies)]


def main() -> None:
    """Print the three tables."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--baseline", type=Path, required=True, help="A checkout of the earlier release.")
    parser.add_argument("--rounds", type=int, default=40, help="Of five requests each, at 500 events.")
    parser.add_argument("--overload-seconds", type=int, default=60)
    arguments = parser.parse_args()
    directory = arguments.directory.absolute()
    checkouts = [arguments.baseline.absolute(), Path(__file__).parents[1]]
    if not (directory / "three").exists():
        train_models(directory, checkouts[0])

    with ExitStack() as stack:
        servers = {
            model: [stack.enter_context(start_server(checkout, directory / model)) for checkout in checkouts]
            for model in _MODELS
        }
        pool_server = stack.enter_context(start_server(checkouts[1], directory / "one", "--workers", 2))
        ports = {model: list(map(wait_for_port, processes)) for model, processes in servers.items()}
        pool_port = wait_for_port(pool_server)
        rows = [
            measure_latency(directory, model, ports[model], event_count, round_count)
            for model in _MODELS
            for event_count, round_count in ((500, arguments.rounds), (4000, max(1, arguments.rounds // 4)))
        ]
        print(format_table(["sources", "events", "baseline, ms", "`/score`, ms", "`Run.score`, ms"], rows), flush=True)

        body = build_body(*make_applicant(directory, "one", 500))
        request = encode_request("/score", body)
        batch_request = encode_request("/score/batch", {"requests": [body] * _BATCH_SIZE})
        asyncio.run(measure_throughput(pool_port, batch_request, 2, 1))  # warms up both workers
        rates = {
            "baseline": asyncio.run(measure_throughput(ports["one"][0], request, 32, 3)),
            "two workers": asyncio.run(measure_throughput(pool_port, request, 32, 12)),
            "two workers, batches": _BATCH_SIZE * asyncio.run(measure_throughput(pool_port, batch_request, 4, 2)),
        }
        rows = [[name, f"{rate:.0f}", f"{rate / rates['baseline']:.1f}"] for name, rate in rates.items()]
        print(format_table(["server", "scores a second", "ratio"], rows), flush=True)
        overload_rate = 5 * rates["two workers"]
        overload = measure_overload(pool_port, pool_server.pid, request, overload_rate, arguments.overload_seconds)
        print(format_table(["five times the capacity of two workers", ""], asyncio.run(overload)))


if __name__ == "__main__":
    main()
