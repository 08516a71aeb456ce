"""`autorisk export`: write one scorer as an MLflow model."""

import os
import shutil
from importlib.metadata import requires, version
from importlib.util import find_spec
from pathlib import Path

lazy import mlflow.pyfunc
lazy from mlflow.models import ModelSignature
lazy from mlflow.types.schema import AnyType, Array, ColSpec, Map, ParamSchema, ParamSpec, Schema
lazy from packaging.requirements import Requirement

from autorisk.api import pyfunc
from autorisk.api.run import Run, RunLike, load
from autorisk.artifacts.wheel import write_wheel
from autorisk.downstream.scorer_lifecycle import load_or_fit_scorer
from autorisk.errors import InputError
from autorisk.estimators.ensembles import BEST, uses_network
from autorisk.scoring.repository import ScorerRepository
from autorisk.scoring.scorer import Scorer
from autorisk.utils.atomic_io import atomic_write
from autorisk.utils.object_storage import open_output
from autorisk.utils.serialization import write_json
from autorisk.utils.temporary_directory import create_temporary_directory

_WHEEL_DIRECTORY = "wheels"
_UNUSED_PACKAGES = {"faiss-cpu", "lightning", "tensorboardX", "typer"}  # only training and other commands use them
_NETWORK_PACKAGES = {"einops", "torch"}


def export(run: RunLike, out: str | os.PathLike[str], target: str | None = None, method: str = BEST) -> list[str]:
    """Write an MLflow pyfunc model with a signature, a wheel of autorisk and the requirements of its method.

    Args:
        run: A run directory, a model directory or a loaded `Run`. A run fits the scorer if it is missing.
        out: A new or empty directory, or an empty prefix in object storage.
        target: Required if the run has several targets.
        method: A method that `evaluate` lists.

    Returns:
        The libraries that the model requires, pinned to the installed versions.
    """
    if not find_spec("mlflow"):
        raise InputError("export: needs the package mlflow-skinny; in a clone, run `pip install '.[mlflow]'`")
    if os.path.isfile(out) or (os.path.isdir(out) and os.listdir(out)):
        raise InputError(f"{out}: is not empty; give a new directory as --out")
    run = load(run)
    with open_output(out) as output_path, create_temporary_directory() as directory:
        repository = ScorerRepository(run, target, method)
        scorer = load_or_fit_scorer(repository)
        data_directory = directory / "autorisk"
        _write_data(run, repository, data_directory)
        requirements = _list_requirements(run, scorer)
        wheel_directory = directory / _WHEEL_DIRECTORY
        wheel_directory.mkdir()
        wheel_version = write_wheel(wheel_directory, requirements)
        with atomic_write(output_path.absolute()) as model_path:
            mlflow.pyfunc.save_model(
                model_path,
                loader_module=pyfunc.__name__,
                data_path=data_directory,
                signature=_build_signature(run, scorer),
                pip_requirements=[
                    f"--find-links {_WHEEL_DIRECTORY}",
                    f"autorisk=={wheel_version}",
                    _pin_version("mlflow-skinny"),
                    *requirements,
                ],
            )
            wheel_directory.copy_into(model_path)
    return requirements


def _write_data(run: Run, repository: ScorerRepository, directory: Path) -> None:
    """Copy the model directory with only the current scorer of `repository`, and record how to call it."""
    model_directory = directory / pyfunc.MODEL_DIRECTORY
    model_directory.mkdir(parents=True)
    for path in filter(Path.is_file, run.model_directory.iterdir()):
        path.copy_into(model_directory)
    for path in (repository.list_directories()[-1], run.get_finetuned_directory(repository.target)):
        if path.exists():
            shutil.copytree(path, model_directory / path.relative_to(run.model_directory))
    write_json(directory / pyfunc.SETTINGS_FILE, {"target": repository.target, "method": repository.method})


def _list_requirements(run: Run, scorer: Scorer) -> list[str]:
    declared = map(Requirement, requires("autorisk") or ())
    names = {requirement.name for requirement in declared if not requirement.marker} - _UNUSED_PACKAGES
    if any(field.plugin.vectorizer for source in run.schema for field in source.input_fields):
        names.add("transformers")
    elif not any(map(uses_network, scorer.metadata.base_estimators)):
        names -= _NETWORK_PACKAGES
    return sorted(map(_pin_version, names))


def _pin_version(package_name: str) -> str:
    public_version, _, _ = version(package_name).partition("+")  # a build such as `+cpu` is not on PyPI
    return f"{package_name}=={public_version}"


def _build_signature(run: Run, scorer: Scorer) -> ModelSignature:
    """Describe `ScoringModel.predict`. Input values have no fixed type, since they are parsed as in a file."""
    config = run.read_table_config()
    assert config.samples
    sample_columns = [name for specs in scorer.metadata.user_columns.values() for name in specs]
    if config.samples.as_of:
        sample_columns.insert(0, config.samples.as_of)
    if shared_names := config.sources.keys() & sample_columns:
        raise InputError(f"sources.{min(shared_names)}: is also a column of the samples; rename it and train again")
    inputs = [ColSpec(AnyType(), name) for name in sample_columns]
    inputs += [ColSpec(Array(Map(AnyType())), name) for name in config.sources]

    classes = scorer.metadata.classes
    if len(classes) == 2:
        score_columns = ["probability", "points"]
    else:
        score_columns = [f"probability_{name}" for name in classes] or ["prediction"]
    outputs = [
        ColSpec("long", "events"),
        *(ColSpec("double", name) for name in score_columns),
        *(ColSpec("string", name) for name in ("method", "fingerprint", "scorer", "flags")),
    ]
    parameters = [ParamSpec("reasons", "long", 0), ParamSpec("allow_drift", "boolean", False)]
    return ModelSignature(Schema([*inputs]), Schema([*outputs]), ParamSchema(parameters))
