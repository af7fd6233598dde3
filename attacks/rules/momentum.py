"""Rules that accumulate gradients across steps."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from attacks.rules.base import Rule, Step, normalize_gradient
from bench.common.validation import check_number


@dataclass(frozen=True)
class Momentum(Rule):
    """MI (Dong et al. 2018): m <- decay * m + g / mean|g|, the mean taken per image."""

    type_id = "Momentum"

    inner: Rule
    decay: float = 1.0

    def __post_init__(self) -> None:
        check_number("momentum decay", self.decay)

    def update(self, x: Tensor, state: Any, step: Step) -> tuple[Tensor, Any]:
        momentum, inner_state = state or (torch.zeros_like(x), None)
        gradient, inner_state = self.inner.update(
            self._get_evaluation_point(x, momentum, step), inner_state, step
        )
        momentum = normalize_gradient(gradient).add_(momentum, alpha=self.decay)
        return momentum, (momentum, inner_state)

    def _get_evaluation_point(self, x: Tensor, momentum: Tensor, step: Step) -> Tensor:
        return x


@dataclass(frozen=True)
class Nesterov(Momentum):
    """NI (Lin et al. 2020): momentum, with the gradient evaluated at x + step size * decay * m."""

    type_id = "Nesterov"

    def _get_evaluation_point(self, x: Tensor, momentum: Tensor, step: Step) -> Tensor:
        return x + step.size * self.decay * momentum
