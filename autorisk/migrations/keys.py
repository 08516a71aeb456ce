"""Helpers that rename or drop the keys of stored content. Each returns a new dict in the same order."""

from collections.abc import Mapping


def rename_keys[Value](content: Mapping[str, Value], renames: Mapping[str, str]) -> dict[str, Value]:
    """Rename top-level keys by `renames`, which maps old names to new ones. Absent keys are ignored."""
    return {renames.get(key, key): value for key, value in content.items()}


def rename_key_segments[Value](content: Mapping[str, Value], renames: Mapping[str, str]) -> dict[str, Value]:
    """Rename every complete dot-separated segment of the keys by `renames`, as for the names in a state dict."""
    return {
        ".".join(renames.get(segment, segment) for segment in key.split(".")): value for key, value in content.items()
    }


def drop_keys[Value](content: Mapping[str, Value], *names: str) -> dict[str, Value]:
    """Remove the top-level keys `names`. Absent keys are ignored."""
    return {key: value for key, value in content.items() if key not in names}
