import pytest
import torch

from autorisk.encoders.tiles import BandedMask


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("max_group_size", [1, 2, 16, 17, 33, 300])
def test_banded_mask_allows_only_pairs_within_group(is_causal, max_group_size):
    group_sizes = torch.randint(1, max_group_size + 1, (40,), generator=torch.Generator().manual_seed(0))
    group_ids = torch.repeat_interleave(torch.cat([group_sizes, torch.tensor([max_group_size])]))
    band = BandedMask.from_groups(group_ids, is_causal)

    chunks, window_positions, chunk_positions = (band.is_masked == 0).nonzero().T
    keys = band.key_indices[chunks, window_positions]
    queries = chunks * band.is_masked.shape[2] + chunk_positions
    allowed_pairs = torch.stack([queries, keys], dim=1)[queries < len(group_ids)]
    expected = group_ids[:, None] == group_ids
    assert sorted(allowed_pairs.tolist()) == (expected.tril() if is_causal else expected).nonzero().tolist()


def test_banded_mask_size_scales_linearly():
    def count_entries(tile_count):
        return BandedMask.from_groups(torch.arange(tile_count) // 125, is_causal=False).is_masked.numel()

    assert count_entries(8192) == 8 * count_entries(1024)
