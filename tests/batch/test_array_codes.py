import numpy as np
import pytest
import torch

from autorisk.batch import ArrayCodes

CODES = {
    "dense": ArrayCodes(np.array([5, 6, 7], np.int16)),
    "ragged": ArrayCodes(np.arange(5, dtype=np.int32), np.array([0, 2, 2, 5]), np.array([1, 0, 1]), np.eye(2)),
}


@pytest.mark.parametrize("codes", CODES.values(), ids=CODES)
def test_take_matches_tensor_codes(codes):
    event_indices = np.array([2, 1, 0, 2])
    result = codes.take(event_indices)
    expected = codes.to_tensors().take(torch.from_numpy(event_indices))
    np.testing.assert_equal(result, ArrayCodes.from_tensors(expected))
    assert result.event_count == expected.event_count == 4
    assert result.compute_event_indices().tolist() == expected.compute_event_indices().tolist()


@pytest.mark.filterwarnings("error")
def test_to_tensors_shares_read_only_memory_map(tmp_path):
    np.save(tmp_path / "values.npy", np.arange(6))
    values = np.asarray(np.load(tmp_path / "values.npy", mmap_mode="r"))
    assert ArrayCodes(values).to_tensors().values.data_ptr() == values.ctypes.data
