"""Typed settings for the YAML config, and the function that loads and validates it."""

from autorisk.config.loading import ConfigLike, load_config
from autorisk.config.model import NO_ENCODER, ModelSettings, TrainSettings
from autorisk.config.root import Config, SplitConfig
from autorisk.config.samples import SamplesConfig, TargetConfig
from autorisk.config.scorer import ScorerConfig
from autorisk.config.tables import FieldSpec, FileConfig, JoinConfig, SourceConfig, TableConfig

__all__ = [
    "NO_ENCODER",
    "Config",
    "ConfigLike",
    "FieldSpec",
    "FileConfig",
    "JoinConfig",
    "ModelSettings",
    "SamplesConfig",
    "ScorerConfig",
    "SourceConfig",
    "SplitConfig",
    "TableConfig",
    "TargetConfig",
    "TrainSettings",
    "load_config",
]
