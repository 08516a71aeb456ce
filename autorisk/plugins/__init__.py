"""The base classes of plugins: field kinds, encoders, read-outs and tasks. Only the lazy names need torch."""

from autorisk.plugins.field import Column, Field, Vectorizer
from autorisk.plugins.settings import EncoderShape, GeneralSettings, LayerSettings
lazy from autorisk.batch import Timing
lazy from autorisk.plugins.modules import (
    EncodeFunction,
    Encoder,
    FieldEmbedding,
    FieldLossFunction,
    Readout,
    Task,
    TaskContext,
)

__all__ = [
    "Column",
    "EncodeFunction",
    "Encoder",
    "EncoderShape",
    "Field",
    "FieldEmbedding",
    "FieldLossFunction",
    "GeneralSettings",
    "LayerSettings",
    "Readout",
    "Task",
    "TaskContext",
    "Timing",
    "Vectorizer",
]
