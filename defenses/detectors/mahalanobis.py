"""Mahalanobis distance (Lee et al. 2018), without that paper's gradient step on the input."""

from dataclasses import dataclass

import numpy as np
from sklearn.covariance import ledoit_wolf
from sklearn.metrics import pairwise_distances_argmin_min

from bench.common.arrays import Array
from defenses.detectors.base import Detector, State, Training
from defenses.observation import Observation

MIN_VARIANCE = 1e-6  # Of any direction, relative to the features' mean variance.


@dataclass(frozen=True)
class Mahalanobis(Detector):
    """Per layer, the squared distance to the nearest class mean under a shared covariance.

    Ledoit-Wolf shrinkage keeps the covariance invertible at any scale, and with few images.
    """

    type_id = "Mahalanobis"

    def fit(self, training: Training) -> State:
        classes, labels = np.unique(training.labels, return_inverse=True)
        state = {}
        for index, layer in enumerate(training.seen.layers):
            rows = layer.astype(np.float64)
            means = np.stack([rows[labels == label].mean(0) for label in range(len(classes))])
            covariance, _ = ledoit_wolf(rows - means[labels], assume_centered=True)
            variances, directions = np.linalg.eigh(covariance)
            minimum = MIN_VARIANCE * (rows.var(0).mean() or 1)
            whiten = state[f"whiten_{index}"] = directions / np.sqrt(variances.clip(minimum))
            state[f"means_{index}"] = means @ whiten
        return state

    def score(self, state: State, seen: Observation) -> Array:
        distances = []
        for index, layer in enumerate(seen.layers):
            whitened = layer @ state[f"whiten_{index}"]
            distances.append(pairwise_distances_argmin_min(whitened, state[f"means_{index}"])[1])
        return np.stack(distances, 1) ** 2
