import pytest


@pytest.fixture
def write_file(tmp_path):
    """A function that writes text or bytes to a path relative to `tmp_path`, and returns the absolute path."""

    def write_content(content, name="e.csv"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write_content
