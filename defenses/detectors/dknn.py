"""Deep k-nearest neighbors (Papernot and McDaniel 2018)."""

from dataclasses import dataclass

import numpy as np
from sklearn.preprocessing import normalize

from bench.common.arrays import Array
from defenses.detectors.base import Detector, State, Training
from defenses.detectors.neighbors import compute_class_fractions, find_nearest_neighbors
from defenses.observation import Observation


@dataclass(frozen=True)
class DeepKnn(Detector):
    """The fraction of an image's cosine neighbors, over all layers, outside their most frequent
    class. The credibility of Papernot and McDaniel is a decreasing function of this."""

    type_id = "DeepKnn"

    neighbours: int = 75

    def fit(self, training: Training) -> State:
        state = {"labels": training.labels, "classes": np.array(training.classes)}
        for index, layer in enumerate(training.seen.layers):
            center = state[f"centre_{index}"] = layer.mean(0, dtype=np.float64).astype(layer.dtype)
            state[f"rows_{index}"] = normalize(layer - center)
        return state

    def score(self, state: State, seen: Observation) -> Array:
        labels = []
        for index, layer in enumerate(seen.layers):
            queries = normalize(layer - state[f"centre_{index}"])
            _, indices = find_nearest_neighbors(state[f"rows_{index}"], queries, self.neighbours)
            labels.append(state["labels"][indices])
        return 1 - compute_class_fractions(np.hstack(labels), int(state["classes"])).max(1)
