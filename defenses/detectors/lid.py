"""Local intrinsic dimensionality (Ma et al. 2018)."""

from dataclasses import dataclass, field

import numpy as np

from bench.common.arrays import Array
from defenses.detectors.base import Detector, State, Training
from defenses.detectors.neighbors import find_nearest_neighbors
from defenses.observation import Observation

DUPLICATE_TOLERANCE = 1e-3  # A neighbor within this fraction of the k-th distance is a duplicate.


@dataclass(frozen=True)
class Lid(Detector):
    """Per layer, -1 / mean(log(r_i / r_k)) over the distances to the k nearest of `reference`
    training images. Ma et al. use the image's batch, but a score must not depend on the batch."""

    type_id = "Lid"

    neighbours: int = 20
    reference: int = field(default=1000, metadata={"maximum": 10**7})

    def fit(self, training: Training) -> State:
        rng = np.random.default_rng(training.seed % 2**64)
        indices = rng.permutation(len(training.labels))[: self.reference]
        return {f"rows_{index}": layer[indices] for index, layer in enumerate(training.seen.layers)}

    def score(self, state: State, seen: Observation) -> Array:
        columns = []
        for index, layer in enumerate(seen.layers):
            distances, _ = find_nearest_neighbors(state[f"rows_{index}"], layer, self.neighbours)
            columns.append(estimate_dimensionality(distances, maximum=layer.shape[1]))
        return np.stack(columns, 1)


def estimate_dimensionality(distances: Array, maximum: int) -> Array:
    """Return (N,) estimates from sorted (N, k) `distances`, excluding duplicates of the image.

    Equidistant neighbors give `maximum`.
    """
    distances = distances.astype(np.float64)
    farthest = distances[:, -1:]
    is_distinct = distances > DUPLICATE_TOLERANCE * farthest
    ratios = np.divide(distances, farthest, out=np.ones_like(distances), where=is_distinct)
    inverse_dimension = -np.log(ratios).sum(1) / is_distinct.sum(1).clip(1)
    return 1 / inverse_dimension.clip(1 / maximum)
