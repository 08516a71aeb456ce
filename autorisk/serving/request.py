"""The request body, and its conversion from JSON rows to Arrow columns."""

import json
from typing import Annotated, Any

import pyarrow as pa
import pyarrow.compute as pc
from pydantic import Field, StrictInt, StrictStr, ValidatorFunctionWrapHandler, WrapValidator

from autorisk.config import SourceConfig
from autorisk.config.columns import normalize_column_name
from autorisk.errors import InputError
from autorisk.io.parsing.casting import normalize_array, to_id
from autorisk.io.parsing.errors import ParseError
from autorisk.options import Options
from autorisk.scoring.results import MAX_REASONS

PLACEHOLDER_USER_ID = "applicant1"  # an id with a digit takes the id parser's fast path
MAX_BATCH_SIZE = 1000
_MAX_ID_LENGTH = 200
MAX_QUOTED_LENGTH = 60  # of a name from the request that an error message repeats


def _validate_without_copy(rows: Any, validate: ValidatorFunctionWrapHandler) -> Any:
    """Return a list of dicts as it is, because pydantic's validation would copy every row."""
    if isinstance(rows, list) and set(map(type, rows)) <= {dict}:
        return rows
    return validate(rows)


_EventRows = Annotated[list[dict[str, Any]], WrapValidator(_validate_without_copy)]


class ScoringRequest(Options):
    """The body of POST /embed and POST /score, which describes one user."""

    id: Annotated[StrictStr, Field(max_length=_MAX_ID_LENGTH)] | StrictInt | None = Field(
        default=None, description="Repeated in the response and in the audit log."
    )
    as_of: str | None = Field(default=None, description="The cut-off. Required if the model was trained with cut-offs.")
    events: dict[str, _EventRows] = Field(description="Rows by source, with the source's own column names.")
    features: dict[str, Any] = Field(default={}, description="The columns of `features` and `baseline`, for a score.")
    target: str | None = Field(default=None, description="The target to score, if the server has several.")
    reasons: int = Field(default=0, ge=0, le=MAX_REASONS, description="The number of reasons to return with a score.")


class BatchRequest(Options):
    """The body of POST /score/batch. Each of `requests` is validated separately, as a `ScoringRequest`."""

    requests: list[Any]


def convert_rows(source_name: str, rows: list[dict[str, Any]], source: SourceConfig) -> dict[str, pa.Array]:
    """Convert JSON rows to the columns that `source` reads. The user column gets the config's spelling."""
    expected_columns = set(map(normalize_column_name, source.columns))
    key_by_column: dict[str, str] = {}
    for key in set().union(*rows):
        column = normalize_column_name(key)
        if column not in expected_columns:
            continue
        first_key = key_by_column.setdefault(column, key)
        if first_key != key:
            raise InputError(
                f"events.{source_name}: has both {first_key[:MAX_QUOTED_LENGTH]!r} and {key[:MAX_QUOTED_LENGTH]!r}; "
                "use one spelling for each column"
            )
    user_column = normalize_column_name(source.user)
    return {
        source.user if column == user_column else key: to_arrow_array([row.get(key) for row in rows])
        for column, key in key_by_column.items()
    }


def resolve_user_id(columns_by_source: dict[str, dict[str, pa.Array]], sources: dict[str, SourceConfig]) -> str:
    """Return the single user id in the rows, or `PLACEHOLDER_USER_ID` if they have none and the model needs none."""
    user_ids: set[str] = set()
    for name, columns in columns_by_source.items():
        user_column = sources[name].user
        if user_column not in columns:
            continue
        try:
            user_ids.update(pc.unique(to_id(normalize_array(columns[user_column]))).drop_null().to_pylist())
        except ParseError as error:
            raise InputError(f"events.{name}: column {user_column!r} {error.message}") from None
        if len(user_ids) > 1:
            raise InputError(f"events.{name}: column {user_column!r} has several users; send one user per request")
    if user_ids:
        return user_ids.pop()
    for name in columns_by_source:
        if _needs_user_id(sources[name]):
            raise InputError(
                f"events.{name}: has no {sources[name].user!r}, which this model looks up or reads; add it"
            )
    return PLACEHOLDER_USER_ID


def to_arrow_array(values: list[Any]) -> pa.Array:
    """Convert JSON values to an Arrow array. Mixed types become strings, as they do in a JSON Lines file."""
    try:
        return pa.array(values)
    except pa.ArrowException, OverflowError:
        strings = [value if isinstance(value, str | None) else json.dumps(value) for value in values]
        return pa.array(strings, pa.string())


def _needs_user_id(source: SourceConfig) -> bool:
    """Whether the source's user column is also a filter, a field or a join key."""
    columns = [*source.where, *(spec.column for spec in source.fields.values()), source.join.key if source.join else ""]
    return normalize_column_name(source.user) in map(normalize_column_name, columns)
