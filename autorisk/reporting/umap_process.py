"""The subprocess of `embedding_plot.project_to_3d`: replace the vectors in a .npy file with their 3-D UMAP layout."""

import sys

import numpy as np
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import normalize
lazy from umap import UMAP  # An optional dependency.

_NEIGHBOR_COUNT = 10


def compute_layout(vectors: np.ndarray) -> np.ndarray:
    """Map `vectors`, shape [row_count, width], to shape [row_count, 3], using exact nearest neighbors."""
    unit_vectors = normalize(vectors - vectors.mean(axis=0))
    distances, neighbors = NearestNeighbors(n_neighbors=_NEIGHBOR_COUNT).fit(unit_vectors).kneighbors(unit_vectors)
    reducer = UMAP(
        n_neighbors=_NEIGHBOR_COUNT,
        n_components=3,
        precomputed_knn=(neighbors, distances),
        init="pca",
        n_epochs=50,
        negative_sample_rate=3,
        random_state=0,
    )
    return reducer.fit_transform(unit_vectors)


if __name__ == "__main__":
    np.save(sys.argv[1], compute_layout(np.load(sys.argv[1])))
