"""The input and output types of the network.

Sequences are packed into tiles: blocks of up to `TILE_SIZE` positions, which are called slots. Each sequence, and each
segment of a sequence, starts at a tile boundary, so a tile belongs to one sequence, its `owner`. Operations across
tiles reduce by owner. The result is one shape to compile, little padding, and embeddings that are independent of the
other sequences in the batch.

Only the lazily imported names need torch.
"""

from autorisk.batch.array_codes import ArrayCodes
from autorisk.batch.sizes import TILE_SIZE, round_up_size
lazy from autorisk.batch.codes import Codes
lazy from autorisk.batch.padding import apply_with_padded_rows
lazy from autorisk.batch.structures import (
    Batch,
    CutoffBatch,
    Encoded,
    FieldBatch,
    ForecastShape,
    ForecastTargets,
    ForecastWindows,
    Layout,
    SourceBatch,
    Timing,
)

__all__ = [
    "TILE_SIZE",
    "ArrayCodes",
    "Batch",
    "Codes",
    "CutoffBatch",
    "Encoded",
    "FieldBatch",
    "ForecastShape",
    "ForecastTargets",
    "ForecastWindows",
    "Layout",
    "SourceBatch",
    "Timing",
    "apply_with_padded_rows",
    "round_up_size",
]
