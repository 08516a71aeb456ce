import shutil
import tempfile

import pandas as pd
import pytest

import autorisk
from autorisk import InputError
from autorisk.data import small_store
from autorisk.scoring.repository import ScorerRepository
from tests.fixtures.mixed_batches import SCORE_OPTIONS, make_mixed_batch


def test_repeated_score_loads_and_writes_nothing(synthetic_run, synthetic_tables, monkeypatch):
    (sources, loans), _ = make_mixed_batch(synthetic_tables, 0)
    with monkeypatch.context() as patch:
        patch.setattr(small_store, "_MAX_ROW_COUNT", 0)
        expected = synthetic_run.score(sources=sources, samples=loans, **SCORE_OPTIONS).to_pandas()
    synthetic_run.score(sources=sources, samples=loans, **SCORE_OPTIONS)
    monkeypatch.delattr(ScorerRepository, "load")
    monkeypatch.delattr(tempfile, "mkdtemp")
    actual = synthetic_run.score(sources=sources, samples=loans, **SCORE_OPTIONS).to_pandas()
    pd.testing.assert_frame_equal(actual, expected)


def test_changed_scorer_loaded_again(synthetic_run, synthetic_tables, tmp_path):
    options = {"samples": synthetic_tables[1][:1], **SCORE_OPTIONS}
    synthetic_run.score(**options)
    run = autorisk.load(shutil.copytree(synthetic_run.path, tmp_path / "run"))
    run.score(**options)
    [directory] = ScorerRepository(run, None, SCORE_OPTIONS["method"]).list_directories()
    (directory / "scorer.safetensors").write_bytes(b"damaged")
    with pytest.raises(InputError, match=directory.name):
        run.score(**options)
