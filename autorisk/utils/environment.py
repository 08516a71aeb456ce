"""Temporary changes to environment variables."""

import os
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def use_environment_default(name: str, value: str) -> Iterator[None]:
    """Set the environment variable `name` to `value` for the duration of the block, unless it is already set."""
    if name in os.environ:
        yield
        return
    os.environ[name] = value
    try:
        yield
    finally:
        os.environ.pop(name, None)
