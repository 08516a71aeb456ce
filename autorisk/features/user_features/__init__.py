"""The `baseline` and `features` columns of the samples table, encoded as numeric matrices."""

from autorisk.features.user_features.fitting import fit_column_specs, fit_user_features, resolve_feature_names
from autorisk.features.user_features.reading import (
    RAW_TEXT_INPUT,
    decode_column,
    read_column_matrix,
    read_raw_text,
    read_user_features,
)
from autorisk.features.user_features.specs import (
    CodedNumberSpec,
    ColumnSpec,
    ColumnSpecs,
    DecimalMarks,
    UserFeatureSpecs,
    compute_reference_row,
    get_column_slices,
    is_numeric,
    restore_numeric_codes,
)

__all__ = [
    "RAW_TEXT_INPUT",
    "CodedNumberSpec",
    "ColumnSpec",
    "ColumnSpecs",
    "DecimalMarks",
    "UserFeatureSpecs",
    "compute_reference_row",
    "decode_column",
    "fit_column_specs",
    "fit_user_features",
    "get_column_slices",
    "is_numeric",
    "read_column_matrix",
    "read_raw_text",
    "read_user_features",
    "resolve_feature_names",
    "restore_numeric_codes",
]
