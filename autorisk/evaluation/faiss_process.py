"""A FAISS inverted-file (IVF) index that runs in a subprocess.

FAISS and torch each bundle an OpenMP runtime, and macOS aborts a process that initializes both. The subprocess
therefore runs this file as a script, which imports neither torch nor the rest of autorisk.

The protocol is raw arrays over stdin and stdout. The server first sends its list count (int64). Each request is the
probe count and the result count (int64) followed by the query (float32), and each response is the indices (int64).
"""

import math
import subprocess
import sys
import weakref
from pathlib import Path
from typing import IO, Self

import numpy as np
lazy import faiss

UNIT_VECTORS_FILE = "units.npy"
NORMS_FILE = "norms.npy"
_INDEX_FILE = "clusters.npy"
_COMMAND = [sys.executable, "-P", __file__]
_ADD_CHUNK_SIZE = 65_536
_TRAINING_VECTORS_PER_LIST = 40
_MAX_SUBQUANTIZERS = 256


class IvfIndexClient:
    """Starts and queries the subprocess for the index in a directory. Garbage collection stops the subprocess.

    Attributes:
        list_count: The number of inverted lists (`nlist` in FAISS).
    """

    def __init__(self, directory: Path) -> None:
        process = subprocess.Popen(
            [*_COMMAND, "serve", directory], stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE
        )
        weakref.finalize(self, _kill_process, process)
        assert process.stdin and process.stdout and process.stderr
        self._requests = process.stdin
        self._responses = process.stdout
        handshake = _read_array(self._responses, np.int64, 1)
        if not handshake.size:
            raise RuntimeError(f"FAISS could not open {directory}: {process.stderr.read().decode(errors='replace')}")
        self.list_count = int(handshake[0])

    @classmethod
    def build(cls, directory: Path) -> Self:
        """Index the non-zero vectors in `directory`, which has `UNIT_VECTORS_FILE` and `NORMS_FILE`."""
        subprocess.run([*_COMMAND, "build", directory], check=True)
        return cls(directory)

    def search(self, query: np.ndarray, probe_count: int, k: int) -> np.ndarray:
        """Return the indices of at most `k` approximate neighbors of the unit vector `query`.

        Only the `probe_count` inverted lists nearest to `query` are scanned.
        """
        _write_arrays(self._requests, np.array([probe_count, k], np.int64), query.astype(np.float32))
        indices = _read_array(self._responses, np.int64, k)
        return indices[indices >= 0]  # FAISS pads with -1, which would index the last vector.


def _kill_process(process: subprocess.Popen[bytes]) -> None:
    with process:  # Closes the pipes and waits for the exit.
        process.kill()


def _write_arrays(pipe: IO[bytes], *arrays: np.ndarray) -> None:
    pipe.write(b"".join(array.tobytes() for array in arrays))
    pipe.flush()


def _read_array(pipe: IO[bytes], dtype: type, count: int) -> np.ndarray:
    """Read `count` elements. The result is empty if the pipe is closed."""
    return np.frombuffer(pipe.read(count * np.dtype(dtype).itemsize), dtype)


def _build_index(directory: Path) -> None:
    """Write an IVF index with 4-bit product quantization, which builds much faster than a graph index."""
    unit_vectors = np.load(directory / UNIT_VECTORS_FILE, mmap_mode="r")
    # FAISS ranks by Euclidean distance, by which a zero vector would rank like a cosine similarity of 0.5.
    nonzero_indices = np.flatnonzero(np.load(directory / NORMS_FILE))
    width = unit_vectors.shape[1]
    list_count = max(1, round(len(nonzero_indices) ** 0.5 / 2))
    subquantizer_count = min(_MAX_SUBQUANTIZERS, math.ceil(width / 4) * 2)
    # The random rotation balances the variance between the subquantizers, and pads the width to a multiple of them.
    padded_width = math.ceil(width / subquantizer_count) * subquantizer_count
    index = faiss.index_factory(width, f"RR{padded_width},IVF{list_count},PQ{subquantizer_count}x4fsr")
    training_indices = np.random.default_rng(0).permutation(nonzero_indices)[: list_count * _TRAINING_VECTORS_PER_LIST]
    index.train(unit_vectors[np.sort(training_indices)])
    for start in range(0, len(nonzero_indices), _ADD_CHUNK_SIZE):
        chunk = nonzero_indices[start : start + _ADD_CHUNK_SIZE]
        index.add_with_ids(unit_vectors[chunk], chunk)
    np.save(directory / _INDEX_FILE, faiss.serialize_index(index))


def _serve_index(directory: Path) -> None:
    """Answer the requests of `IvfIndexClient.search` until stdin closes."""
    index = faiss.deserialize_index(np.load(directory / _INDEX_FILE, mmap_mode="r"))
    requests = sys.stdin.buffer
    responses = sys.stdout.buffer
    _write_arrays(responses, np.array([faiss.extract_index_ivf(index).nlist], np.int64))
    while (header := _read_array(requests, np.int64, 2)).size:
        probe_count, k = header.tolist()
        query = _read_array(requests, np.float32, index.d)
        parameters = faiss.SearchParametersIVF()
        parameters.nprobe = probe_count
        _, indices = index.search(query[None], k, params=parameters)
        _write_arrays(responses, indices)


if __name__ == "__main__":
    {"build": _build_index, "serve": _serve_index}[sys.argv[1]](Path(sys.argv[2]))
