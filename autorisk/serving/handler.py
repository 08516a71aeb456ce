"""Compute the results of requests, with the same parsing, encoding and forward pass as the batch commands."""

from collections.abc import Collection
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from autorisk.artifacts.model_artifacts import ModelArtifacts
from autorisk.config.columns import normalize_column_name
from autorisk.data.dataset import Dataset, check_sources_support_cutoffs, has_cutoffs
from autorisk.data.memory_dataset import MemoryDatasetBuilder, UserEvents
from autorisk.drift.input_validation import FLAG_SEPARATOR, InputValidator
from autorisk.errors import InputError, suggest_name
from autorisk.estimators.ensembles import MatrixName
from autorisk.scoring.feature_matrices import FeatureMatrixCache
from autorisk.scoring.metadata import ScorerMetadata
from autorisk.scoring.results import ResultBuilder
from autorisk.serving.request import (
    MAX_QUOTED_LENGTH,
    PLACEHOLDER_USER_ID,
    ScoringRequest,
    convert_rows,
    resolve_user_id,
    to_arrow_array,
)


class Applicant(NamedTuple):
    """A parsed and validated request.

    Attributes:
        events: The events and the cut-off.
        user_matrices: The result of `ScorerMetadata.read_user_matrices`. Each matrix has one row.
        reason_count: The number of reasons to return.
    """

    events: UserEvents
    user_matrices: dict[str, np.ndarray]
    reason_count: int


class RequestHandler:
    """Handles embedding and scoring requests for one model.

    Each request is parsed on its own, so that nothing is inferred from another applicant's values. Any number of them
    can then be computed together.

    Args:
        artifacts: The model. Its network is loaded on first use.
        allow_drift: Score a request even if a feature is on a different scale than in training.
    """

    def __init__(self, artifacts: ModelArtifacts, allow_drift: bool = False) -> None:
        self.dataset_builder = MemoryDatasetBuilder(artifacts.read_table_config(), artifacts.schema)
        self._artifacts = artifacts
        self._allow_drift = allow_drift
        self._empty_store = self.dataset_builder.build_store(artifacts.schema, {}, {})
        self._validator = InputValidator([source.name for source in artifacts.schema], artifacts.references)

    def embed(self, request: ScoringRequest) -> dict[str, Any]:
        """Return the embedding of one request, with its diagnostics."""
        return self.compute_results([self.parse_request(request, None)], None)[0]

    def score(self, request: ScoringRequest, builder: ResultBuilder) -> dict[str, Any]:
        """Return the score of one request by the scorer of `builder`, with its diagnostics."""
        return self.compute_results([self.parse_request(request, builder)], builder)[0]

    def warm_up(self, builders: Collection[ResultBuilder]) -> None:
        """Load what the scorers need by scoring a typical user without events. Without scorers, load the network."""
        events = UserEvents({}, None)
        for builder in builders:
            user_matrices = {role: np.array([row]) for role, row in builder.scorer.metadata.typical_values.items()}
            self.compute_results([Applicant(events, user_matrices, 0)], builder)
        if not builders:
            self.compute_results([Applicant(events, {}, 0)], None)

    def parse_request(self, request: ScoringRequest, builder: ResultBuilder | None) -> Applicant:
        """Parse a request for the scorer of `builder`, or for an embedding if it is None."""
        events = self._parse_events(request)
        if builder is None:
            return Applicant(events, {}, 0)
        user_matrices = self._read_user_matrices(request, builder.scorer.metadata)
        if not self._allow_drift:
            builder.validator.validate_request(user_matrices)
        return Applicant(events, user_matrices, request.reasons)

    def compute_results(self, applicants: list[Applicant], builder: ResultBuilder | None) -> list[dict[str, Any]]:
        """Return the response body of each applicant. All were parsed for `builder`; all or none have a cut-off."""
        dataset = self.dataset_builder.combine_users(self._artifacts.schema, [item.events for item in applicants])
        if builder is None:
            embeddings, event_counts = self._artifacts.embedder.embed(dataset)
            diagnostics = _describe_inputs(dataset, event_counts, self._validator.compute_flags(dataset, {}))
            return [
                {"vector": vector, **description, "fingerprint": self._artifacts.fingerprint}
                for vector, description in zip(embeddings.tolist(), diagnostics, strict=True)
            ]

        user_matrices = _concatenate_user_matrices(applicants, builder.scorer.metadata.user_columns)
        features = FeatureMatrixCache(self._artifacts, dataset, user_matrices)
        columns = {name: column.tolist() for name, column in builder.compute_scores(features).items()}
        results = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
        diagnostics = _describe_inputs(dataset, features[MatrixName.EVENT_COUNTS], builder.compute_flags(features))
        if rows := [row for row, applicant in enumerate(applicants) if applicant.reason_count]:
            explained = [applicants[row] for row in rows]
            subset = features if len(rows) == len(applicants) else features.select(np.array(rows))
            subset.update(_concatenate_user_matrices(explained, explained[0].user_matrices))  # adds the unparsed text
            max_count = max(applicant.reason_count for applicant in explained)
            for row, reasons in zip(rows, builder.compute_reasons(subset, max_count), strict=True):
                results[row]["reasons"] = [reason._asdict() for reason in reasons[: applicants[row].reason_count]]
        return [
            result | description | builder.provenance for result, description in zip(results, diagnostics, strict=True)
        ]

    def _parse_events(self, request: ScoringRequest) -> UserEvents:
        config = self.dataset_builder.config
        sources = config.sources
        if request.as_of is not None:
            check_sources_support_cutoffs(sources)
        elif has_cutoffs(config):
            raise InputError("as_of: is required, because the model was trained with cut-offs; add it")
        for name in request.events.keys() - sources.keys():
            name = name[:MAX_QUOTED_LENGTH]
            raise InputError(f"events: the model has no source {name!r}; {suggest_name(name, sources)}")

        columns_by_source = {
            name: convert_rows(name, rows, sources[name]) for name, rows in request.events.items() if rows
        }
        user_id = pa.scalar(resolve_user_id(columns_by_source, sources), pa.string())
        tables = {
            name: pa.table(columns | {sources[name].user: pa.repeat(user_id, len(request.events[name]))})
            for name, columns in columns_by_source.items()
        }
        return self.dataset_builder.read_user_events(tables, request.as_of, self._empty_store)

    def _read_user_matrices(self, request: ScoringRequest, metadata: ScorerMetadata) -> dict[str, Any]:
        """Parse the request's `features` as a samples table of one row."""
        samples_config = self.dataset_builder.config.samples
        if not metadata.user_columns or not samples_config:
            return {}
        value_by_column = {normalize_column_name(name): value for name, value in request.features.items()}
        row = {samples_config.user: to_arrow_array([PLACEHOLDER_USER_ID])}
        for name in chain(*metadata.user_columns.values()):
            column = normalize_column_name(name)
            if column not in value_by_column:
                raise InputError(f"features: has no {name!r}, which the score needs; add it, as null if it is unknown")
            row[name] = to_arrow_array([value_by_column[column]])
        overrides: dict[str, Any] = {"path": pa.table(row), "every": None, "join": None, "where": {}, "skip": {}}
        return metadata.read_user_matrices(samples_config.model_copy(update=overrides), request.reasons > 0)


def _concatenate_user_matrices(applicants: list[Applicant], names: Collection[str]) -> dict[str, np.ndarray]:
    return {name: np.concatenate([applicant.user_matrices[name] for applicant in applicants]) for name in names}


def _describe_inputs(dataset: Dataset, event_counts: np.ndarray, flags: pa.Array) -> list[dict[str, Any]]:
    """Return each sample's `events`, `unknown` and `flags`. `flags` is None if the model has no references."""
    return [
        {
            "events": event_count,
            "unknown": unk_rates,
            "flags": None if joined_flags is None else list(filter(None, joined_flags.split(FLAG_SEPARATOR))),
        }
        for event_count, unk_rates, joined_flags in zip(
            event_counts.tolist(), _compute_unk_rates(dataset), flags.to_pylist(), strict=True
        )
    ]


def _compute_unk_rates(dataset: Dataset) -> list[dict[str, float]]:
    """Return for each sample the fraction of its user's tokens that are `[UNK]`, by `source.field`, if above 0."""
    unk_rates: list[dict[str, float]] = [{} for _ in range(len(dataset.samples))]
    for source in dataset.store.sources:
        for field, codes in zip(source.fitted.declared_fields, source.codes, strict=False):
            if not field.plugin.count_unknown_arrays(codes):
                continue
            for rates, start, stop in zip(unk_rates, *source.get_row_ranges(dataset.user_indices), strict=True):
                user_codes = codes.take(np.arange(start, stop))
                if unknown_count := field.plugin.count_unknown_arrays(user_codes):
                    rates[f"{source.fitted.name}.{field.name}"] = round(unknown_count / len(user_codes.values), 4)
    return unk_rates
