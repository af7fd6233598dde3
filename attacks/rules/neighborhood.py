"""Rules that evaluate gradients at points near the iterate."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from attacks.core.images import scale_per_image
from attacks.rules.base import Rule, Step, normalize_gradient
from attacks.views.compose import Compose
from attacks.views.pixelwise import Noise
from bench.common.type_id import get_type_id
from bench.common.validation import MAX_SAMPLE_COUNT, check_integer, check_number

RADIUS_COUNT = 6  # The distinct radii in the noise pool of OPS.


@dataclass(frozen=True)
class Partway(Rule):
    """Evaluate the gradient at clean + `share` * perturbation.

    The perturbation affects a victim less than the source, which is misled within a few steps and
    then gives an uninformative gradient.
    """

    type_id = "Partway"

    inner: Rule
    share: float = 0.6

    def __post_init__(self) -> None:
        check_number("partway share", self.share, high=1)

    def update(self, x: Tensor, state: Any, step: Step) -> tuple[Tensor, Any]:
        return self.inner.update(step.clean.lerp(x, self.share), state, step)


@dataclass(frozen=True)
class VarianceTuning(Rule):
    """VT (Wang and He 2021): add the previous step's (mean neighbor gradient - gradient)."""

    type_id = "VarianceTuning"
    is_random = True

    inner: Rule
    neighbours: int = 20
    radius: float = 1.5

    def __post_init__(self) -> None:
        check_integer("variance neighbours", self.neighbours, MAX_SAMPLE_COUNT)
        check_number("variance radius", self.radius)

    def update(self, x: Tensor, state: Any, step: Step) -> tuple[Tensor, Any]:
        correction, inner_state = state or (0, None)
        gradient, next_state = self.inner.update(x, inner_state, step)
        if step.is_last:  # Nothing would read the next correction.
            return gradient + correction, None
        neighbor_step = step._replace(views=(Noise(self.neighbours, self.radius), *step.views))
        neighbor_gradient, _ = self.inner.update(x, inner_state, neighbor_step)
        return gradient + correction, (neighbor_gradient - gradient, next_state)


@dataclass(frozen=True)
class _NeighborhoodRule(Rule):
    """The base of rules that seek flat regions of the loss.

    They need each neighbor's gradient, not the mean, so neighbors are evaluated sequentially and
    not as a view.
    """

    is_random = True

    inner: Rule
    neighbours: int = 20
    radius: float = 2.0

    def __post_init__(self) -> None:
        check_integer("neighbours", self.neighbours, MAX_SAMPLE_COUNT)
        check_number("radius", self.radius)

    def _iter_neighbors(self, x: Tensor, step: Step) -> Iterator[tuple[Tensor, Step]]:
        """Yield each neighbor, uniform within radius * eps of `x` and unclipped, with its step."""
        bound = self.radius * step.eps
        for index in range(self.neighbours):
            neighbor_step = step.with_child_key(get_type_id(self), index)
            yield x + neighbor_step.keys.uniform(x, -bound, bound), neighbor_step


@dataclass(frozen=True)
class NormPenalty(_NeighborhoodRule):
    """PGN (Ge et al. 2023): the mean over neighbors z of (1 - balance) g(z) + balance g(z'),
    where z' = z - step size * g(z) / mean|g(z)|."""

    type_id = "NormPenalty"

    radius: float = 3.0
    balance: float = 0.5

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("penalty balance", self.balance, high=1)

    def update(self, x: Tensor, state: Any, step: Step) -> tuple[Tensor, Any]:
        total = torch.zeros_like(x)
        for point, neighbor_step in self._iter_neighbors(x, step):
            gradient, next_state = self.inner.update(point, state, neighbor_step)
            descent_gradient, _ = self.inner.update(
                point - step.size * normalize_gradient(gradient), state, neighbor_step
            )
            total += torch.lerp(gradient, descent_gradient, self.balance)
        return total / self.neighbours, next_state


@dataclass(frozen=True)
class Flatness(_NeighborhoodRule):
    """MEF (Qiu et al. 2024): the mean gradient at neighbors, each offset by reach * eps * h.

    Each neighbor has a momentum h <- g / mean|g| - decay * h, which persists across steps.
    """

    type_id = "Flatness"

    reach: float = 0.15
    decay: float = 0.9

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("flatness reach", self.reach)
        check_number("flatness decay", self.decay, high=1)

    def update(self, x: Tensor, state: Any, step: Step) -> tuple[Tensor, Any]:
        momenta, inner_state = state or ([0.0] * self.neighbours, None)
        total, next_momenta = torch.zeros_like(x), []
        for momentum, (point, neighbor_step) in zip(
            momenta, self._iter_neighbors(x, step), strict=True
        ):
            offset_point = point + self.reach * step.eps * momentum
            gradient, next_state = self.inner.update(offset_point, inner_state, neighbor_step)
            next_momenta.append(normalize_gradient(gradient) - self.decay * momentum)
            total += gradient
        return total / self.neighbours, (next_momenta, next_state)


@dataclass(frozen=True)
class OperatorSampling(_NeighborhoodRule):
    """OPS (Guo et al. 2025): the mean of the gradient at x and, at each neighbor, of those through
    `copies` draws of `Compose`.

    Each step samples its neighbors' noise without replacement from a pool that is fixed per image:
    `neighbours` noise images at each of 6 evenly spaced radii, up to radius * eps.
    """

    type_id = "OperatorSampling"

    neighbours: int = 30
    radius: float = 3.0
    copies: int = 30

    def __post_init__(self) -> None:
        super().__post_init__()
        check_integer("operators copies", self.copies, MAX_SAMPLE_COUNT)

    def update(self, x: Tensor, state: Any, step: Step) -> tuple[Tensor, Any]:
        total, next_state = self.inner.update(x, state, step)
        composed_step = step._replace(views=(Compose(self.copies), *step.views))
        for point, neighbor_step in self._iter_neighbors(x, composed_step):
            total = total.add(self.inner.update(point, state, neighbor_step)[0], alpha=self.copies)
        return total / (1 + self.neighbours * self.copies), next_state

    def _iter_neighbors(self, x: Tensor, step: Step) -> Iterator[tuple[Tensor, Step]]:
        type_id, bound = get_type_id(self), self.radius * step.eps
        order = step.keys.child(type_id).scalars(RADIUS_COUNT * self.neighbours).argsort(1)
        for index, pool_indices in enumerate(order.T[: self.neighbours]):
            # The pool is not stored: its keys do not depend on the step.
            noise = step.get_image_keys().child(type_id, pool_indices).uniform(x, -bound, bound)
            scales = (1 + pool_indices % RADIUS_COUNT) / RADIUS_COUNT
            yield x + scale_per_image(noise, scales), step.with_child_key(type_id, index)
