"""The verifier that Section 4.4 of the verifier paper proposes."""

from dataclasses import dataclass

from bench.common.arrays import Array
from defenses.detectors.base import State, Training
from defenses.detectors.trees import fit_forest, predict_forest_probabilities
from defenses.detectors.verifier import Verifier
from defenses.observation import Observation


@dataclass(frozen=True)
class FeatureForest(Verifier):
    """A random forest on the classifier's embedding."""

    type_id = "FeatureForest"

    trees: int = 100
    leaf: int = 1

    def fit(self, training: Training) -> State:
        return fit_forest(training.seen.layers[-1], training, self.trees, self.leaf)

    def predict_probabilities(self, state: State, seen: Observation) -> Array:
        return predict_forest_probabilities(state, seen.layers[-1])
