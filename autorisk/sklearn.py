"""`EventFeatures`, a scikit-learn transformer from sample keys to the features of their event histories."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, validate_data

from autorisk.api.run import Run
from autorisk.api.train import train
from autorisk.config import Config, load_config
from autorisk.data.dataset import DataSelection
from autorisk.data.samples import SampleKeys, read_samples
from autorisk.downstream.feature_extractor import FeatureExtractor, fit_extractor, load_extractor
from autorisk.errors import InputError
from autorisk.io.readers.memory import to_arrow_table
from autorisk.utils.directory_contents import read_directory_contents, write_directory_contents
from autorisk.utils.temporary_directory import create_temporary_directory

__all__ = ["EventFeatures"]


class EventFeatures(TransformerMixin, BaseEstimator):
    """Computes the named aggregates, and optionally the embedding, of each row's events before its observation date.

    `fit` reads no labels, and learns only from the events that its own rows see. Events are read again in every call,
    so `set_params(sources=...)` applies a fitted transformer to new events.

    Args:
        sources: The `sources` section of a config. A `path` may be a pandas, polars or Arrow table. A source's `user`
            defaults to this transformer's.
        user: The column of `X` with the user ids.
        as_of: The column of `X` with the observation dates. If None, every row sees its user's whole history.
        embeddings: Also pretrain a network in `fit`, and append its embedding to the aggregates.
        overrides: Other config keys, such as `train.max_steps=100` or `scorer.windows=[7d, 30d]`.

    Attributes:
        dictionary_: The data dictionary of the aggregates, as a pandas DataFrame with one row for each.
        embedding_width_: The number of embedding columns, which is 0 without `embeddings`.
    """

    def __init__(
        self,
        sources: Mapping[str, Mapping[str, Any]],
        *,
        user: str,
        as_of: str | None,
        embeddings: bool = False,
        overrides: Sequence[str] = (),
    ) -> None:
        self.sources = sources
        self.user = user
        self.as_of = as_of
        self.embeddings = embeddings
        self.overrides = overrides

    def fit(self, X: Any, y: Any = None) -> Self:
        """Fit the vocabularies and select the aggregates.

        Args:
            X: A pandas, polars or Arrow table with the columns `user` and `as_of`. Other columns are ignored.
            y: Ignored.
        """
        config = self._build_config(X)
        validate_data(self, X, skip_check_array=True)
        assert config.samples
        samples = read_samples(config.samples)
        _restrict_sources(config, pc.unique(samples.user_ids).to_pylist())
        if self.embeddings:
            with create_temporary_directory() as directory:
                run = train(config, directory / "run")
                self._store_model(load_extractor(run))
                with run.open_dataset(DataSelection()) as dataset:
                    self.embedding_width_ = run.embedder.embed(dataset.select(slice(1))).vectors.shape[1]
        else:
            # Fitting sees a user's events up to their first sample, so only the last one is retained.
            config.samples.path = config.samples.path.take(_find_last_samples(samples))
            with fit_extractor(config) as extractor:
                self._store_model(extractor)
            self.embedding_width_ = 0
        return self

    def transform(self, X: Any) -> np.ndarray:
        """Return float32 features of shape [row_count, feature_count], with NaN where an aggregate is undefined."""
        check_is_fitted(self)
        selection = DataSelection(self._build_config(X))
        validate_data(self, X, reset=False, skip_check_array=True)
        with create_temporary_directory() as directory:
            write_directory_contents(self._model_contents, directory)
            return self._compute_features(directory, selection)

    def get_feature_names_out(self, input_features: Sequence[str] | None = None) -> np.ndarray:
        """Return the output columns' names: the aggregates, then `embedding_0` and so on. The argument is ignored."""
        check_is_fitted(self)
        embedding_names = [f"embedding_{index}" for index in range(self.embedding_width_)]
        return np.array([*self.dictionary_["name"], *embedding_names], dtype=object)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.string = True
        tags.input_tags.two_d_array = False
        tags.transformer_tags.preserves_dtype = []
        return tags

    def _build_config(self, X: Any) -> Config:
        sources = {name: {"user": self.user, **source} for name, source in self.sources.items()}
        key_columns = [self.user] if self.as_of is None else [self.user, self.as_of]
        samples = {"path": _select_columns(X, key_columns), "user": self.user, "as_of": self.as_of}
        return load_config({"sources": sources, "samples": samples}, self.overrides)

    def _store_model(self, extractor: FeatureExtractor) -> None:
        self._model_contents = read_directory_contents(extractor.model_directory)
        self.dictionary_ = extractor.build_dictionary().to_pandas()

    def _compute_features(self, model_directory: Path, selection: DataSelection) -> np.ndarray:
        extractor = FeatureExtractor(model_directory)
        with extractor.open_dataset(selection) as dataset:
            aggregates = extractor.compute_matrix(dataset)
            if not self.embedding_width_:
                return aggregates
            return np.hstack([aggregates, Run(model_directory).embedder.embed(dataset).vectors])


def _select_columns(table: Any, names: list[str]) -> pa.Table:
    """Return the columns `names` of a pandas, polars or Arrow table."""
    if not hasattr(table, "__arrow_c_stream__") or not hasattr(table, "columns"):
        raise InputError(f"X: is a {type(table).__name__}; pass a pandas, polars or Arrow table with columns {names}")
    available_names = table.column_names if isinstance(table, pa.Table) else list(table.columns)
    for name in names:
        if name not in available_names:
            raise InputError(f"X: has no column {name!r}; add it, or change `user` or `as_of`")
    selected = table[names].reset_index(drop=True) if isinstance(table, pd.DataFrame) else table.select(names)
    keys = to_arrow_table("X", selected)
    # polars exports string views, which `take` does not support.
    return keys.cast(
        pa.schema(
            field.with_type(pa.large_string()) if field.type == pa.string_view() else field for field in keys.schema
        )
    )


def _restrict_sources(config: Config, user_ids: list[str]) -> None:
    """Add to each source a filter that retains only the events of `user_ids`."""
    for source in config.sources.values():
        allowed_ids = set(source.where.get(source.user, user_ids))
        source.where = source.where | {source.user: [user_id for user_id in user_ids if user_id in allowed_ids]}


def _find_last_samples(samples: SampleKeys) -> np.ndarray:
    """Return the index of each user's sample with the latest cutoff time."""
    order = np.argsort(samples.cutoff_times, kind="stable")[::-1]
    _, first_positions = np.unique(samples.factorize_users()[order], return_index=True)
    return np.sort(order[first_positions])
