import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from lightgbm import LGBMClassifier
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline

from autorisk import InputError
from autorisk.sklearn import EventFeatures
from tests.fixtures.builders import ALL_FIELDS, TINY_OVERRIDES, make_random_events

EVENTS = make_random_events(80, 20)
SAMPLES = pd.DataFrame({"user": [f"u{index}" for index in range(80)], "at": "2024-06-01"}, index=range(100, 180))


def make_sources(events):
    return {"s": {"path": events, "time": "time", "fields": ALL_FIELDS}}


def make_transformer(events=EVENTS, **parameters):
    return EventFeatures(make_sources(events), user="user", as_of="at", **parameters)


def test_transformer_protocol():
    transformer = clone(make_transformer().set_output(transform="pandas"))
    with pytest.raises(NotFittedError):
        transformer.transform(SAMPLES)
    features = transformer.fit_transform(SAMPLES)
    assert list(features) == list(transformer.get_feature_names_out()) == list(transformer.dictionary_.name)
    assert features.index.equals(SAMPLES.index)
    restored = pickle.loads(pickle.dumps(transformer))
    pd.testing.assert_frame_equal(restored.transform(SAMPLES[5:2:-1]), features[5:2:-1], atol=1e-5)
    restored.set_params(sources=make_sources(EVENTS.assign(user=EVENTS.user + "x")))
    pd.testing.assert_frame_equal(restored.transform(SAMPLES.assign(user=SAMPLES.user + "x")), features, atol=1e-5)


@pytest.mark.parametrize("convert", [pa.table, pl.from_pandas])
def test_arrow_and_polars_match_pandas(convert):
    actual = make_transformer(convert(EVENTS)).fit_transform(convert(SAMPLES.reset_index(drop=True)))
    np.testing.assert_array_equal(actual, make_transformer().fit_transform(SAMPLES))


def test_fit_ignores_other_users_and_later_events():
    training_samples = SAMPLES[:50]
    is_visible = EVENTS.user.isin(training_samples.user) & (EVENTS.time < "2024-06-01")
    changed_events = EVENTS.assign(kind=EVENTS.kind.where(is_visible, "z"), amount=EVENTS.amount.where(is_visible, 1e6))
    expected = make_transformer().fit(training_samples)
    actual = make_transformer(changed_events).fit(training_samples)
    pd.testing.assert_frame_equal(actual.dictionary_, expected.dictionary_)
    actual.set_params(sources=make_sources(EVENTS))
    np.testing.assert_array_equal(actual.transform(SAMPLES), expected.transform(SAMPLES))


def test_fit_sees_events_up_to_last_sample():
    events = EVENTS.assign(kind=EVENTS.kind.where(EVENTS.time < "2024-04-01", "late"))
    samples = pd.concat([SAMPLES, SAMPLES.assign(at="2024-03-01")])
    assert "late" in set(make_transformer(events).fit(samples).dictionary_.value)


def test_pipeline_cross_validates():
    sums = EVENTS[EVENTS.time < "2024-06-01"].groupby("user").amount.sum()
    pipeline = make_pipeline(make_transformer(), LGBMClassifier(n_estimators=5, min_child_samples=5, verbose=-1))
    labels = sums[SAMPLES.user].to_numpy() > 0
    assert cross_val_score(pipeline, SAMPLES, labels, cv=2, scoring="roc_auc", error_score="raise").min() > 0.9


@pytest.mark.integration
def test_embeddings_follow_aggregates():
    transformer = make_transformer(embeddings=True, overrides=TINY_OVERRIDES).fit(SAMPLES[:50])
    features = pickle.loads(pickle.dumps(transformer)).set_output(transform="pandas").transform(SAMPLES[50:])
    embeddings = features.iloc[:, len(transformer.dictionary_) :]
    assert embeddings.columns[0] == "embedding_0"
    assert len(embeddings.drop_duplicates()) == 30


@pytest.mark.parametrize(("table", "message"), [(SAMPLES.to_numpy(), "is a ndarray"), (SAMPLES[["user"]], "'at'")])
def test_invalid_input_rejected(table, message):
    with pytest.raises(InputError, match=message):
        make_transformer().fit(table)
