"""The base estimators, and the methods built from them. A method is a calibrated stack of base estimators."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from enum import StrEnum
from typing import NamedTuple

import numpy as np

from autorisk.estimators.base import Estimator
from autorisk.estimators.lightgbm import GradientBoosting, RandomForest
from autorisk.estimators.linear import (
    BaselineCalibrator,
    LinearEstimator,
    RankRidge,
    RobustLinearEstimator,
    TfidfEstimator,
)

BEST = "best"  # Not a method itself: it requests the one that `select_best_method` returns.
EVERYTHING = "everything"
WITHOUT_NETWORK = "without_network"
FINETUNED = "finetuned"  # Both a method and a base estimator: the fine-tuned network with its head.


class MatrixName(StrEnum):
    """The feature matrices of a set of samples."""

    BASELINE = "baseline"  # The user's existing score.
    FEATURES = "features"  # The user's feature columns.
    AGGREGATES = "aggregates"
    RANKS = "ranks"  # The normal scores of the aggregates.
    TOKEN_COUNTS = "token_counts"
    EMBEDDINGS = "embeddings"  # Of the pretrained network.
    EVENT_COUNTS = "event_counts"  # Shape [sample_count]: the number of visible events.
    LEGACY_AGGREGATES = "legacy_aggregates"  # Read only by scorers of format 2 and below.


class BaseEstimatorSpec(NamedTuple):
    """An estimator class and the matrix that it reads."""

    matrix_name: MatrixName
    estimator_class: type[Estimator]
    prior_weight: float = 1.0  # Its prior weight in a stack, relative to the other base estimators.


BASE_ESTIMATORS = {
    "baseline": BaseEstimatorSpec(MatrixName.BASELINE, BaselineCalibrator),
    "features_logistic": BaseEstimatorSpec(MatrixName.FEATURES, RobustLinearEstimator),
    "features_lightgbm": BaseEstimatorSpec(MatrixName.FEATURES, GradientBoosting),
    "aggregates_lightgbm": BaseEstimatorSpec(MatrixName.AGGREGATES, GradientBoosting),
    "aggregates_ridge": BaseEstimatorSpec(MatrixName.RANKS, RankRidge),
    "tfidf": BaseEstimatorSpec(MatrixName.TOKEN_COUNTS, TfidfEstimator, 0.2),
    "vectors_logistic": BaseEstimatorSpec(MatrixName.EMBEDDINGS, LinearEstimator),
    "vectors_forest": BaseEstimatorSpec(MatrixName.EMBEDDINGS, RandomForest),
    "vectors_lightgbm": BaseEstimatorSpec(MatrixName.EMBEDDINGS, GradientBoosting, 0.3),
    "aggregates": BaseEstimatorSpec(MatrixName.LEGACY_AGGREGATES, GradientBoosting),  # Loaded, but never fitted.
}
_FINETUNED_PRIOR_WEIGHT = 1.0
_EMBEDDING_ESTIMATORS = ("vectors_logistic", "vectors_lightgbm")


def get_prior_weight(name: str) -> float:
    """Return the relative prior weight of the base estimator `name` in a stack."""
    return _FINETUNED_PRIOR_WEIGHT if name == FINETUNED else BASE_ESTIMATORS[name].prior_weight


def uses_network(name: str) -> bool:
    """Return whether the logits of the base estimator `name` depend on pretraining."""
    return name == FINETUNED or BASE_ESTIMATORS[name].matrix_name == MatrixName.EMBEDDINGS


def serialize_estimators(name: str, estimators: Sequence[Estimator]) -> dict[str, np.ndarray]:
    """Return the states of the fold models of the base estimator `name`, under keys `NAME.INDEX.KEY`."""
    return {
        f"{name}.{index}.{key}": array
        for index, estimator in enumerate(estimators)
        for key, array in estimator.to_state().items()
    }


def deserialize_estimators(name: str, arrays: Mapping[str, np.ndarray]) -> list[Estimator]:
    """Invert `serialize_estimators`. Keys with another name are ignored."""
    states: dict[int, dict[str, np.ndarray]] = defaultdict(dict)
    for full_key, array in arrays.items():
        if full_key.startswith(f"{name}."):
            _, index, key = full_key.split(".")
            states[int(index)][key] = array
    estimator_class = BASE_ESTIMATORS[name].estimator_class
    return [estimator_class.from_state(states[index]) for index in range(len(states))]


class EnsembleSpec(NamedTuple):
    """The definition of a method."""

    title: str
    base_estimators: tuple[str, ...]  # Keys of `BASE_ESTIMATORS`, or `FINETUNED`.
    description: str = ""  # A sentence for the report.


class MethodCatalog(NamedTuple):
    """The methods that are available for a target."""

    methods: dict[str, EnsembleSpec]  # By name, in the order of the report.
    user_method: str | None  # The method on all of the user's baseline and features and nothing else, if any.


_NAMED_AGGREGATES_METHOD = EnsembleSpec(
    "Aggregates",
    ("aggregates_lightgbm", "aggregates_ridge"),
    "Boosted trees and regressions on counts, sums, gaps and trends of the events; no network.",
)
_EVENT_METHODS = {
    # Aggregates cover only the most frequent values. Without TF-IDF, this reference would be too weak.
    "aggregates": _NAMED_AGGREGATES_METHOD._replace(
        base_estimators=(*_NAMED_AGGREGATES_METHOD.base_estimators, "tfidf")
    ),
    "tfidf": EnsembleSpec(
        "TF-IDF, logistic regression", ("tfidf",), "A regression on how often each value and word occurs; no network."
    ),
    "vectors_logistic": EnsembleSpec(
        "Embeddings, logistic regression", ("vectors_logistic",), "A regression on the pretrained embeddings."
    ),
    "vectors_forest": EnsembleSpec(
        "Embeddings, random forest", ("vectors_forest",), "A random forest on the pretrained embeddings."
    ),
    "vectors_lightgbm": EnsembleSpec(
        "Embeddings, LightGBM", ("vectors_lightgbm",), "Boosted trees on the pretrained embeddings."
    ),
}


def build_method_catalog(
    user_roles: Collection[str], has_finetuned: bool, named_inputs_only: bool = False
) -> MethodCatalog:
    """List the available methods.

    Args:
        user_roles: Which of "baseline" and "features" the samples have.
        has_finetuned: Whether the target has a fine-tuned model.
        named_inputs_only: Omit TF-IDF and the network, which read the events directly and not through the aggregates.
    """
    methods = _build_user_methods(user_roles)
    user_method = next(reversed(methods), None)
    methods |= {"aggregates": _NAMED_AGGREGATES_METHOD} if named_inputs_only else _EVENT_METHODS
    methods[WITHOUT_NETWORK] = EnsembleSpec(
        "Ensemble without the network",
        tuple(name for name in list_base_estimators(methods) if not uses_network(name)),
        "An ensemble of all the base learners that need no pretraining.",
    )
    if named_inputs_only:
        return MethodCatalog(methods, user_method)

    reference = methods[user_method or "aggregates"]
    augmented_name = "today+vectors" if user_method else "aggregates+vectors"
    augmented = EnsembleSpec(
        f"{reference.title} + embeddings",
        (*reference.base_estimators, *_EMBEDDING_ESTIMATORS),
        f"{reference.title}, stacked with a regression and boosted trees on the embeddings.",
    )
    methods[augmented_name] = augmented
    if has_finetuned:
        methods[FINETUNED] = EnsembleSpec(
            "Fine-tuned model", (FINETUNED,), "The network, trained further on the labels."
        )
        methods[f"{augmented_name}+{FINETUNED}"] = EnsembleSpec(
            f"{augmented.title} + fine-tuned model",
            (*augmented.base_estimators, FINETUNED),
            f"{reference.title}, stacked with the models on the embeddings and the fine-tuned network.",
        )
    methods[EVERYTHING] = EnsembleSpec(
        "Full ensemble",
        (*methods[WITHOUT_NETWORK].base_estimators, *_EMBEDDING_ESTIMATORS, *([FINETUNED] if has_finetuned else [])),
        f"The ensemble without the network, with the embeddings{' and the fine-tuned network' * has_finetuned}.",
    )
    return MethodCatalog(methods, user_method)


def list_base_estimators(methods: Mapping[str, EnsembleSpec]) -> tuple[str, ...]:
    """Return the distinct base estimators of `methods`, in order of first use."""
    return tuple(dict.fromkeys(name for method in methods.values() for name in method.base_estimators))


def _build_user_methods(user_roles: Collection[str]) -> dict[str, EnsembleSpec]:
    """Return the methods that read only the user's columns. The last one reads all of them."""
    methods = {}
    if MatrixName.BASELINE in user_roles:
        methods["baseline"] = EnsembleSpec(
            "Champion score", ("baseline",), "Your score, calibrated; its ranking is unchanged."
        )
    if MatrixName.FEATURES in user_roles:
        methods["features"] = EnsembleSpec(
            "Champion features",
            ("features_logistic", "features_lightgbm"),
            "A regression and boosted trees on your features.",
        )
    if len(methods) == 2:
        methods["today"] = EnsembleSpec(
            "Champion score and features",
            list_base_estimators(methods),
            "Your score stacked with the models on your features.",
        )
    return methods
