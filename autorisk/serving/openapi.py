"""The JSON Schemas of the request and response bodies of one model, for its OpenAPI document."""

from collections.abc import Mapping
from typing import Any

from autorisk.config import SourceConfig
from autorisk.config.columns import DATETIME_COLUMN_SEPARATOR
from autorisk.data.dataset import has_cutoffs
from autorisk.data.memory_dataset import MemoryDatasetBuilder
from autorisk.features.user_features.specs import is_numeric
from autorisk.scoring.results import ResultBuilder
from autorisk.serving.request import MAX_BATCH_SIZE, ScoringRequest

type Schema = dict[str, Any]

_STRING = {"type": "string"}
_NUMBER = {"type": "number"}
_PROBABILITY = {"type": "number", "minimum": 0, "maximum": 1}
_ID = {"type": ["string", "integer"], "description": "The request's `id`, if it has one."}
_JSON_TYPES = {  # by `Field.reads`
    "category": ["string", "number", "boolean", "null"],
    "text": ["string", "null"],
    "number": ["number", "string", "null"],
    "time": ["string", "number", "null"],
}
_DIAGNOSTICS = {
    "events": {"type": "integer", "description": "The number of events that were used."},
    "unknown": {
        "type": "object",
        "additionalProperties": _PROBABILITY,
        "description": "The share of the values that the model does not know, by `source.field`.",
    },
    "flags": {"type": ["array", "null"], "items": _STRING, "description": "The inputs that are out of range."},
}


def build_reference(name: str) -> Schema:
    """Return a reference to the component schema `name`."""
    return {"$ref": f"#/components/schemas/{name}"}


def build_component_schemas(
    dataset_builder: MemoryDatasetBuilder, builders: Mapping[str, ResultBuilder], requires_target: bool
) -> dict[str, Schema]:
    """Return the schemas by name.

    Args:
        dataset_builder: Describes the model's sources.
        builders: The result builder of each target that has a scorer.
        requires_target: Whether the server has several targets, so that a request must name one.
    """
    config = dataset_builder.config
    sources = {
        name: _build_array(_build_row_schema(source, dataset_builder.value_types[name]))
        for name, source in config.sources.items()
    }
    common_properties = ScoringRequest.model_json_schema()["properties"]
    common_properties["events"] = _build_object({}, sources) | {"description": "The rows of each source."}
    required_keys = ["events"]
    if has_cutoffs(config):
        common_properties["as_of"] = _STRING | {"description": "The observation date or time."}
        required_keys.append("as_of")
    embed_request = _build_object({}, common_properties) | {"required": required_keys}

    score_requests = []
    for target, builder in builders.items():
        features = _build_features_schema(builder)
        properties = common_properties | {"features": features, "target": {"type": "string", "enum": [target]}}
        extra_keys = [*(["features"] if features["required"] else []), *(["target"] if requires_target else [])]
        score_requests.append(_build_object({}, properties) | {"required": [*required_keys, *extra_keys]})

    embed_properties = {"vector": _build_array(_NUMBER), **_DIAGNOSTICS, "fingerprint": _STRING}
    batch_result = {"anyOf": [build_reference("ScoreResponse"), build_reference("Error")]}
    batch_requests = _build_array(build_reference("ScoreRequest")) | {"maxItems": MAX_BATCH_SIZE}
    return {
        "EmbedRequest": embed_request,
        "EmbedResponse": _build_object(embed_properties, {"id": _ID}),
        "ScoreRequest": _build_union(score_requests or [embed_request]),
        "ScoreResponse": _build_union([_build_score_schema(builder) for builder in builders.values()] or [{}]),
        "ScoreBatchRequest": _build_object({"requests": batch_requests}, {}),
        "ScoreBatchResponse": _build_object({"results": _build_array(batch_result)}, {}),
        "Error": _build_object({"detail": _STRING}, {"id": _ID, "status": {"type": "integer"}}),
    }


def _build_row_schema(source: SourceConfig, value_types: list[str]) -> Schema:
    """Describe a row. Other columns are ignored, and any value may be a list, which is read as several events."""
    key_columns = [
        source.user,
        *([source.join.key] if source.join else []),
        *source.unique,
        *source.where,
        *source.skip,
    ]
    type_by_column = dict.fromkeys(key_columns, "category")
    for spec, value_type in zip(source.fields.values(), value_types, strict=True):
        type_by_column |= dict.fromkeys(spec.columns, value_type) | dict.fromkeys(spec.negative_if, "category")
        if spec.extract:
            type_by_column[spec.column] = "text"
    for name in filter(None, (source.time, source.known_at)):
        type_by_column |= dict.fromkeys(name.split(DATETIME_COLUMN_SEPARATOR), "time")
    properties = {
        column: {"type": [*_JSON_TYPES[value_type], "array"], "items": {}, "description": f"Read as {value_type}."}
        for column, value_type in type_by_column.items()
    }
    return {"type": "object", "properties": properties}


def _build_features_schema(builder: ResultBuilder) -> Schema:
    properties = {
        name: {"type": _JSON_TYPES["number" if is_numeric(spec) else "category"]}
        for specs in builder.scorer.metadata.user_columns.values()
        for name, spec in specs.items()
    }
    return {"type": "object", "properties": properties, "required": list(properties)}


def _build_score_schema(builder: ResultBuilder) -> Schema:
    classes = builder.scorer.metadata.classes
    scores: dict[str, Any] = {f"probability_{name}": _PROBABILITY for name in classes} or {"prediction": _NUMBER}
    if len(classes) == 2:
        scores = {"probability": _PROBABILITY | {"description": f"Of class {classes[1]!r}."}, "points": _NUMBER}
    reason = _build_object({"code": _STRING, "reason": _STRING, "effect": _NUMBER}, {})
    required_properties = scores | _DIAGNOSTICS | dict.fromkeys(builder.provenance, _STRING)
    return _build_object(required_properties, {"id": _ID, "reasons": _build_array(reason)})


def _build_object(required_properties: Mapping[str, Any], optional_properties: Mapping[str, Any]) -> Schema:
    return {
        "type": "object",
        "properties": {**required_properties, **optional_properties},
        "required": list(required_properties),
        "additionalProperties": False,
    }


def _build_array(items: Schema) -> Schema:
    return {"type": "array", "items": items}


def _build_union(schemas: list[Schema]) -> Schema:
    return schemas[0] if len(schemas) == 1 else {"anyOf": schemas}
