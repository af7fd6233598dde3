"""The interface of update rules. Each wraps another rule and returns its state to the caller.

Rules wrap rather than chain, because Nesterov momentum and variance tuning choose the point at
which the gradient is evaluated. TI-DIM's rule is `Sign(Momentum(Smooth(Gradient())))`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from attacks.budgets import Budget, Linf
from attacks.core.counter_rng import RandomKeys
from attacks.core.rng import RandomStream
from attacks.views.base import View


class EnsembleAccess(NamedTuple):
    """The source model as a list of members. A single model has one."""

    member_count: int
    compute_logits: Callable[[Tensor], Tensor]  # From N images to (members, N, classes), detached.
    labels: Tensor  # (N,): the targets if `is_targeted`.
    is_targeted: bool


class WeightedMember(NamedTuple):
    """One member of the source, whose logits are multiplied by each image's weight."""

    member_index: int
    weights: Tensor  # (N,)


class Step(NamedTuple):
    """The context of the current iteration, as passed to a rule."""

    is_last: bool
    size: float  # The step size. Like `eps`, it is an amount per pixel value.
    eps: float
    clean: Tensor
    views: tuple[View, ...]
    compute_gradient: Callable[[Tensor, "Step"], Tensor]
    get_image_keys: Callable[[], RandomKeys]  # Called only by an attack that draws.
    key: tuple[str | int, ...]  # The step index, then any keys that rules have appended.
    budget: Budget = Linf()
    seed: int = 0
    ensemble: EnsembleAccess | None = None  # None while the gradients are only counted.
    member: WeightedMember | None = None  # If set, `compute_gradient` differentiates only this.

    @property
    def shared_stream(self) -> RandomStream:
        """The draws of this step that are the same for every image."""
        return RandomStream((self.seed, *self.key))

    @property
    def keys(self) -> RandomKeys:
        """The key of each image's draws in this step."""
        return self.get_image_keys().child(*self.key)

    def with_child_key(self, *key: str | int) -> "Step":
        """Return this step with independent draws, under `key`."""
        return self._replace(key=(*self.key, *key))


class Rule(ABC):
    is_random = False

    @abstractmethod
    def update(self, x: Tensor, state: Any, step: Step) -> tuple[Tensor, Any]:
        """Return a direction shaped like the iterate `x` (N, C, H, W), and the next state.

        `state` is the one returned at the previous `step`, or None at the first.
        """


@dataclass(frozen=True)
class Gradient(Rule):
    """The objective's gradient at x, averaged over the views."""

    type_id = "Gradient"

    def update(self, x: Tensor, state: None, step: Step) -> tuple[Tensor, None]:
        return step.compute_gradient(x, step), None


def normalize_gradient(gradient: Tensor) -> Tensor:
    """Return g / mean|g| for each image's g in the (N, C, H, W) `gradient`.

    An added epsilon would make the result depend on the scale of g.
    """
    return (gradient / gradient.abs().mean((1, 2, 3), keepdim=True)).nan_to_num_(0, 0, 0)
