"""Tree ensembles fitted with LightGBM: gradient boosting and a random forest. See `Estimator` for the arguments."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from scipy import sparse
from scipy.special import ndtri
from threadpoolctl import threadpool_limits
lazy import lightgbm
lazy from scipy.stats import rankdata

from autorisk.estimators.base import ColumnInfo, Matrix, SampleWeight, encode_targets
from autorisk.estimators.cross_validation import assign_folds
from autorisk.estimators.imputation import Imputer
from autorisk.estimators.row_views import RowView, subsample_rows
from autorisk.utils.concurrency import thread_map
from autorisk.utils.ragged import compute_offsets

# Features are preselected: with few labels, most features of a wide matrix only offer splits on noise.
_MIN_SELECTED_FEATURES = 80
_ROWS_PER_SELECTED_FEATURE = 4
_MIN_ROWS_FOR_EARLY_STOPPING = 8000  # With fewer, the validation rows cost more than a fitted round count gains.
_EARLY_STOPPING_ROUNDS = 40
_EARLY_STOPPING_FOLD_COUNT = 8  # One of them is the validation set.
_MAX_BOOSTING_ROUNDS = 1000
_PREDICTION_CHUNK_SIZE = 2048  # Rows for one thread.
# The bins are fitted on a sample of the rows, for which LightGBM takes 12 bytes a value.
_BIN_SAMPLE_CELLS = 6_000_000
_MIN_BIN_SAMPLE_ROWS = 5000
_MAX_BIN_SAMPLE_ROWS = 20_000


def load_lightgbm() -> str:
    """Load LightGBM and its OpenMP runtime, and return its version. Thread limits apply only to loaded libraries."""
    return lightgbm.__version__


@dataclass
class TreeEnsemble:
    """LightGBM models in their text format.

    Attributes:
        imputer: Selects the columns of the input matrix that the models read, and fills unexpected missing values.
        models_json: The UTF-8 bytes of a JSON list of model strings.
        is_regression: Whether the models predict a numeric target, and not class probabilities.
    """

    imputer: Imputer
    models_json: np.ndarray
    is_regression: bool

    probability_offset: ClassVar[float] = 1e-5  # Added before taking the logarithm.

    @classmethod
    def _from_boosters(cls, imputer: Imputer, boosters: list[lightgbm.Booster], output_count: int) -> Self:
        text = json.dumps([booster.model_to_string() for booster in boosters])
        return cls(imputer, np.frombuffer(text.encode(), np.uint8), is_regression=output_count == 1)

    def to_state(self) -> dict[str, np.ndarray]:
        return {
            **self.imputer.to_state(),
            "models_json": self.models_json,
            "is_regression": np.array([self.is_regression]),
        }

    @classmethod
    def from_state(cls, state: Mapping[str, np.ndarray]) -> Self:
        return cls(Imputer.from_state(state), state["models_json"], bool(state["is_regression"].item()))

    @cached_property
    def boosters(self) -> list[lightgbm.Booster]:
        """The models, parsed on first use."""
        return _parse_boosters(tuple(self._decode_model_strings()))

    def predict_logits(self, x: Matrix) -> np.ndarray:
        boosters = self.boosters

        def predict_chunk(start: int) -> np.ndarray:
            chunk = self._select_features(x[start : start + _PREDICTION_CHUNK_SIZE])
            return np.column_stack([booster.predict(chunk, num_threads=1) for booster in boosters])

        chunk_starts = range(0, x.shape[0] or 1, _PREDICTION_CHUNK_SIZE)
        predictions = np.concatenate(list(thread_map(predict_chunk, chunk_starts)))
        if self.is_regression:
            return predictions
        probabilities = np.column_stack([1 - predictions, predictions]) if predictions.shape[1] == 1 else predictions
        return np.log(probabilities.clip(0) + self.probability_offset)

    def _decode_model_strings(self) -> list[str]:
        return json.loads(self.models_json.tobytes())

    def _select_features(self, x: Matrix) -> Matrix:
        if sparse.issparse(x):  # The legacy aggregates are sparse.
            return sparse.csr_matrix(x[:, self.imputer.feature_indices])
        return self.imputer.transform(x)


class _LeafContributions(NamedTuple):
    """What the path to each leaf contributes, with the leaves of all trees numbered consecutively."""

    tree_offsets: np.ndarray  # The index of each tree's first leaf, shape [tree_count].
    matrix: sparse.csr_array  # Shape [leaf_count, selected feature count].


class GradientBoosting(TreeEnsemble):
    """Gradient-boosted trees, with hyperparameters that scale with the number of rows."""

    @classmethod
    def fit(
        cls,
        x: Matrix,
        y: np.ndarray,
        groups: np.ndarray,
        output_count: int,
        seed: int,
        sample_weight: SampleWeight = None,
        columns: ColumnInfo | None = None,
    ) -> Self:
        row_count = len(y)
        max_feature_count = max(_MIN_SELECTED_FEATURES, x.shape[1] // 3, row_count // _ROWS_PER_SELECTED_FEATURE)
        feature_indices = _select_correlated_features(x, y, output_count, max_feature_count)
        columns = columns or ColumnInfo.create_default(x.shape[1])
        imputer = Imputer.fit(x, feature_indices, columns.missing_indicators, seed)
        if sample_weight is None:
            sample_weight = np.ones(row_count)

        speedup = 1 if output_count <= 2 else 2  # A multiclass round grows one tree for each class.
        features_per_tree = max(12, 0.2 * len(feature_indices)) / speedup
        parameters = _build_common_parameters(seed, len(feature_indices), features_per_tree) | {
            "objective": {1: "regression", 2: "binary"}.get(output_count, "multiclass"),
            "num_class": output_count if output_count > 2 else 1,
            "learning_rate": speedup * float(np.interp(row_count, [300, 4000, 20_000], [0.025, 0.035, 0.06])),
            "num_leaves": int(np.interp(row_count, [300, 4000, 100_000], [5, 10, 31])),
            "min_data_in_leaf": int(np.clip(row_count // 20, 2, 30)),
            "lambda_l2": float(np.clip(row_count / 40, 1, 20)),
            "bagging_fraction": 0.7,
        }
        if columns.directions.any():
            parameters["monotone_constraints"] = columns.directions[feature_indices].tolist()
        bins = _fit_bins(x, imputer, parameters, seed)

        def build_dataset(mask: np.ndarray) -> lightgbm.Dataset:
            rows = _stream_rows(RowView(x, np.flatnonzero(mask)), imputer)
            return lightgbm.Dataset(rows, y[mask], reference=bins, weight=sample_weight[mask], params=parameters)

        if row_count < _MIN_ROWS_FOR_EARLY_STOPPING:
            round_count = int(np.interp(row_count, [300, 4000], [200, 280])) // speedup
            booster = lightgbm.train(parameters, build_dataset(np.ones(row_count, bool)), round_count)
        else:
            strata = np.zeros((row_count, 1), np.int64)
            is_validation = assign_folds(groups, strata, _EARLY_STOPPING_FOLD_COUNT, seed) == 0
            training = build_dataset(~is_validation)
            validation = build_dataset(is_validation)
            stopping = lightgbm.early_stopping(_EARLY_STOPPING_ROUNDS, verbose=False)
            booster = lightgbm.train(parameters, training, _MAX_BOOSTING_ROUNDS, [validation], callbacks=[stopping])
        return cls._from_boosters(imputer, [booster], output_count)

    def compute_contributions(self, x: np.ndarray, contrast: np.ndarray) -> np.ndarray:
        """Attribute `predict_logits(x) @ contrast` to the features with Saabas's method, up to a constant.

        Each split on a row's path changes the expected output, and that change is attributed to the split's feature.
        This costs one prediction, whereas TreeSHAP costs dozens.
        """
        row_count = len(x)
        tree_offsets, leaf_contributions = self._leaf_contributions
        local_leaves = self.boosters[0].predict(self._select_features(x), pred_leaf=True, num_threads=1)
        leaf_indices = np.reshape(local_leaves, (row_count, -1)) + tree_offsets
        tree_count = leaf_indices.shape[1]
        # Multiclass trees cycle through the classes. Binary and regression trees all belong to the last output.
        tree_coefficients = np.resize(contrast if len(contrast) > 2 else contrast[-1:], tree_count).astype(np.float32)
        leaf_coefficients = sparse.csr_array(
            (np.tile(tree_coefficients, row_count), leaf_indices.ravel(), np.arange(row_count + 1) * tree_count),
            (row_count, leaf_contributions.shape[0]),
        )
        contributions = leaf_coefficients @ leaf_contributions
        column_indices = self.imputer.feature_indices[contributions.indices]
        return sparse.csr_array((contributions.data, column_indices, contributions.indptr), x.shape).toarray()

    @cached_property
    def _leaf_contributions(self) -> _LeafContributions:
        [model_string] = self._decode_model_strings()

        def read_array(key: str, dtype: type = np.int64) -> np.ndarray:
            """Concatenate the values of `key` over all trees."""
            return np.array(" ".join(re.findall(rf"^{key}=(.*)$", model_string, re.MULTILINE)).split(), dtype)

        # Nodes are numbered across trees: all the leaves, then all the splits.
        leaf_counts = read_array("num_leaves")
        total_leaf_count = leaf_counts.sum()
        split_features = read_array("split_feature")
        node_values = np.append(read_array("leaf_value", float), read_array("internal_value", float))
        leaf_offsets = compute_offsets(leaf_counts)
        split_offsets = total_leaf_count + compute_offsets(leaf_counts - 1)
        split_trees = np.repeat(np.arange(len(leaf_counts)), leaf_counts - 1)
        parents = np.full(len(node_values), -1)
        for children in (read_array("left_child"), read_array("right_child")):
            is_leaf = children < 0  # LightGBM writes leaf i as ~i.
            child_nodes = np.where(
                is_leaf, leaf_offsets[split_trees] + ~children, split_offsets[split_trees] + children
            )
            parents[child_nodes] = total_leaf_count + np.arange(len(children))

        # Ascend from all leaves at once, one level in each iteration.
        matrix = sparse.csr_array((total_leaf_count, len(self.imputer.feature_indices)), dtype=np.float32)
        leaves = nodes = np.arange(total_leaf_count)
        while (has_parent := parents[nodes] >= 0).any():
            leaves = leaves[has_parent]
            nodes = nodes[has_parent]
            deltas = (node_values[nodes] - node_values[parents[nodes]]).astype(np.float32)
            features = split_features[parents[nodes] - total_leaf_count]
            matrix += sparse.csr_array((deltas, (leaves, features)), matrix.shape)
            nodes = parents[nodes]
        return _LeafContributions(leaf_offsets, matrix)


class RandomForest(TreeEnsemble):
    """One-vs-rest regression forests, whose leaves hold the frequency of the class."""

    probability_offset = 0.002  # A frequency of 0 in a few leaves does not mean a probability of 0.

    @classmethod
    def fit(
        cls,
        x: Matrix,
        y: np.ndarray,
        groups: np.ndarray,
        output_count: int,
        seed: int,
        sample_weight: SampleWeight = None,
        columns: ColumnInfo | None = None,
    ) -> Self:
        feature_count = x.shape[1]
        parameters = _build_common_parameters(seed, feature_count, 1.5 * feature_count**0.5) | {
            "boosting": "rf",
            "objective": "regression",
            "num_leaves": 63,
            "min_data_in_leaf": 5,
            "bagging_fraction": min(0.632, 10_000 / len(y)),
        }
        if output_count == 1:
            targets = [y]
        else:
            class_indices = [1] if output_count == 2 else list(range(output_count))
            targets = [y == class_index for class_index in class_indices]
        columns = ColumnInfo.create_default(feature_count)
        imputer = Imputer.fit(x, np.arange(feature_count), columns.missing_indicators, seed)
        bins = _fit_bins(x, imputer, parameters, seed)
        dataset = lightgbm.Dataset(_stream_rows(x, imputer), reference=bins, weight=sample_weight, params=parameters)
        tree_count = max(30, 200 // max(output_count, 2))
        boosters = [lightgbm.train(parameters, dataset.set_label(target), tree_count) for target in targets]
        return cls._from_boosters(imputer, boosters, output_count)


@lru_cache(32)
def _parse_boosters(model_strings: tuple[str, ...]) -> list[lightgbm.Booster]:
    """Parse models. The result is cached, because each call of `Run.score` loads the scorer again."""
    load_lightgbm()
    with threadpool_limits(1, "openmp"):  # On macOS, a second OpenMP thread pool beside torch's crashes.
        return [lightgbm.Booster(model_str=model_string) for model_string in model_strings]


def _fit_bins(x: Matrix, imputer: Imputer, parameters: dict[str, Any], seed: int) -> lightgbm.Dataset:
    """Return a dataset of some rows of `x`, whose bins the training and validation datasets take by reference."""
    sample_size = int(np.clip(_BIN_SAMPLE_CELLS // x.shape[1], _MIN_BIN_SAMPLE_ROWS, _MAX_BIN_SAMPLE_ROWS))
    sample = imputer.transform(x[subsample_rows(x.shape[0], sample_size, seed)])
    return lightgbm.Dataset(sample, params=parameters).construct()


def _stream_rows(x: Matrix, imputer: Imputer) -> lightgbm.Sequence:
    """Let LightGBM read `x` a chunk at a time, so that only its binned copy, of one byte a value, is in memory."""

    class RowStream(lightgbm.Sequence):  # Defined here, because LightGBM is imported lazily.
        def __len__(self) -> int:
            return x.shape[0]

        def __getitem__(self, rows: Any) -> np.ndarray:
            return imputer.transform(x[rows])

    return RowStream()


def _select_correlated_features(x: Matrix, y: np.ndarray, output_count: int, max_count: int) -> np.ndarray:
    """Return the sorted indices of the features whose normal scores, signed or absolute, correlate most with `y`."""
    if max_count >= x.shape[1]:
        return np.arange(x.shape[1])
    x = x[:]
    quantiles = rankdata(x, axis=0, nan_policy="omit") / (1 + (~np.isnan(x)).sum(axis=0))
    normal_scores = np.nan_to_num(ndtri(quantiles))
    targets = encode_targets(y, output_count)
    centered_targets = targets - targets.mean(axis=0)
    relevances = [
        # The offset keeps rare flags from ranking first.
        np.linalg.norm(terms.T @ centered_targets, axis=1) / (terms.std(axis=0) + 0.2)
        for terms in (normal_scores, np.abs(normal_scores))
    ]
    return np.sort(np.argsort(-np.maximum(*relevances), kind="stable")[:max_count])


def _build_common_parameters(seed: int, feature_count: int, features_per_tree: float) -> dict[str, Any]:
    return {
        "feature_fraction": min(0.8, max(features_per_tree / feature_count, 0.05)),
        "bagging_freq": 1,
        "max_bin": 63 if feature_count > 100 else 255,
        "feature_pre_filter": False,
        "force_col_wise": True,
        "deterministic": True,
        "num_threads": 1,  # The folds are fitted in parallel.
        "seed": seed % 2**31,
        "verbosity": -1,
    }
