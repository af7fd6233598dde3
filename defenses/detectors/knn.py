"""The k-nearest-neighbor verifier in Figure 2 of the verifier paper."""

from dataclasses import dataclass

import numpy as np

from bench.common.arrays import Array
from defenses.detectors.base import State, Training
from defenses.detectors.neighbors import compute_class_fractions, find_nearest_neighbors
from defenses.detectors.verifier import Verifier, flatten_pixels
from defenses.observation import Observation


@dataclass(frozen=True)
class Knn(Verifier):
    """The class fractions among the nearest training images in pixel space."""

    type_id = "Knn"
    depends_on_model = False

    neighbours: int = 100  # With few neighbors, most classes would tie at zero votes.
    side: int = 32

    def fit(self, training: Training) -> State:
        rows = flatten_pixels(training.seen.images, self.side)
        return {"rows": rows, "labels": training.labels, "classes": np.array(training.classes)}

    def predict_probabilities(self, state: State, seen: Observation) -> Array:
        queries = flatten_pixels(seen.images, self.side)
        _, indices = find_nearest_neighbors(state["rows"], queries, self.neighbours)
        return compute_class_fractions(state["labels"][indices], int(state["classes"]))
