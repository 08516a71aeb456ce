import os
import signal
import subprocess
import sys
import tempfile

import pytest

from autorisk.utils.temporary_directory import create_temporary_directory

BLOCKING_SCRIPT = """
from autorisk.utils.temporary_directory import create_temporary_directory
with create_temporary_directory() as directory:
    (directory / "events").write_text("private")
    print(flush=True)
    input()
"""


@pytest.fixture
def child_process(tmp_path, monkeypatch):
    """A process that blocks while it has a file in a temporary directory under `tmp_path`."""
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    command = [sys.executable, "-c", BLOCKING_SCRIPT]
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment) as process:
        process.stdout.readline()
        assert list(tmp_path.rglob("events"))
        yield process


def test_sigterm_removes_directory_before_exit(child_process, tmp_path):
    child_process.terminate()
    assert child_process.wait() == -signal.SIGTERM
    assert not list(tmp_path.iterdir())


def test_create_temporary_directory_removes_only_stale_directories(child_process, tmp_path):
    (tmp_path / "autorisk-main/files").mkdir(parents=True)
    original_handler = signal.getsignal(signal.SIGTERM)
    with create_temporary_directory() as outer_directory, create_temporary_directory():
        assert outer_directory.exists()
        assert list(tmp_path.rglob("events"))
    child_process.kill()
    child_process.wait()
    with create_temporary_directory():
        pass
    assert [path.name for path in tmp_path.iterdir()] == ["autorisk-main"]
    assert signal.getsignal(signal.SIGTERM) == original_handler
