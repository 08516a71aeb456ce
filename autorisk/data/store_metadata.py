"""`store.json`, the metadata of an event store on disk."""

from pathlib import Path
from typing import Any, NamedTuple, Self

from autorisk.data.samples import TimestampKinds
from autorisk.data.unknown_tokens import UnknownTokenStatistics
from autorisk.errors import InputError
from autorisk.io.parsing.timestamps import TimestampKind
from autorisk.migrations.event_store import get_store_format_version, migrate_store_metadata
from autorisk.utils.serialization import read_json, write_json

STORE_FORMAT_VERSION = 3
_METADATA_FILE = "store.json"

type StoreFingerprint = dict[str, str | None]
"""Hashes of the inputs that a training store was built from. It is empty for a store built for inference."""


class SourceStatistics(NamedTuple):
    """What encoding one source showed.

    Attributes:
        max_delay: The longest time from an event to its known time, in microseconds.
        training_tokens: `[UNK]` statistics of the training events. In a store built for inference, these are the events
            up to the time of the last training event.
        held_out_tokens: `[UNK]` statistics of the other events.
        unmatched_row_count: Rows without a match in the lookup table.
        skipped_row_count: Rows that `skip` dropped, and footer lines.
    """

    max_delay: int
    training_tokens: UnknownTokenStatistics
    held_out_tokens: UnknownTokenStatistics
    unmatched_row_count: int
    skipped_row_count: int

    def to_state(self) -> dict[str, Any]:
        """Return the JSON form."""
        return {
            "max_delay": self.max_delay,
            "training_tokens": self.training_tokens.to_state(),
            "held_out_tokens": self.held_out_tokens.to_state(),
            "unmatched_row_count": self.unmatched_row_count,
            "skipped_row_count": self.skipped_row_count,
        }

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        """Restore the result of `to_state`."""
        return cls(
            max_delay=state["max_delay"],
            training_tokens=UnknownTokenStatistics.from_state(state["training_tokens"]),
            held_out_tokens=UnknownTokenStatistics.from_state(state["held_out_tokens"]),
            unmatched_row_count=state["unmatched_row_count"],
            skipped_row_count=state["skipped_row_count"],
        )


class StoreMetadata(NamedTuple):
    """The content of `store.json`. `format_version` is the version on disk, before migration."""

    fingerprint: StoreFingerprint
    timestamp_kinds: TimestampKinds
    sources: list[SourceStatistics]
    format_version: int = STORE_FORMAT_VERSION

    def save(self, directory: Path) -> None:
        """Write the metadata into a store's directory, in the current format."""
        content = {
            "format_version": STORE_FORMAT_VERSION,
            "fingerprint": self.fingerprint,
            "timestamp_kinds": {key: kind.value for key, kind in self.timestamp_kinds.items() if kind},
            "sources": [source.to_state() for source in self.sources],
        }
        write_json(directory / _METADATA_FILE, content)

    @classmethod
    def load(cls, directory: Path) -> Self:
        """Read the metadata of a store of the current or any older format."""
        content = read_json(directory / _METADATA_FILE)
        format_version = get_store_format_version(content)
        if format_version > STORE_FORMAT_VERSION:
            raise InputError(
                f"{directory}: has format {format_version}, but this release supports formats up to "
                f"{STORE_FORMAT_VERSION}; upgrade autorisk"
            )
        content = migrate_store_metadata(content, format_version)
        return cls(
            fingerprint=content["fingerprint"],
            timestamp_kinds={key: TimestampKind(value) for key, value in content["timestamp_kinds"].items()},
            sources=[SourceStatistics.from_state(state) for state in content["sources"]],
            format_version=format_version,
        )
