"""The hook through which the training layer supplies domain adaptation, so that fields need not import a trainer."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from tokenizers import Tokenizer

from autorisk.fields.text.settings import AdaptationSettings

type TextAdapter = Callable[[Any, Tokenizer, int, list[str], AdaptationSettings, bool], dict[str, Any]]
"""Trains a Hugging Face model in place by MLM, and returns JSON statistics of the training.

The arguments are the model, its tokenizer, the mask token id, the texts, the limits, and whether the MLM head is
pretrained.
"""

_active_adapter: ContextVar[TextAdapter | None] = ContextVar("active_adapter", default=None)


@contextmanager
def use_text_adapter(adapter: TextAdapter) -> Iterator[None]:
    """Make text fields with the setting `adapt` call `adapter` when they are fitted within the block."""
    token = _active_adapter.set(adapter)
    try:
        yield
    finally:
        _active_adapter.reset(token)


def get_text_adapter() -> TextAdapter:
    """Return the adapter of the enclosing `use_text_adapter` block."""
    adapter = _active_adapter.get()
    if adapter is None:
        raise RuntimeError("a text field with `adapt` must be fitted within `use_text_adapter`")
    return adapter
