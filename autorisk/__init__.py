"""Embeddings, features and scores for credit risk, from a model that is pretrained on event sequences."""

from autorisk.errors import InputError
from autorisk.version import __version__

# Lazy, so that `--help` and configuration errors do not wait for the numerical libraries.
lazy from autorisk.api.check import check, read_events, read_samples
lazy from autorisk.api.compare import compare
lazy from autorisk.api.embed import embed
lazy from autorisk.api.evaluate import evaluate
lazy from autorisk.api.export import export
lazy from autorisk.api.features import write_features
lazy from autorisk.api.finetune import finetune
lazy from autorisk.api.monitor import monitor
lazy from autorisk.api.run import Run, load
lazy from autorisk.api.score import score
lazy from autorisk.api.search import analogy, similar
lazy from autorisk.api.serve import serve
lazy from autorisk.api.train import train
lazy from autorisk.autoconfig.write_config import generate_config as init
lazy from autorisk.scoring.scorecard import Scorecard
lazy from autorisk.synthetic import synth

__all__ = [
    "InputError",
    "Run",
    "Scorecard",
    "__version__",
    "analogy",
    "check",
    "compare",
    "embed",
    "evaluate",
    "export",
    "finetune",
    "init",
    "load",
    "monitor",
    "read_events",
    "read_samples",
    "score",
    "serve",
    "similar",
    "synth",
    "train",
    "write_features",
]
