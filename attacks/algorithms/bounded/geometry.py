"""The operations of the searches that depend on the budget's norm."""

import torch
from torch import Tensor

from attacks.budgets import L2, Budget
from attacks.core.counter_rng import RandomKeys

PIXEL_TOLERANCE = 2e-7
SUM_TOLERANCE = 1e-4  # Relative; of an fp32 sum over all values of an image.


def compute_norm(budget: Budget, delta: Tensor) -> Tensor:
    """Return the (N, 1, 1, 1) norms of the perturbations `delta`, in the norm of `budget`."""
    if isinstance(budget, L2):
        return torch.linalg.vector_norm(delta, dim=(1, 2, 3), keepdim=True)
    return delta.abs().amax((1, 2, 3), keepdim=True)


def is_within_budget(budget: Budget, images: Tensor, clean: Tensor) -> Tensor:
    """Return the (N,) mask of the `images` in [0, 1] and in `budget`, up to fp32 rounding."""
    rounding_error = PIXEL_TOLERANCE / budget.to_pixel_amount(1, clean)
    sum_error = SUM_TOLERANCE * budget.eps if isinstance(budget, L2) else 0
    is_near = compute_norm(budget, images - clean) <= budget.eps + rounding_error + sum_error
    low, high = torch.aminmax(images.flatten(1), dim=1)
    return is_near.flatten() & (low >= 0) & (high <= 1)


def compute_ascent_direction(budget: Budget, gradient: Tensor) -> Tensor:
    """Return the unit perturbations that have the largest inner product with `gradient`."""
    if not isinstance(budget, L2):
        return gradient.sign()
    # The squares of a nearly saturated gradient would underflow.
    scaled = gradient / gradient.abs().amax((1, 2, 3), keepdim=True).clamp_(min=1e-37)
    return scaled.div_(compute_norm(budget, scaled).clamp_(min=1))


def draw_boundary_point(budget: Budget, clean: Tensor, keys: RandomKeys) -> Tensor:
    """Return `clean` plus random perturbations of norm eps, clipped to [0, 1]."""
    keys = keys.child("start")
    noise = keys.normal(clean, 1) if isinstance(budget, L2) else keys.uniform(clean, -1, 1)
    return noise.mul_(budget.eps / compute_norm(budget, noise)).add_(clean).clamp_(0, 1)
