"""The `amount` field kind: quantile binning of numbers."""

from typing import Any

import numpy as np
import pyarrow as pa
import pydantic

from autorisk.batch import ArrayCodes
from autorisk.fields.tokens import MISSING_TOKEN
from autorisk.options import Options
from autorisk.plugins import Column, Field
from autorisk.utils.rounding import round_significant
lazy from autorisk.fields.table import TokenTable

_BIN_EDGE_DIGITS = 4  # Rounded, so that the model stores no user's exact amount.


class AmountField(Field):
    """One token per event. Negative and positive amounts have separate quantile bins, and zero has its own bin."""

    class Settings(Options):
        buckets: int = pydantic.Field(32, ge=2, le=4096, description="the approximate number of quantile buckets")

    reads = "number"
    ranked = True
    supports_array_codes = True

    def fit(self, column: Column) -> dict[str, Any]:
        values, _ = column.sample()
        return self.fit_amounts(values.to_numpy())

    def fit_amounts(self, amounts: np.ndarray) -> dict[str, Any]:
        """Return the state for a sample of the non-missing values."""
        bin_edges = [0.0, np.finfo(np.float64).tiny]
        for same_sign_amounts in (amounts[amounts < 0], amounts[amounts > 0]):
            if not len(same_sign_amounts):
                continue
            bin_count = max(2, round(self.settings.buckets * len(same_sign_amounts) / np.count_nonzero(amounts)))
            quantiles = np.quantile(same_sign_amounts, np.arange(1, bin_count) / bin_count, method="lower")
            bin_edges += [round_significant(quantile, _BIN_EDGE_DIGITS) for quantile in quantiles]
        return {"edges": np.unique(bin_edges)}

    def restore(self, state: dict[str, Any]) -> None:
        self._bin_edges = state["edges"]

    @property
    def tokens(self) -> int:
        bin_count = len(self._bin_edges) + 1
        return 1 + bin_count  # `MISSING_TOKEN` comes first.

    def encode(self, values: pa.Array) -> ArrayCodes:
        amounts = values.to_numpy(zero_copy_only=False)
        token_ids = 1 + np.searchsorted(self._bin_edges, amounts, side="right")
        return ArrayCodes(np.where(np.isnan(amounts), MISSING_TOKEN, token_ids).astype(np.int16))

    def embedding(self, width: int) -> TokenTable:
        return TokenTable(self.tokens, width)

    def show(self, value: Any) -> str:
        return super().show(None if value is None else f"{value:,.12g}")
