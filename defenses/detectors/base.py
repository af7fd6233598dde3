"""The interface of detectors."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import ClassVar, NamedTuple

import numpy as np
from torch import Tensor

from bench.common.arrays import Array
from bench.common.validation import check_integer
from defenses.calibration import fit_logistic_regression
from defenses.observation import Activations, Observation

State = dict[str, Array]  # Plain arrays, so that saving needs no pickle. The keys are stored.


class Training(NamedTuple):
    """Clean labeled images, usually the classifier's training set."""

    seen: Observation
    labels: Array
    classes: int  # The class count.
    seed: int = 0
    # The classifier for float images in [0, 255], with a gradient if it has one.
    classify_differentiably: Callable[[Tensor], Activations] | None = None


class Examples(NamedTuple):
    """A detector's (N, features) outputs on the fit split."""

    clean: Array
    adversarial: Array  # Paired with `clean` by row.
    benign: Array  # Clean images with random noise or JPEG compression.


@dataclass(frozen=True)
class Detector(ABC):
    """A detector's settings. The fitted state is a separate value.

    An `int` field must be from 1 to the "maximum" in its metadata, by default 10,000.
    """

    depends_on_model: ClassVar[bool] = True  # If false, one state is reused for every classifier.
    forward_pass_count: ClassVar[int] = 1  # Of the classifier, per image in `stand_in`.
    fit_version: ClassVar[int] = 0  # Increment it when the same settings give another state.

    def __post_init__(self) -> None:
        for field in fields(self):
            if field.type in (int, "int"):
                maximum = field.metadata.get("maximum", 10_000)
                check_integer(field.name, getattr(self, field.name), maximum)

    @abstractmethod
    def fit(self, training: Training) -> State:
        """Return the state fitted to the clean images in `training`."""

    @abstractmethod
    def score(self, state: State, seen: Observation) -> Array:
        """Return (N,) scores of the images `seen`, higher for adversarial ones, or (N, features)
        for `fit_weights` to combine. An image's row must not depend on any other image."""

    def fit_weights(self, examples: Examples) -> Array:
        """Return the weights for `combine_features`, by logistic regression on `examples`."""
        return fit_logistic_regression(examples.clean, examples.adversarial)

    def combine_features(self, output: Array, weights: Array) -> Array:
        """Reduce the (N, features) `output` of `score` to (N,) scores with `weights`."""
        return output @ weights[:-1] + weights[-1]

    def compute_final_score(self, state: State, weights: Array | None, seen: Observation) -> Array:
        """Return (N,) scores of the images `seen`. `weights` is None if `score` returns (N,)."""
        output = np.asarray(self.score(state, seen))
        return output if weights is None else self.combine_features(output, weights)

    def stand_in(self, state: State, weights: Array | None, seen: Observation) -> Tensor | None:
        """Return the (N,) surrogate loss for the adaptive attack, or None if there is none. It is
        differentiable in `seen.images`, and decreases with the final score."""
        return None
