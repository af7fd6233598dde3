"""Max-pooling with a softmax as its derivative."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.utils import _pair

from attacks.acceleration.tracing import UntracedModule
from attacks.backward.base import BackwardModifier, replace_modules
from attacks.backward.relu import compute_temperature
from bench.common.errors import ConfigError
from bench.common.validation import check_bool, check_number

MIN_EXPONENT = -30  # Smaller softmax weights would make subnormal gradients, which are slow.


@dataclass(frozen=True)
class SoftPool(BackwardModifier):
    """Each `nn.MaxPool2d` distributes its gradient over a window z by softmax(sharpness * z / s),
    where s is the root mean square of that row's input. The logits do not change."""

    type_id = "SoftPool"

    sharpness: float = 3.0
    required: bool = True  # Whether a model without such a layer is an error.

    def __post_init__(self) -> None:
        check_number("pool sharpness", self.sharpness, high=1e6)
        check_bool("pool required", self.required)

    def rewrite_model(self, model: nn.Module, probe: Tensor) -> None:
        pool_count = soften_pools(model, partial(compute_temperature, sharpness=self.sharpness))
        if self.required and not pool_count:
            raise ConfigError(
                "pool with required=true needs an nn.MaxPool2d, but the model has none."
            )


def soften_pools(model: nn.Module, get_temperature: Callable[[Tensor], Tensor | float]) -> int:
    """Give each `nn.MaxPool2d` of `model` the slopes softmax(get_temperature(z) * z), where z is
    its input. Return the number of replaced layers."""
    replacements = {
        layer: _SoftGradientPool(layer, get_temperature)
        for layer in model.modules()
        if type(layer) is nn.MaxPool2d and not layer.return_indices
    }
    replace_modules(model, replacements)
    return len(replacements)


class _SoftGradientPool(UntracedModule):
    def __init__(
        self, pool: nn.MaxPool2d, get_temperature: Callable[[Tensor], Tensor | float]
    ) -> None:
        super().__init__()
        sizes = pool.kernel_size, pool.stride, pool.padding, pool.dilation
        self.geometry, self.ceil_mode = [_pair(size) for size in sizes], pool.ceil_mode
        self.get_temperature = get_temperature

    def forward(self, z: Tensor) -> Tensor:
        temperature = self.get_temperature(z.detach())
        return _SoftGradientPoolFunction.apply(z, temperature, self.geometry, self.ceil_mode)


class _SoftGradientPoolFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, z: Tensor, temperature: float | Tensor, geometry: list[Any], ceil_mode: bool
    ) -> Tensor:
        kernel_size, stride, padding, dilation = geometry
        maxima = torch.max_pool2d(z, kernel_size, stride, padding, dilation, ceil_mode)
        ctx.temperature, ctx.geometry = temperature, geometry
        ctx.save_for_backward(z, maxima.clone())  # The next layer may work in place.
        return maxima

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        z, maxima = ctx.saved_tensors
        kernel_size, stride, (top, left), dilation = ctx.geometry
        # Zeros, as in BPA's release. The extra stride covers the last window of ceil_mode.
        padded = F.pad(z, (left, left + stride[1], top, top + stride[0]))
        # One strided slice per window element, which is faster than unfold and fold.
        axes = [
            [slice(start, start + side * step, step) for start in range(0, size * gap, gap)]
            for size, step, gap, side in zip(
                kernel_size, stride, dilation, grad.shape[-2:], strict=True
            )
        ]
        elements = [(..., rows, columns) for rows, columns in itertools.product(*axes)]
        weights = [
            (padded[element] - maxima).mul_(ctx.temperature).clamp_(MIN_EXPONENT, 0).exp_()
            for element in elements
        ]
        scaled, total = grad / sum(weights), torch.zeros_like(padded)
        for element, weight in zip(elements, weights, strict=True):
            total[element].addcmul_(weight, scaled)
        return total[..., top : top + z.shape[-2], left : left + z.shape[-1]], None, None, None
