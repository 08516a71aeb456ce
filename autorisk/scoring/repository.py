"""Find and load the saved scorer of a target and a method."""

from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from autorisk.artifacts.finetuned import FinetunedModel
from autorisk.artifacts.model_artifacts import ModelArtifacts
from autorisk.errors import InputError
from autorisk.estimators.ensembles import BEST, EVERYTHING
from autorisk.scoring.scorer import Scorer
from autorisk.scoring.scorer_format import SCORERS_DIRECTORY, get_finetuned_fingerprint, load_scorer
from autorisk.utils.hashing import hash_json


class NoScorerError(InputError):
    """A target has no scorer and none can be fitted, because it has too few labels or the run is not available."""


def get_target_names(artifacts: ModelArtifacts) -> list[str]:
    """Return the names of the targets in the config that the model was trained with."""
    samples = artifacts.read_table_config().samples
    return [target.name for target in samples.targets] if samples else []


def get_single_target(names: list[str]) -> str:
    """Return the default target, which is the only one in `names`. Raise `InputError` if there are none or several."""
    if not names:
        raise InputError("target: the model's config has no `samples.targets`; add them and train again")
    if len(names) > 1:
        raise InputError(f"target: give one of {', '.join(map(repr, names))}")
    return names[0]


class ScorerRepository:
    """Read-only access to the saved versions of one scorer.

    Successive fits are saved as NAME, NAME.2, NAME.3 and so on, and the highest version is current. A directory cannot
    be replaced atomically, but with versions a crash at any point leaves a complete scorer.
    """

    def __init__(self, artifacts: ModelArtifacts, target: str | None, method: str) -> None:
        """Open the repository of `target` and `method`. `target` may be None if the model has only one."""
        self.artifacts = artifacts
        self.target = target or get_single_target(get_target_names(artifacts))
        self.method = method
        self._root = artifacts.model_directory / SCORERS_DIRECTORY
        self._name = hash_json([self.target, method])  # A target's name is user input, so it is never used as a path.

    @property
    def can_fit(self) -> bool:
        """Whether the model is inside its run. A model directory on its own has no data to fit a scorer on."""
        return self.artifacts.run_directory.config_path.exists()

    def load(self) -> Scorer | None:
        """Return the current scorer, or None if it is missing or outdated and has to be fitted.

        Raises:
            NoScorerError: There is no scorer, and `can_fit` is false.
            InputError: The scorer is corrupt, belongs to another model, or needs a fine-tuned model that is missing.
        """
        finetuned = self.artifacts.load_finetuned(self.target)
        directories = self.list_directories()
        if not directories:
            if self.can_fit:
                return None
            raise NoScorerError(
                f"{self.artifacts.path}: has no scorer of target {self.target!r} by method {self.method!r}; "
                "run `autorisk score` once on the run that it came from, and copy the model directory again"
            )
        scorer = load_scorer(directories[-1], self.artifacts, finetuned)
        expected_fingerprint = scorer.metadata.finetuned_fingerprint
        if expected_fingerprint == get_finetuned_fingerprint(finetuned):
            return scorer
        ensemble = scorer.ensemble
        if ensemble.uses_finetuned and expected_fingerprint != get_finetuned_fingerprint(ensemble.finetuned):
            if self.can_fit:
                return None
            raise InputError(
                f"{directories[-1]}: was fitted with fine-tuned model {expected_fingerprint}, which this directory "
                "lacks; run `autorisk score` on the run that it came from, and copy the model directory again"
            )
        return None if self.can_fit and self._is_outdated(scorer, finetuned) else scorer

    def read_training_keys(self) -> pa.Table | None:
        """Return the key columns of the current scorer's training samples, or None for a model directory on its own."""
        path = self.get_training_keys_path(self.list_directories()[-1])
        try:
            return pq.read_table(path) if path.exists() else None
        except pa.ArrowInvalid:
            raise InputError(f"{path}: is damaged; copy it again, or use --refit") from None

    def list_directories(self) -> list[Path]:
        """Return the directories of the saved versions, oldest first."""
        return sorted([*self._root.glob(self._name), *self._root.glob(f"{self._name}.*")], key=_parse_version)

    def get_next_directory(self) -> Path:
        """Return the path at which the next fit is to be saved."""
        directories = self.list_directories()
        if not directories:
            return self._root / self._name
        return self._root / f"{self._name}.{_parse_version(directories[-1]) + 1}"

    def get_training_keys_path(self, directory: Path) -> Path:
        """Return the file of a version's training keys. It is outside the model directory, which holds no user ids."""
        return self.artifacts.path / SCORERS_DIRECTORY / f"{directory.name}.parquet"

    def _is_outdated(self, scorer: Scorer, finetuned: FinetunedModel | None) -> bool:
        """Return whether a newer fine-tuned model invalidates `scorer`. Only one from `autorisk finetune` does."""
        if finetuned is None or finetuned.is_automatic:
            return False
        return scorer.ensemble.uses_finetuned or self.method in (BEST, EVERYTHING)


def _parse_version(directory: Path) -> int:
    suffix = directory.suffix.removeprefix(".")
    return int(suffix) if suffix.isdecimal() else 1
