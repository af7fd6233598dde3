"""Budgets: bounds on the distance between an adversarial image and its clean image."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from attacks.core.counter_rng import RandomKeys
from attacks.core.images import scale_per_image, to_uint8
from attacks.registry import DEFAULT_EPS
from bench.common.errors import ConfigError
from bench.common.validation import check_bool, check_number, check_pixel_amount


@dataclass(frozen=True)
class Budget(ABC):
    """A ball of radius `eps` around the clean image, intersected with [0, 1]."""

    norm: ClassVar[str]

    eps: float
    random_start: bool = False

    def __post_init__(self) -> None:
        self.check_amount("eps", self.eps)
        check_bool("random_start", self.random_start)

    def start(self, clean: Tensor, keys: RandomKeys) -> Tensor:
        """Return the first iterate for the (N, C, H, W) `clean` images. With `random_start`,
        each image's noise is drawn from its entry of `keys`."""
        if not self.random_start:
            return clean
        return self.project(clean + self._draw_noise(clean, keys.child("start")), clean)

    @abstractmethod
    def check_amount(self, name: str, amount: float) -> None:
        """Raise `ConfigError` unless `amount`, the setting `name`, is a valid distance."""

    @abstractmethod
    def to_pixel_amount(self, amount: float, images: Tensor) -> float:
        """Return the constant per-value change whose norm is `amount` on one of `images`.

        Views and rules work in such amounts.
        """

    @abstractmethod
    def project(self, images: Tensor, clean: Tensor) -> Tensor:
        """Project the (N, C, H, W) `images` into the budget around `clean`."""

    @abstractmethod
    def quantise(self, images: Tensor, clean: Tensor) -> Tensor:
        """Return uint8 images near `images`, within the budget around `clean` rounded to 8 bits."""

    @abstractmethod
    def _draw_noise(self, like: Tensor, keys: RandomKeys) -> Tensor:
        """Return a random perturbation within the budget, shaped like `like` (N, C, H, W)."""


@dataclass(frozen=True)
class Linf(Budget):
    """No pixel value changes by more than `eps`."""

    type_id = "Linf"
    norm = "linf"

    eps: float = DEFAULT_EPS

    def check_amount(self, name: str, amount: float) -> None:
        check_pixel_amount(name, amount)

    def to_pixel_amount(self, amount: float, images: Tensor) -> float:
        return amount

    def project(self, images: Tensor, clean: Tensor) -> Tensor:
        return (images - clean).clamp_(-self.eps, self.eps).add_(clean).clamp_(0, 1)

    def quantise(self, images: Tensor, clean: Tensor) -> Tensor:
        """Round `images` and clamp them around `clean`. Truncation can turn a change of 16/255
        into 17/255, and rounding alone an eps of 0.03 (7.65/255) into 8/255."""
        max_change = math.floor(self.eps * 255 + 1e-6)
        original = to_uint8(clean).short()
        rounded = to_uint8(images).short()
        return rounded.clamp(original - max_change, original + max_change).to(torch.uint8)

    def _draw_noise(self, like: Tensor, keys: RandomKeys) -> Tensor:
        return keys.uniform(like, -self.eps, self.eps)


@dataclass(frozen=True)
class L2(Budget):
    """The perturbation of each image has an L2 norm of at most `eps`."""

    type_id = "L2"
    norm = "l2"

    def check_amount(self, name: str, amount: float) -> None:
        check_number(name, amount)

    def to_pixel_amount(self, amount: float, images: Tensor) -> float:
        return amount / math.sqrt(images[0].numel())

    def project(self, images: Tensor, clean: Tensor) -> Tensor:
        delta = images - clean
        delta_norm = torch.linalg.vector_norm(delta, dim=(1, 2, 3), keepdim=True)
        scale = torch.where(delta_norm > self.eps, self.eps / delta_norm, 1)
        return (clean + delta * scale).clamp_(0, 1)

    def quantise(self, images: Tensor, clean: Tensor) -> Tensor:
        """Round `images`. Where that exceeds the budget, values are rounded toward `clean`
        instead, starting with those whose fractional part is nearest to 0.5."""
        if images.is_mps:  # It has no float64.
            return self.quantise(images.cpu(), clean.cpu()).to(images.device)
        original = to_uint8(clean).double().flatten(1)
        delta = (images.double().flatten(1) * 255).clamp(0, 255) - original
        max_squared_norm = (self.eps * 255) ** 2
        scale = (max_squared_norm / delta.square().sum(1, keepdim=True)).sqrt()
        delta *= scale.nan_to_num(1).clamp(max=1)
        truncated = delta.abs().floor()
        fractions, order = (delta.abs() - truncated).sort(dim=1, descending=True, stable=True)
        slack = max_squared_norm - truncated.square().sum(1, keepdim=True)
        rounds_up = (fractions > 0.5) & ((2 * truncated + 1).gather(1, order).cumsum(1) <= slack)
        rounded = truncated.scatter_add(1, order, rounds_up.double()) * delta.sign()
        return (original + rounded).view(images.shape).to(torch.uint8)

    def _draw_noise(self, like: Tensor, keys: RandomKeys) -> Tensor:
        direction = keys.normal(like, 1)
        direction /= torch.linalg.vector_norm(direction, dim=(1, 2, 3), keepdim=True)
        return scale_per_image(direction, self.eps * keys.child("length").scalars(1))


class BudgetMixin:
    """The members of an attack that follow from its `budget`. It adds no dataclass field, since
    fields enter stored keys."""

    budget: Budget

    @property
    def eps(self) -> float:
        return self.budget.eps

    @property
    def norm(self) -> str:
        return self.budget.norm

    def quantise(self, adversarial: Tensor, clean: Tensor) -> Tensor:
        return self.budget.quantise(adversarial, clean)


def build_budget(norm: str, eps: float | None, random_start: bool = False) -> Budget:
    """Return the budget for `norm`, "linf" or "l2". `eps` may be None only for "linf"."""
    if str(norm).lower() == Linf.norm:
        return Linf(Linf.eps if eps is None else eps, random_start)
    if str(norm).lower() != L2.norm:
        raise ConfigError(f"Invalid norm={norm!r}: expected linf or l2.")
    if eps is None:
        raise ConfigError("norm=l2 needs an eps: the maximum L2 norm of an image's perturbation.")
    return L2(eps, random_start)
