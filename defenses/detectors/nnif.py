"""Nearest-neighbor influence functions (Cohen et al. 2020), on the last layer only."""

from dataclasses import dataclass, field

import numpy as np
from sklearn.metrics import euclidean_distances
from sklearn.preprocessing import normalize

from bench.common.arrays import Array
from defenses.detectors.base import Detector, State, Training
from defenses.observation import Observation

DAMPING = 0.01  # Added to each factor of the Hessian, relative to its mean eigenvalue.
MAX_PAIRS_PER_CHUNK = 5_000_000  # Of (image, training image).


@dataclass(frozen=True)
class Nnif(Detector):
    """The ranks and distances, in the embedding, of the training images with the most positive
    and the most negative influence on the prediction.

    Influence is g^T H^-1 g_i for the last layer, whose loss gradient is (p - y) x [f, 1]. With H
    as the Kronecker product of E[diag(p) - p p^T] and E[f f^T], it is a product of two inner
    products. Cohen et al. estimate it for all layers, which takes minutes per image.
    """

    type_id = "Nnif"

    influential: int = field(default=50, metadata={"maximum": 1000})

    def fit(self, training: Training) -> State:
        embedding, p = training.seen.layers[-1], training.seen.probabilities
        inputs = _append_bias(embedding)
        outputs_inverse = _invert_damped(np.diag(p.mean(0)) - p.T @ p / len(p))
        return {
            "embedding": embedding,
            "errors": (_compute_errors(p, training.labels) @ outputs_inverse).astype(np.float32),
            "inputs_inverse": _invert_damped(inputs.T @ inputs / len(inputs)),
        }

    def score(self, state: State, seen: Observation) -> Array:
        embedding = seen.layers[-1]
        # The scale of the errors does not affect the ranking, and would underflow in fp32.
        errors = normalize(_compute_errors(seen.probabilities, seen.predictions), "max")
        chunk_size = max(1, MAX_PAIRS_PER_CHUNK // len(state["embedding"]))
        chunks = [slice(start, start + chunk_size) for start in range(0, len(errors), chunk_size)]
        return np.concatenate(
            [self._compute_features(state, embedding[chunk], errors[chunk]) for chunk in chunks]
        )

    def _compute_features(self, state: State, embedding: Array, errors: Array) -> Array:
        training_count = len(state["embedding"])
        count = min(self.influential, training_count)
        influence = _compute_influence(state, embedding, errors)
        distances = euclidean_distances(embedding, state["embedding"])
        sorted_distances, columns = np.sort(distances), []
        for sign in (-1, 1):
            indices = np.argpartition(sign * influence, count - 1)[:, :count]
            selected_distances = np.sort(np.take_along_axis(distances, indices, 1))
            ranks = np.stack(list(map(np.searchsorted, sorted_distances, selected_distances)))
            columns += [ranks / training_count, selected_distances]
        return np.hstack(columns)


def _compute_influence(state: State, embedding: Array, errors: Array) -> Array:
    """Return (N, training images): the loss decrease from upweighting each training image."""
    solved = (_append_bias(embedding) @ state["inputs_inverse"]).astype(np.float32)
    input_products = solved[:, :-1] @ state["embedding"].T + solved[:, -1:]
    return input_products * (errors.astype(np.float32) @ state["errors"].T)


def _compute_errors(probabilities: Array, labels: Array) -> Array:
    """Return p - y. The label's entry is summed from the others: p - 1 cancels for p near 1."""
    errors, label_entries = probabilities.copy(), (np.arange(len(labels)), labels)
    errors[label_entries] = 0
    errors[label_entries] = -errors.sum(1)
    return errors


def _append_bias(embedding: Array) -> Array:
    return np.hstack([embedding, np.ones((len(embedding), 1))])


def _invert_damped(matrix: Array) -> Array:
    scale = max(np.trace(matrix) / len(matrix), 1e-12)
    return np.linalg.inv(matrix + DAMPING * scale * np.eye(len(matrix)))
