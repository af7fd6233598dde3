"""A smooth backward pass for ReLU.

Whether a unit near zero is active is specific to one network. A gradient that weights such units by
one half depends less on that network and more on the image, so it transfers better (as in LinBP,
Guo et al. 2020, and BPA, Wang et al. 2023).
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from attacks.acceleration.optimize import (
    OptimizedModel,
    compute_gradient_cosine,
    compute_logits_and_gradient,
    is_optimizable,
)
from attacks.backward.base import BackwardModifier
from bench.common.validation import check_number

MAX_CALIBRATED_SHARPNESS = 100
IS_IN_PLACE = {torch.relu: False, Tensor.relu: False, torch.relu_: True, Tensor.relu_: True}


@dataclass(frozen=True)
class SoftRelu(BackwardModifier):
    """Values stay max(z, 0), but the slope is sigmoid(sharpness * z / s), where s is the root mean
    square of z over that row. It is thus invariant to the scale of a layer's weights."""

    type_id = "SoftRelu"

    sharpness: float = 2.5
    alignment: float = 0.0  # The minimum cosine similarity to the true gradient.

    def __post_init__(self) -> None:
        check_number("soften sharpness", self.sharpness, high=1e6)
        check_number("soften alignment", self.alignment, high=1)

    def calibrate(self, members: Sequence[tuple[OptimizedModel, Tensor]]) -> "SoftRelu":
        calibrated = (self.calibrate_sharpness(model, probe) for model, probe in members)
        return max(calibrated, key=lambda soft_relu: soft_relu.sharpness)

    def calibrate_sharpness(self, model: OptimizedModel, probe: Tensor) -> "SoftRelu":
        """Return a copy whose sharpness is doubled until the gradient of `model` on `probe` (1, C,
        H, W) reaches `alignment`.

        In some networks, units that are never active have large weights. With a soft slope they
        would dominate the gradient.
        """
        if not self.alignment or not is_optimizable(model.network):
            return self
        reference, soft_relu = compute_logits_and_gradient(model, probe), self
        while 0 < soft_relu.sharpness < MAX_CALIBRATED_SHARPNESS:
            response = compute_logits_and_gradient(model, probe, soft_relu.attach())
            if not compute_gradient_cosine(response, reference) < self.alignment:  # Or it is NaN.
                break
            soft_relu = replace(soft_relu, sharpness=2 * soft_relu.sharpness)
        return soft_relu

    def attach(self) -> TorchFunctionMode:
        """Return a context that intercepts every ReLU, module or function, and modifies no
        model."""
        return _SoftReluMode(self.sharpness)


class _SoftReluMode(TorchFunctionMode):
    def __init__(self, sharpness: float) -> None:
        super().__init__()
        self._sharpness = sharpness

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        in_place = kwargs["inplace"] if func is F.relu else IS_IN_PLACE.get(func)
        if in_place is None or not args or not args[0].requires_grad or args[0].ndim < 2:
            return func(*args, **kwargs)
        return _SoftReluFunction.apply(args[0], self._sharpness, in_place)


def compute_temperature(z: Tensor, sharpness: float) -> Tensor:
    """Return `sharpness` over the root mean square of each row of `z`."""
    norm = torch.linalg.vector_norm(z, dim=list(range(1, z.ndim)), keepdim=True)
    return sharpness * math.sqrt(math.prod(z.shape[1:])) / norm.where(norm > 0, 1)


class _SoftReluFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, z: Tensor, sharpness: float, in_place: bool) -> Tensor:
        ctx.save_for_backward((z * compute_temperature(z, sharpness)).sigmoid_())
        if in_place:
            ctx.mark_dirty(z)
        return F.relu(z, in_place)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.saved_tensors[0] * grad, None, None
