"""An adaptive attack: cause a misclassification while the detector's score stays under threshold.

Two methods minimize a classification loss and a differentiable surrogate loss for the detector's
score. Success is measured only with the exact classifier and detector, on the 8-bit image.

- Joint PGD targets one wrong class, and descends a weighted sum of both losses. Against a pixel
  verifier, the target is the verifier's most probable wrong class, and no surrogate loss is needed.
  Against other detectors, the target is the guide's class.
- Orthogonal PGD (Bryniarski et al. 2022) is untargeted. It descends one loss at a time, along the
  component of its gradient that is orthogonal to the gradient of the other.

The surrogate loss is the detector's `stand_in`, or else the distance from the guide's activations
(Sabour et al. 2016).
The guide is the nearest clean image of another class that the detector accepts.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from attacks.budgets import Linf
from attacks.core.images import to_float
from attacks.objectives.logits import CrossEntropy, compute_log_odds_against, compute_margin
from attacks.rules.base import normalize_gradient
from bench.common.arrays import Array
from defenses.detectors.base import Detector, State
from defenses.detectors.verifier import Verifier
from defenses.observation import Activations, Observation, round_to_8_bits

CHECK_INTERVAL_STEPS = 5
INITIAL_STEP_SIZE, FINAL_STEP_SIZE = 1 / 8, 1 / 32  # Fractions of eps.
MOMENTUM_DECAY = 0.75
# Multiplies the surrogate loss weight while the target class is predicted, and else divides it.
LOSS_WEIGHT_FACTOR = 1.5
MIN_LOGIT_MARGIN = 0.05  # By which orthogonal PGD requires a wrong class to lead.
PARALLEL_TOLERANCE = 1e-3  # Relative to the gradient's mean magnitude.


class CalibratedDetector(NamedTuple):
    """A detector with its fitted state, feature weights and threshold."""

    detector: Detector
    state: State
    weights: Array | None
    threshold: float

    def compute_scores(self, observation: Observation) -> Array:
        """Return the (N,) final scores of the images in `observation`."""
        return self.detector.compute_final_score(self.state, self.weights, observation)


class _BestImages:
    """The strongest result so far for each of the uint8 `images`: the misclassified one with the
    lowest score. An image is `active` until the detector accepts that result."""

    def __init__(self, attack: "AdaptiveAttack", images: Tensor, labels: Tensor) -> None:
        self._attack, self.labels = attack, labels
        self.clean, self.images = to_float(images), images.clone()
        self.active = torch.arange(len(labels))
        self._scores = torch.full((len(labels),), math.inf, dtype=torch.float64)

    def update(self, pixels: Tensor) -> None:
        """Evaluate the active rows of the float `pixels`, and store those that are no weaker."""
        rows, calibrated = self.active, self._attack.calibrated
        if not len(rows):
            return
        images = Linf(self._attack.eps).quantise(pixels[rows], self.clean[rows])
        observation = Observation(images, self._attack.classify)
        scores = torch.tensor(calibrated.compute_scores(observation), dtype=torch.float64)
        scores[torch.from_numpy(observation.predictions) == self.labels[rows]] = math.inf
        is_better = scores <= self._scores[rows]
        self.images[rows[is_better]] = images[is_better]
        self._scores[rows[is_better]] = scores[is_better]
        self.active = rows[scores > calibrated.threshold]


@dataclass(frozen=True)
class AdaptiveAttack:
    """An Linf attack on a classifier and its detector together."""

    calibrated: CalibratedDetector
    classify: Callable[[Tensor], Activations]  # Exact, for uint8 images.
    classify_differentiably: Callable[[Tensor], Activations]  # For floats in [0, 255].
    guides: Activations  # Of clean images that the detector accepts.
    eps: float
    steps: int  # Of each method.
    chunk_size: int
    channel_count: int = 3  # Of the classifier. If it is 1, all channels get one perturbation.

    def __call__(
        self, observation: Observation, labels: Tensor, candidates: Iterable[Tensor] = ()
    ) -> Tensor:
        """Return uint8 (N, 3, H, W) adversarial images within `eps` of `observation.images`.

        Args:
            labels: The (N,) true classes.
            candidates: Other attacks' uint8 results for the same images. A successful one is
                kept, so that this attack is never weaker than those.
        """
        best = _BestImages(self, observation.images, labels)
        for candidate in candidates:
            best.update(best.clean + self._tie_channels(to_float(candidate) - best.clean))
        targets, guide_features = self._select_targets(observation, labels)
        self._run_joint_pgd(best, targets, guide_features)
        if not self._pixel_verifier:
            self._run_orthogonal_pgd(best, guide_features)
        return best.images

    def _run_joint_pgd(self, best: _BestImages, targets: Tensor, guide_features: Tensor) -> None:
        x, momentum = best.clean.clone(), torch.zeros_like(best.clean)
        weight = torch.ones(len(targets))

        def compute_direction(rows: Tensor) -> Tensor:
            gradient, is_target = self._compute_joint_gradient(
                x[rows], targets[rows], guide_features[rows], weight[rows]
            )
            factor = LOSS_WEIGHT_FACTOR ** torch.where(is_target, 1.0, -1.0)
            weight[rows] = (weight[rows] * factor).clamp(1e-3, 1e3)
            # The `Momentum` rule's fused multiply-add would round differently.
            momentum[rows] = MOMENTUM_DECAY * momentum[rows] + normalize_gradient(gradient)
            return momentum[rows]

        self._descend(best, x, compute_direction, checked_pixels=x)

    def _run_orthogonal_pgd(self, best: _BestImages, guide_features: Tensor) -> None:
        # The iterates oscillate around the decision boundary, so the last one may not be
        # adversarial. The misclassified one with the lowest surrogate loss is checked instead.
        x, lowest_x = best.clean.clone(), best.clean.clone()
        lowest_loss = torch.full((len(x),), math.inf, dtype=torch.float64)

        def compute_direction(rows: Tensor) -> Tensor:
            direction, loss = self._compute_orthogonal_gradient(
                x[rows], best.labels[rows], guide_features[rows]
            )
            is_lower = loss < lowest_loss[rows]
            lowest_x[rows[is_lower]] = x[rows[is_lower]]
            lowest_loss[rows[is_lower]] = loss[is_lower]
            return direction

        self._descend(best, x, compute_direction, checked_pixels=lowest_x)

    def _descend(
        self,
        best: _BestImages,
        x: Tensor,
        compute_direction: Callable[[Tensor], Tensor],
        checked_pixels: Tensor,
    ) -> None:
        """Move the active rows of `x` in place against the sign of `compute_direction(rows)`, and
        periodically update `best` with `checked_pixels`."""
        budget, step_size_ratio = Linf(self.eps), FINAL_STEP_SIZE / INITIAL_STEP_SIZE
        chunk_size = max(1, self.chunk_size // self.calibrated.detector.forward_pass_count)
        for step in range(1, self.steps + 1):
            if not len(best.active):
                break
            step_size = self.eps * INITIAL_STEP_SIZE * step_size_ratio ** (step / self.steps)
            for rows in best.active.split(chunk_size):
                change = step_size * compute_direction(rows).sign()
                x[rows] = budget.project(x[rows] - change, best.clean[rows])
            if step % CHECK_INTERVAL_STEPS == 0 or step == self.steps:
                best.update(checked_pixels)

    def _select_targets(self, observation: Observation, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Return each image's target class and its guide's features."""
        guide_features = self._compute_features(self.guides)
        guide_classes = self.guides.logits.argmax(1)
        distances = torch.cdist(self._compute_features(observation.activations), guide_features)
        nearest = distances.masked_fill(guide_classes == labels[:, None], math.inf).argmin(1)
        class_scores = observation.activations.logits
        if verifier := self._pixel_verifier:
            probabilities = verifier.predict_probabilities(self.calibrated.state, observation)
            class_scores = torch.from_numpy(probabilities)
        targets = class_scores.scatter(1, labels[:, None], -math.inf).argmax(1)
        if not verifier:
            targets = torch.where(guide_classes[nearest] != labels, guide_classes[nearest], targets)
        return targets, guide_features[nearest]

    @property
    def _pixel_verifier(self) -> Verifier | None:
        detector = self.calibrated.detector
        if isinstance(detector, Verifier) and not detector.depends_on_model:
            return detector
        return None

    def _compute_features(self, activations: Activations) -> Tensor:
        """Concatenate all layers, each scaled to a total variance of 1 among the guides."""
        return torch.cat(list(map(torch.div, _list_layers(activations), self._layer_stds)), 1)

    @cached_property
    def _layer_stds(self) -> list[Tensor]:
        variances = (layer.var(0, correction=0).sum() for layer in _list_layers(self.guides))
        return [variance.sqrt().clamp(min=1e-6) for variance in variances]

    @torch.enable_grad()
    def _compute_joint_gradient(
        self, x: Tensor, targets: Tensor, guide_features: Tensor, weight: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the loss gradient at `x`, and a mask of the images predicted as `targets`."""
        observation = self._observe_pixels(x)
        logits = observation.activations.logits
        loss = CrossEntropy()(logits, targets)
        if not self._pixel_verifier:
            loss = loss + weight * self._compute_surrogate_loss(observation, guide_features)
        return self._differentiate_loss(loss, x), logits.argmax(1) == targets

    @torch.enable_grad()
    def _compute_orthogonal_gradient(
        self, x: Tensor, labels: Tensor, guide_features: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return orthogonal PGD's direction at `x`, and the surrogate loss of each image, which is
        infinite unless the image is misclassified."""
        observation = self._observe_pixels(x)
        logits = observation.activations.logits
        loss = self._compute_surrogate_loss(observation, guide_features)
        # Parallel to the gradient of the cross-entropy, but it does not underflow.
        classifier = self._differentiate_loss(-compute_log_odds_against(logits, labels), x)
        detector = self._differentiate_loss(loss, x)
        is_misclassified = compute_margin(logits, labels) < -MIN_LOGIT_MARGIN
        direction = torch.where(
            is_misclassified.view(-1, 1, 1, 1),
            remove_projection(detector, classifier),
            remove_projection(classifier, detector),
        )
        return direction, loss.detach().double().where(is_misclassified, math.inf)

    def _observe_pixels(self, x: Tensor) -> Observation:
        return Observation(round_to_8_bits(255 * x.requires_grad_()), self.classify_differentiably)

    def _compute_surrogate_loss(self, observation: Observation, guide_features: Tensor) -> Tensor:
        detector, state, weights, _ = self.calibrated
        loss = detector.stand_in(state, weights, observation)
        if loss is not None:
            return loss
        return (self._compute_features(observation.activations) - guide_features).square().sum(1)

    def _differentiate_loss(self, loss: Tensor, x: Tensor) -> Tensor:
        if not loss.requires_grad:  # A user's `stand_in` may be constant.
            return torch.zeros_like(x)
        (gradient,) = torch.autograd.grad(loss.sum(), x, retain_graph=True)
        return self._tie_channels(gradient.nan_to_num(0, 0, 0))

    def _tie_channels(self, change: Tensor) -> Tensor:
        """Return the (N, 3, H, W) `change`, with equal channels for a one-channel classifier."""
        if self.channel_count == 1:
            return change.mean(1, keepdim=True).expand_as(change)
        return change


def remove_projection(gradient: Tensor, other: Tensor) -> Tensor:
    """Return each image's `gradient` minus its projection on `other`, up to a positive factor.

    Both are (N, C, H, W). Where they are parallel, only rounding errors would remain, so `gradient`
    is kept, as in selective PGD.
    """
    gradient, other = normalize_gradient(gradient), normalize_gradient(other)  # Avoids underflow.
    dot_product, squared_norm = (
        (values * other).sum((1, 2, 3), keepdim=True) for values in (gradient, other)
    )
    residual = gradient - (dot_product / squared_norm).nan_to_num(0, 0, 0) * other
    is_parallel = residual.abs().mean((1, 2, 3), keepdim=True) < PARALLEL_TOLERANCE
    return torch.where(is_parallel, gradient, residual)


def _list_layers(activations: Activations) -> list[Tensor]:
    return [activations.logits.softmax(1), *activations.layers]
