"""Verifiers: second classifiers whose top k classes must include the network's prediction."""

from abc import abstractmethod
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from attacks.core.images import get_image_size, resize
from bench.common.arrays import Array
from defenses.detectors.base import Detector, State
from defenses.observation import Observation


@dataclass(frozen=True)
class Verifier(Detector):
    @abstractmethod
    def predict_probabilities(self, state: State, seen: Observation) -> Array:
        """Return the verifier's (N, classes) probabilities for the images `seen`."""

    def score(self, state: State, seen: Observation) -> Array:
        return compute_rank_score(self.predict_probabilities(state, seen), seen.predictions)


def compute_ranks(probabilities: Array, classes: Array) -> Array:
    """Return the 1-based rank of each of the (N,) `classes` in its row of `probabilities`.

    Tied classes get their mean rank, so the result does not depend on the class order.
    """
    rounded = probabilities.round(9)  # Equal votes may have been summed in another order.
    selected = np.take_along_axis(rounded, classes[:, None], 1)
    return (rounded > selected).sum(1) + ((rounded == selected).sum(1) + 1) / 2


def compute_rank_score(probabilities: Array, classes: Array) -> Array:
    """Return the rank minus half the probability of each of the (N,) `classes`.

    This orders images of equal rank, and exceeds an integer k only for a class outside the top k.
    """
    selected = np.take_along_axis(probabilities.round(9), classes[:, None], 1)[:, 0]
    return compute_ranks(probabilities, classes) - selected / 2


def flatten_pixels(images: Tensor, max_side: int) -> Array:
    """Return uint8 (N, values): `images` downscaled to at most `max_side`, and flattened."""
    height, width = get_image_size(images)
    size = min(height, max_side), min(width, max_side)
    chunks = [resize(chunk.float(), size).round().byte() for chunk in images.split(256)]
    return torch.cat(chunks).flatten(1).numpy()
