"""Fitting of aggregates on small tables."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from autorisk.config import load_config
from autorisk.data.dataset import Dataset, build_dataset
from autorisk.features.aggregates import AggregateTransformer
from tests.fixtures.stores import build_test_store


class FittedAggregates(NamedTuple):
    transformer: AggregateTransformer
    dataset: Dataset
    frame: pd.DataFrame  # One row for each user.


def fit_aggregates(config, directory, as_of="2024-06-01"):
    dataset = build_dataset(load_config(config), build_test_store(config, directory), None, as_of)
    transformer = AggregateTransformer.fit(dataset, np.ones(len(dataset.samples), bool))
    return FittedAggregates(transformer, dataset, transform_to_frame(transformer, dataset))


def transform_to_frame(transformer, dataset):
    matrix = transformer.transform(dataset.store, dataset.iter_sequences(transformer.max_events))
    return pd.DataFrame(matrix, dataset.samples.user_ids.to_pylist(), [column.name for column in transformer.columns])
