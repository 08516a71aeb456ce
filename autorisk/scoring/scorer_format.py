"""The files of a scorer's directory, and how they are read."""

from pathlib import Path

from safetensors.numpy import load_file

from autorisk.artifacts.finetuned import FINETUNED_FORMAT, FinetunedModel
from autorisk.artifacts.model_artifacts import ModelArtifacts
from autorisk.errors import InputError
from autorisk.estimators.ensembles import FINETUNED, deserialize_estimators
from autorisk.estimators.stacking import Stack
from autorisk.features.aggregates import AggregateTransformer
from autorisk.migrations.scorer import (
    compute_legacy_scorer_fingerprint,
    migrate_explainer_arrays,
    migrate_field_effect_arrays,
    migrate_scorer_arrays,
    migrate_scorer_metadata,
)
from autorisk.scoring.ensemble import FittedEnsemble
from autorisk.scoring.explain.field_effects import FieldEffects
from autorisk.scoring.explain.surrogate import Explainer
from autorisk.scoring.metadata import ScorerMetadata
from autorisk.scoring.scorer import Scorer
from autorisk.utils.artifact_format import ArtifactFormat

SCORERS_DIRECTORY = "scorers"  # Inside the model directory for scorers, and inside the run for their training keys.
ESTIMATORS_FILE = "scorer.safetensors"
EXPLAINER_FILE = "explainer.safetensors"
FIELD_EFFECTS_FILE = "field_effects.safetensors"
STACK_WEIGHTS_KEY = "stack.weights"
STACK_BIAS_KEY = "stack.bias"

SCORER_FORMAT = ArtifactFormat(
    name="scorer",
    metadata_filename="scorer.json",
    version=4,
    hint="copy it again, or use --refit",
    compute_legacy_fingerprint=compute_legacy_scorer_fingerprint,
)


def load_scorer(directory: Path, artifacts: ModelArtifacts, finetuned: FinetunedModel | None) -> Scorer:
    """Load a scorer of any supported format.

    Args:
        directory: The scorer's directory.
        artifacts: The model that the scorer belongs to.
        finetuned: The target's current fine-tuned model. If the scorer was fitted with another, its own copy is used.

    Raises:
        InputError: The directory is corrupt, or the scorer was fitted on another model.
    """
    with SCORER_FORMAT.read_directory(directory) as stored:
        format_version = stored["format"]
        metadata = ScorerMetadata.from_state(migrate_scorer_metadata(stored, format_version))
        if metadata.pretrained_fingerprint != artifacts.fingerprint:
            raise InputError(
                f"{directory}: the scorer of {metadata.target!r} was fitted on the vectors of model "
                f"{metadata.pretrained_fingerprint}, and this is model {artifacts.fingerprint}; "
                "fit it again with --refit"
            )
        has_own_copy = FINETUNED_FORMAT.metadata_filename in stored.get("files", ())
        if has_own_copy and metadata.finetuned_fingerprint != get_finetuned_fingerprint(finetuned):
            finetuned = artifacts.load_finetuned(metadata.target, directory)

        arrays = migrate_scorer_arrays(load_file(directory / ESTIMATORS_FILE), format_version)
        names = tuple(metadata.base_estimators)
        ensemble = FittedEnsemble(
            stack=Stack(names, arrays[STACK_WEIGHTS_KEY], arrays[STACK_BIAS_KEY]),
            estimators={name: deserialize_estimators(name, arrays) for name in names if name != FINETUNED},
            finetuned=finetuned,
            aggregates=AggregateTransformer.load(directory, format_version, artifacts.max_events),
            user_columns=metadata.user_columns,
        )
        return Scorer(
            metadata,
            ensemble,
            _load_explainer(directory / EXPLAINER_FILE, format_version),
            _load_field_effects(directory / FIELD_EFFECTS_FILE, format_version),
        )


def get_finetuned_fingerprint(finetuned: FinetunedModel | None) -> str | None:
    """Return the value of `ScorerMetadata.finetuned_fingerprint` for a scorer that is fitted with `finetuned`."""
    return finetuned.fingerprint if finetuned else None


def _load_explainer(path: Path, format_version: int) -> Explainer | None:
    if not path.exists():
        return None
    return Explainer.from_state(migrate_explainer_arrays(load_file(path), format_version))


def _load_field_effects(path: Path, format_version: int) -> FieldEffects | None:
    if not path.exists():
        return None
    return FieldEffects.from_state(migrate_field_effect_arrays(load_file(path), format_version))
