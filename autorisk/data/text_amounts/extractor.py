"""Extraction of the amounts that training found in a text field."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import pyarrow as pa

from autorisk.data.text_amounts.candidates import Candidates, Context, find_candidates
from autorisk.utils.ragged import find_group_starts

NO_FIELD = -1


@dataclass
class AmountExtractor:
    """Computes amount fields from one text field.

    Attributes:
        text_field: The name of the text field.
        phrases_by_field: The contexts of each named amount, as `Context.to_phrase` gives them. A number belongs to the
            longest one that matches.
        positional_fields: The fields of the first, second and later of a text's other numbers that have a currency.
    """

    text_field: str
    phrases_by_field: dict[str, list[str]]
    positional_fields: list[str]

    @property
    def field_names(self) -> list[str]:
        """The names of the amount fields, in the order of the schema."""
        return [*self.phrases_by_field, *self.positional_fields]

    def extract_amounts(self, texts: pa.Array) -> list[pa.Array]:
        """Return a float64 array for each of `field_names`, with null where a text lacks that amount."""
        encoded_texts = texts.fill_null("").dictionary_encode()
        candidates = find_candidates(encoded_texts.dictionary)
        field_indices = self.assign_fields(candidates)
        is_read = (field_indices != NO_FIELD) & (field_indices < len(self.field_names))
        amounts = np.full((len(self.field_names), len(encoded_texts.dictionary)), np.nan)
        amounts[field_indices[is_read], candidates.text_indices[is_read]] = candidates.values[is_read]
        return [pa.array(column, from_pandas=True).take(encoded_texts.indices) for column in amounts]

    def assign_fields(self, candidates: Candidates) -> np.ndarray:
        """Return each candidate's index in `field_names`, or `NO_FIELD`. A positional index may be out of range."""
        field_by_context = np.array([self._find_field(context) for context in candidates.contexts], int)
        field_indices = field_by_context[candidates.context_indices]
        named_count = len(self.phrases_by_field)
        # A named field takes the first of its numbers in a text.
        _, first_rows = np.unique(candidates.text_indices * (named_count + 1) + field_indices + 1, return_index=True)
        is_first = np.zeros(len(field_indices), bool)
        is_first[first_rows] = True
        field_indices[~is_first] = NO_FIELD

        other_rows = np.flatnonzero((field_indices == NO_FIELD) & candidates.has_currency)
        indices = np.arange(len(other_rows))
        text_starts = np.maximum.accumulate(indices * find_group_starts(candidates.text_indices[other_rows]))
        field_indices[other_rows] = named_count + indices - text_starts
        return field_indices

    def to_state(self) -> dict[str, Any]:
        """Return the JSON-serializable stored form."""
        named_fields = [{"name": name, "phrases": phrases} for name, phrases in self.phrases_by_field.items()]
        return {
            "text_field": self.text_field,
            "named_fields": named_fields,
            "positional_fields": self.positional_fields,
        }

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        """Restore the result of `to_state`."""
        phrases_by_field = {field["name"]: field["phrases"] for field in state["named_fields"]}
        return cls(state["text_field"], phrases_by_field, state["positional_fields"])

    @cached_property
    def _field_by_context(self) -> dict[Context, int]:
        return {
            Context.from_phrase(phrase): field_index
            for field_index, phrases in enumerate(self.phrases_by_field.values())
            for phrase in phrases
        }

    def _find_field(self, context: Context) -> int:
        for word_count in range(len(context.words), 0, -1):
            field_index = self._field_by_context.get(context.truncate(word_count))
            if field_index is not None:
                return field_index
        return NO_FIELD
