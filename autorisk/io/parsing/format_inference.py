"""Inference of a format option that applies to an entire column, such as the decimal mark or the date order."""

from collections.abc import Callable, Iterator

import pyarrow as pa
import pyarrow.compute as pc

from autorisk.io.parsing.arrays import is_string_array

type ColumnScanner = Callable[[], Iterator[pa.Array]]  # Each call reads the column from its start, in batches.


class FormatInference[T]:
    """Infers a format option from the first unambiguous value of a column.

    Attributes:
        is_configured: Whether the config sets the option.
        value: The configured or inferred option, or None while it is undetermined.
        default: The option inferred in training. Ambiguous values are never read with another one, so that their
            meaning does not depend on the other rows of new data.
    """

    def __init__(
        self, detect: Callable[[pa.Array], T | None], scan_column: ColumnScanner, configured_value: T | None = None
    ) -> None:
        """Initialize an undetermined option.

        Args:
            detect: Returns the option that an array of strings implies, or None if all of them are ambiguous.
            scan_column: Reads the entire column. It is called at most once.
            configured_value: The option that the config sets, which disables inference.
        """
        self._detect = detect
        self._scan_column = scan_column
        self._has_scanned = False
        self.is_configured = configured_value is not None
        self.value = configured_value
        self.default: T | None = None

    @property
    def contradicts_default(self) -> bool:
        """Whether the values so far imply another option than `default`, which makes ambiguous values unreadable."""
        return not self.is_configured and None not in (self.value, self.default) and self.value != self.default

    def infer_value(self, strings: pa.Array, is_required: bool) -> T | None:
        """Return the option for a batch. If it `is_required` and `strings` do not determine it, scan the column."""
        if self.value is None:
            self.value = self._detect(strings)
        if self.value is None and is_required and not self._has_scanned:
            self._has_scanned = True
            detections = (self._detect(pc.unique(batch)) for batch in self._scan_column() if is_string_array(batch))
            self.value = next((option for option in detections if option is not None), None)
        return self.default if self.value is None else self.value
