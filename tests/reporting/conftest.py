import sys

import pytest

from tests.fixtures.browser import launch_chromium


@pytest.fixture(scope="module")
def browser():
    with launch_chromium() as chromium:
        yield chromium


@pytest.fixture
def without_umap(monkeypatch):
    """Make the optional package umap unavailable."""
    monkeypatch.setitem(sys.modules, "umap", None)
