"""Traversal of nested dicts, lists and tuples."""

from collections.abc import Callable
from typing import Any


def map_leaves(function: Callable[[Any], Any], nested: Any, leaf_type: type | tuple[type, ...]) -> Any:
    """Return a copy of `nested` in which `function` has replaced each instance of `leaf_type`, in depth-first order."""
    if isinstance(nested, leaf_type):
        return function(nested)
    if isinstance(nested, dict):
        return {key: map_leaves(function, value, leaf_type) for key, value in nested.items()}
    if isinstance(nested, list | tuple):
        values = [map_leaves(function, value, leaf_type) for value in nested]
        return nested._make(values) if hasattr(nested, "_make") else values
    return nested


def list_leaves(nested: Any, leaf_type: type | tuple[type, ...]) -> list[Any]:
    """Return the instances of `leaf_type` in `nested`, in the order of `map_leaves`."""
    leaves: list[Any] = []
    map_leaves(leaves.append, nested, leaf_type)
    return leaves
