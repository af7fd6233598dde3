"""Exact nearest-neighbor search."""

import numpy as np
from sklearn.neighbors import NearestNeighbors

from bench.common.arrays import Array


def find_nearest_neighbors(reference: Array, queries: Array, count: int) -> tuple[Array, Array]:
    """Return the Euclidean distances and indices of the rows of `reference` nearest to `queries`.

    Both are (N, min(count, len(reference))), sorted by distance.
    """
    search = NearestNeighbors(n_neighbors=min(count, len(reference)), algorithm="brute")
    search.fit(reference.astype(np.float32, copy=False))
    return search.kneighbors(queries.astype(np.float32, copy=False))


def compute_class_fractions(labels: Array, class_count: int) -> Array:
    """Return (N, class_count): the fraction of each class in each row of the (N, k) `labels`."""
    flat_indices = labels + class_count * np.arange(len(labels))[:, None]
    counts = np.bincount(flat_indices.ravel(), minlength=len(labels) * class_count)
    return counts.reshape(-1, class_count) / labels.shape[1]
