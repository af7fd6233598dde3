"""Objectives on one layer's output A, as their authors' releases define them."""

import math
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from attacks.objectives.logits import Objective, compute_log_odds_against, select_logits
from attacks.views.base import View
from attacks.views.pixelwise import Drop, Fade
from bench.common.validation import MAX_SAMPLE_COUNT, check_integer, check_number

REFERENCE_VALUE_COUNT = 3 * 224**2  # The image for which the default length of BFA is given.


class CleanFeatureProvider(NamedTuple):
    """The clean images, and functions of them. Features and importances have the layer's shape."""

    compute_feature: Callable[[], Tensor]
    # The mean, over a view's copies, of d score(logits, labels) / dA.
    compute_importance: Callable[[View, Callable[[Tensor, Tensor], Tensor]], Tensor]
    images: Tensor
    # At one point (N, C, H, W) per image: d score / dA, and the cross-entropy's input gradient.
    compute_importance_at: Callable[[Tensor, Callable[[Tensor, Tensor], Tensor]], Tensor]
    compute_loss_gradient_at: Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class FeatureObjective(Objective):
    """An objective that receives the output of `layer` and the matching rows of `prepare`."""

    layer: str = "auto"

    @property
    def gradients(self) -> int:
        """The number of gradient evaluations per image in `prepare`."""
        return 0

    @property
    def is_random(self) -> bool:
        """Whether `prepare` depends on the seed."""
        return self.gradients > 0

    @abstractmethod
    def prepare(self, clean: CleanFeatureProvider) -> Tensor:
        """Return the weights or mask for the `clean` images, in the layer's shape."""


@dataclass(frozen=True)
class _WeightedFeatureObjective(FeatureObjective):
    """-sum(W * A). The releases divide W by its norm, which cancels in every rule's scaling."""

    copies: int = 30

    def __call__(self, feature: Tensor, weights: Tensor) -> Tensor:
        return -(feature * weights).flatten(1).sum(1)

    @property
    def gradients(self) -> int:
        return self.copies


@dataclass(frozen=True)
class _ViewWeightedFeatureObjective(_WeightedFeatureObjective):
    """W is a mean over the copies of a view."""

    def __post_init__(self) -> None:
        self._build_view()  # Validates the settings.

    @abstractmethod
    def _build_view(self) -> View: ...


@dataclass(frozen=True)
class FeatureImportance(_ViewWeightedFeatureObjective):
    """FIA (Wang et al. 2021): W is the true logit's gradient, over images with values dropped."""

    type_id = "FeatureImportance"

    probability: float = 0.3

    def prepare(self, clean: CleanFeatureProvider) -> Tensor:
        return clean.compute_importance(self._build_view(), select_logits)

    def _build_view(self) -> View:
        return Drop(self.copies, self.probability)


@dataclass(frozen=True)
class NeuronAttribution(_ViewWeightedFeatureObjective):
    """NAA (Zhang et al. 2022): W is the true probability's gradient, along a noisy path to black.

    Positive and negative attributions have equal weight, so the black image's feature cancels.
    """

    type_id = "NeuronAttribution"

    sigma: float = 0.1

    def prepare(self, clean: CleanFeatureProvider) -> Tensor:
        return clean.compute_importance(self._build_view(), _compute_shifted_probability)

    def _build_view(self) -> View:
        return Fade(self.copies, self.sigma)


@dataclass(frozen=True)
class BlackBoxFeature(_WeightedFeatureObjective):
    """BFA (Wang et al. 2024): W is the true logit's gradient, summed over `copies` points. Each is
    the clean image plus the loss gradient at the previous point, scaled to the L2 norm `length`.

    On an image with fewer values than 3 x 224 x 224, `length` shrinks to keep the RMS per value.
    """

    type_id = "BlackBoxFeature"

    length: float = 28.0

    def __post_init__(self) -> None:
        check_integer("bfa copies", self.copies, MAX_SAMPLE_COUNT)
        check_number("bfa length", self.length)

    @property
    def gradients(self) -> int:
        return 2 * self.copies

    @property
    def is_random(self) -> bool:
        return False

    def prepare(self, clean: CleanFeatureProvider) -> Tensor:
        point, weights = clean.images, clean.images.new_zeros(())
        length = self.length * math.sqrt(min(1, point.shape[1:].numel() / REFERENCE_VALUE_COUNT))
        for _ in range(self.copies):
            gradient = clean.compute_loss_gradient_at(point)
            # On a confident model, the squares of the unscaled gradient would underflow.
            gradient = gradient / gradient.abs().amax((1, 2, 3), keepdim=True)
            direction = gradient / torch.linalg.vector_norm(gradient, dim=(1, 2, 3), keepdim=True)
            point = clean.images + length * direction.nan_to_num_(0, 0, 0)
            weights = weights + clean.compute_importance_at(point, select_logits)
        return weights


@dataclass(frozen=True)
class FeatureDisruption(FeatureObjective):
    """FDA (Ganeshan et al. 2019): log |A at low|^2 - log |A at high|^2, where high is at or above
    the clean feature's mean over channels."""

    type_id = "FeatureDisruption"

    def prepare(self, clean: CleanFeatureProvider) -> Tensor:
        feature = clean.compute_feature()
        return feature >= feature.mean(1, keepdim=True)

    def __call__(self, feature: Tensor, is_high: Tensor) -> Tensor:
        squares = feature.square()
        low, high = ((squares * mask).flatten(1).sum(1) + 1e-12 for mask in (~is_high, is_high))
        return low.log() - high.log()


def _compute_shifted_probability(logits: Tensor, labels: Tensor) -> Tensor:
    # p - 1. Near p = 1 this form keeps the gradient, which for p itself would round to zero.
    return -torch.sigmoid(compute_log_odds_against(logits, labels))
