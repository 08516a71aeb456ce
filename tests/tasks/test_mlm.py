import numpy as np
import pytest
import torch

import autorisk
from autorisk.tasks.mlm import Mlm
from tests.fixtures.builders import TINY_OVERRIDES, make_random_events, make_source_config
from tests.tasks.builders import build_sampler


def test_prepare_masks_and_replaces_expected_fractions(tmp_path):
    rows = make_random_events(100, 300).assign(kind=lambda events: events.index.astype(str))
    fields = {"kind": {"kind": "category", "min_count": 1, "max_values": 30_000}, "amount": "amount"}
    _, sampler = build_sampler(tmp_path, make_source_config(rows, fields, time="time"), [])
    totals = np.zeros(4)
    for batch_index in range(20):
        batch = sampler[batch_index]
        corrupted = Mlm(8).prepare(batch, np.random.default_rng(batch_index))
        [source] = batch.sources
        [targets] = corrupted.targets["mlm"]
        category, _, time = source.fields
        new_category, new_amount, new_time = corrupted.sources[0].fields
        is_selected = torch.isin(source.slot, targets.slots[targets.loss_mask])
        is_replaced = category.codes.values != new_category.codes.values
        totals += [len(is_selected), targets.loss_mask.sum(), new_category.mask.sum(), is_replaced.sum()]

        assert torch.equal(new_category.mask, new_amount.mask)
        assert torch.equal(new_category.mask, new_time.mask)
        assert not ((is_replaced | new_category.mask) & ~is_selected).any()
        assert torch.equal(time.codes.values, new_time.codes.values), "positional fields must not be replaced"
        target_indices = torch.searchsorted(source.slot, targets.slots)
        assert torch.equal(targets.codes[0].values, category.codes.values[target_indices])

    event_count, selected_count, masked_count, replaced_count = totals
    fractions = (selected_count / event_count, masked_count / selected_count, replaced_count / selected_count)
    assert fractions == pytest.approx((0.15, 0.8, 0.1), abs=0.008)


@pytest.mark.integration
def test_loss_zero_without_selected_events(tmp_path):
    config = make_source_config(make_random_events(), {"kind": "category", "note": "text"}, time="time")
    run = autorisk.train(config, tmp_path / "run", [*TINY_OVERRIDES, "tasks.mlm.share=1e-12"])
    assert run.summary["curve"][-1]["train_mlm_loss"] == 0
    assert np.isfinite(run.summary["validation_loss"]), "a non-finite gradient would have corrupted the weights"
