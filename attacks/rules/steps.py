"""The outermost rules, which scale a direction to the step size."""

from dataclasses import dataclass
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from attacks.rules.base import Rule, Step, normalize_gradient
from attacks.rules.smoothing import convolve_channels
from bench.common.validation import check_kernel_size, check_number


@dataclass(frozen=True)
class Sign(Rule):
    """FGSM (Goodfellow et al. 2015): step size * sign(g)."""

    type_id = "Sign"

    inner: Rule

    def update(self, x: Tensor, state: Any, step: Step) -> tuple[Tensor, Any]:
        direction, state = self.inner.update(x, state, step)
        return direction.sign().mul_(step.size), state


@dataclass(frozen=True)
class Unit(Rule):
    """The counterpart of `Sign` under an L2 budget: a step along g with the L2 norm of step size
    * sign(g)."""

    type_id = "Unit"

    inner: Rule

    def update(self, x: Tensor, state: Any, step: Step) -> tuple[Tensor, Any]:
        direction, state = self.inner.update(x, state, step)
        direction = normalize_gradient(direction)  # The squares of a tiny gradient would underflow.
        rms = direction.square().mean((1, 2, 3), keepdim=True).sqrt()
        return direction * (step.size / rms.where(rms > 0, 1)), state


@dataclass(frozen=True)
class PatchWise(Rule):
    """PI (Gao et al. 2020): amplified sign steps. Where their sum exceeds eps, the surrounding
    pixels move in the same direction by `projection` amplified steps."""

    type_id = "PatchWise"

    inner: Rule
    amplification: float = 10.0
    size: int = 7
    projection: float = 1.0

    def __post_init__(self) -> None:
        check_number("patchwise amplification", self.amplification)
        check_kernel_size("patchwise size", self.size)
        check_number("patchwise projection", self.projection)

    def update(self, x: Tensor, state: Any, step: Step) -> tuple[Tensor, Any]:
        total, inner_state = state or (0, None)
        direction, inner_state = self.inner.update(x, inner_state, step)
        amplified_step = self.amplification * step.size
        # In units of amplified steps, so that excesses which cancel leave no rounding error for
        # sign() to amplify.
        signs = direction.sign()
        total = total + signs
        excess = F.softshrink(total, step.eps / amplified_step if amplified_step else 0)
        neighbor_excess = convolve_channels(excess, x.new_ones(self.size, self.size)) - excess
        projected = F.hardshrink(neighbor_excess, 1e-3).sign() * self.projection
        return amplified_step * (signs + projected), (total + projected, inner_state)


@dataclass(frozen=True)
class UnclippedPatchWise(PatchWise):
    """PI as in NAA's release: gradients are evaluated at an iterate that is clipped to eps but
    not to [0, 1]. The attack loop clips `x` to both, so the iterate is kept in the state."""

    type_id = "UnclippedPatchWise"

    def update(self, x: Tensor, state: Any, step: Step) -> tuple[Tensor, Any]:
        iterate, inner_state = state or (x, None)
        delta, inner_state = super().update(iterate, inner_state, step)
        iterate = (iterate + delta).clamp(step.clean - step.eps, step.clean + step.eps)
        return iterate - x, (iterate, inner_state)
