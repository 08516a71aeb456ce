import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest

from tests.fixtures.processes import start_server

METHOD = "without_network"


def test_workers_score_without_torch_and_stop_on_failure(synthetic_run, bodies):
    expected = synthetic_run.score(method=METHOD)["probability"].to_pylist()[: len(bodies)]
    with (
        start_server(synthetic_run.path, "--method", METHOD, "--workers", "2") as (url, process),
        httpx.Client(base_url=url, trust_env=False, timeout=60) as client,
        ThreadPoolExecutor(8) as threads,
    ):
        responses = threads.map(lambda body: client.post("/score", json=body | {"reasons": 1}).json(), bodies)
        assert [response["probability"] for response in responses] == pytest.approx(expected, abs=1e-4)
        assert 'autorisk_scores_total{target="default"} 8.0' in client.get("/metrics").text

        child_ids = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
        worker_ids = [int(pid) for pid in child_ids if "spawn_main" in Path(f"/proc/{pid}/cmdline").read_text()]
        assert len(worker_ids) == 2
        for process_id in (process.pid, *worker_ids):
            assert "libtorch" not in Path(f"/proc/{process_id}/maps").read_text()

        for worker_id in worker_ids:
            os.kill(worker_id, signal.SIGKILL)
        assert client.post("/score", json=bodies[0]).status_code == 503
        assert "a worker has died" in process.communicate(timeout=60)[1]
        assert process.returncode == 2
