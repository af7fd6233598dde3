"""The classifier's maximum softmax probability (Hendrycks and Gimpel 2017)."""

from dataclasses import dataclass

from torch import Tensor

from attacks.objectives.logits import compute_log_odds_against
from bench.common.arrays import Array
from defenses.detectors.base import Detector, State, Training
from defenses.observation import Observation


@dataclass(frozen=True)
class MaxSoftmax(Detector):
    """log((1 - p) / p) of the top probability p. Unlike p, it does not saturate into ties."""

    type_id = "MaxSoftmax"
    depends_on_model = False

    def fit(self, training: Training) -> State:
        return {}

    def score(self, state: State, seen: Observation) -> Array:
        return self.stand_in(state, None, seen).numpy()

    def stand_in(self, state: State, weights: Array | None, seen: Observation) -> Tensor:
        logits = seen.activations.logits.double()
        return compute_log_odds_against(logits, logits.argmax(1))
