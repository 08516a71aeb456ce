import numpy as np
import pytest
import torch
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import RidgeClassifier
from sklearn.model_selection import cross_val_score

import autorisk
from autorisk.data.dataset import DataSelection
from autorisk.model.inputs.collate import collate_sequences
from tests.fixtures.builders import TINY_OVERRIDES, make_random_events, make_source_config, stack_vectors

pytestmark = pytest.mark.integration


def initialize_run(config, directory):
    return autorisk.train(config, directory / "run", [*TINY_OVERRIDES, "train.max_steps=0"])


def compute_blocks(run):
    """Return the TF-IDF, residual and summary blocks of the run's own samples."""
    with run.open_dataset(DataSelection()) as dataset:
        batch = collate_sequences(dataset.store, next(dataset.iter_sequences(256)))
    projection = run.model.count_projection
    return projection(batch).split(projection.block_widths, dim=1)


def test_tfidf_block_preserves_cosine_similarities(tmp_path):
    rows = make_random_events(3, 12)  # Too few users for a validation split.
    rows["kind"] = list("aaaaabbbbbcc" + "abbbbbbbbbbc" + "abcccccccccc")
    tfidf_block, _, _ = compute_blocks(initialize_run(make_source_config(rows, time="time"), tmp_path))
    actual = torch.nn.functional.normalize(tfidf_block)
    expected = TfidfVectorizer(analyzer=list, sublinear_tf=True).fit_transform(rows.groupby("user").kind.agg(list))
    np.testing.assert_allclose(actual @ actual.T, (expected @ expected.T).toarray(), atol=1e-4)


def test_summary_block_preserves_single_extreme_amount(tmp_path):
    rows = make_random_events(200, 100).assign(amount=lambda events: events.amount.abs() + 1)
    rows.loc[::200, "amount"] = -5
    run = initialize_run(make_source_config(rows, {"amount": "amount"}), tmp_path)
    _, _, summary_block = compute_blocks(run)
    is_overdrawn = (rows.groupby("user").amount.min() < 0).to_numpy()
    for features in (summary_block.numpy(), stack_vectors(run.embed())):
        assert cross_val_score(RidgeClassifier(1e-3), features, is_overdrawn).mean() > 0.98
