import numpy as np
import pyarrow as pa
import pytest

from autorisk.utils.array_io import take_rows

ROW_INDICES = {"empty": [], "one_chunk": [170, 120, 170], "chunk_boundary": [101, 98, 99], "sparse": [299, 0, 150, 1]}


@pytest.mark.parametrize("row_indices", ROW_INDICES.values(), ids=ROW_INDICES)
def test_take_rows_preserves_requested_order(row_indices):
    values = [None if index % 7 == 0 else str(index) for index in range(300)]
    column = pa.chunked_array([values[:100], [], values[100:200], values[200:]], pa.string())
    result = take_rows(column, np.array(row_indices, np.int64))
    assert isinstance(result, pa.Array)
    assert result.to_pylist() == [values[index] for index in row_indices]
