"""Feature squeezing (Xu et al. 2018), without its third squeezer, non-local means."""

from dataclasses import dataclass, field

import numpy as np
import torch
from scipy.ndimage import median_filter
from torch import Tensor

from attacks.core.images import straight_through, to_uint8
from attacks.objectives.logits import compute_log_odds_against
from bench.common.arrays import Array
from defenses.detectors.base import Detector, State, Training
from defenses.observation import Observation


@dataclass(frozen=True)
class FeatureSqueezing(Detector):
    """The larger L1 change of the softmax under bit depth reduction and a median filter."""

    type_id = "FeatureSqueezing"
    depends_on_model = False
    forward_pass_count = 3

    bits: int = field(default=5, metadata={"maximum": 8})
    window: int = field(default=2, metadata={"maximum": 15})

    def fit(self, training: Training) -> State:
        return {}

    def score(self, state: State, seen: Observation) -> Array:
        changes = [
            Observation(squeezed, seen.classify).probabilities - seen.probabilities
            for squeezed in self._squeeze_images(seen.images)
        ]
        return np.abs(changes).sum(2).max(0)

    def stand_in(self, state: State, weights: Array | None, seen: Observation) -> Tensor:
        """Penalize low confidence: the softmax cannot change if one class dominates each input."""
        outputs = [seen.activations.logits]
        for squeezed in self._squeeze_images(seen.images.detach().byte()):
            outputs.append(seen.classify(straight_through(squeezed, seen.images)).logits)
        odds = [compute_log_odds_against(logits, outputs[0].argmax(1)) for logits in outputs]
        return torch.stack(odds).logsumexp(0)

    def _squeeze_images(self, images: Tensor) -> tuple[Tensor, Tensor]:
        max_value = 2**self.bits - 1
        lookup_table = to_uint8((torch.arange(256) * max_value / 255).round() / max_value).numpy()
        median = median_filter(images.numpy(), self.window, axes=(2, 3))
        return torch.from_numpy(lookup_table[images.numpy()]), torch.from_numpy(median)
