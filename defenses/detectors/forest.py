"""The random forest verifier of the verifier paper."""

from dataclasses import dataclass

from bench.common.arrays import Array
from defenses.detectors.base import State, Training
from defenses.detectors.trees import fit_forest, predict_forest_probabilities
from defenses.detectors.verifier import Verifier, flatten_pixels
from defenses.observation import Observation


@dataclass(frozen=True)
class Forest(Verifier):
    """A random forest on pixels, with scikit-learn's defaults (Alkhowaiter et al. 2023)."""

    type_id = "Forest"
    depends_on_model = False
    fit_version = 1

    trees: int = 100
    leaf: int = 1  # The minimum number of images in a leaf.
    side: int = 32  # Larger images are downscaled to this size.

    def fit(self, training: Training) -> State:
        rows = flatten_pixels(training.seen.images, self.side)
        return fit_forest(rows, training, self.trees, self.leaf)

    def predict_probabilities(self, state: State, seen: Observation) -> Array:
        return predict_forest_probabilities(state, flatten_pixels(seen.images, self.side))
