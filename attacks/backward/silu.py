"""BPA (Wang et al. 2023): smooth derivatives for late ReLUs and for max-pooling."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from attacks.acceleration.tracing import UntracedModule
from attacks.backward.base import BackwardModifier, record_layer_outputs, replace_modules
from attacks.backward.max_pool import soften_pools
from attacks.core.layers import find_dominator_layers, find_named_layer
from bench.common.errors import ConfigError
from bench.common.validation import check_number


@dataclass(frozen=True)
class SiluGradient(BackwardModifier):
    """Each `nn.ReLU` after `layer` has the derivative of SiLU. Each `nn.MaxPool2d` distributes
    its gradient over a window z by softmax(temperature * z). The logits do not change.

    "auto" is the first dominator layer at the second-lowest resolution: in a ResNet, the first
    block of stage 3.
    """

    type_id = "SiluGradient"

    layer: str = "auto"
    temperature: float = 10.0

    def __post_init__(self) -> None:
        check_number("silu temperature", self.temperature, high=1e6)
        if not isinstance(self.layer, str):
            raise ConfigError(f'Invalid silu layer={self.layer!r}: expected a name, or "auto".')

    def rewrite_model(self, model: nn.Module, probe: Tensor) -> None:
        name = self._choose_layer(model, probe)
        calls = [module for module, _ in record_layer_outputs(model, probe)]
        early = set(calls[: calls.index(model.get_submodule(name)) + 1])
        relus = [module for module in calls if isinstance(module, nn.ReLU) and module not in early]
        if not relus:
            raise ConfigError(f"bpa needs nn.ReLU layers after {name!r}, but the model has none.")
        replace_modules(model, {relu: _SiluGradientRelu(relu.inplace) for relu in relus})
        soften_pools(model, lambda _: self.temperature)

    def _choose_layer(self, model: nn.Module, probe: Tensor) -> str:
        dominators = find_dominator_layers(model, probe)
        if not dominators:
            raise ConfigError(
                "bpa needs an nn.Module with a layer whose output is a feature map and is on every "
                "path from the pixels to the logits, but the model has none."
            )
        if self.layer != "auto":
            return find_named_layer(model, dominators, self.layer).name
        position_count = sorted({layer.position_count for layer in dominators})[:2][-1]
        return next(layer.name for layer in dominators if layer.position_count == position_count)


class _SiluGradientRelu(UntracedModule):
    def __init__(self, in_place: bool) -> None:
        super().__init__()
        self.in_place = in_place

    def forward(self, z: Tensor) -> Tensor:
        return _SiluGradientFunction.apply(z, self.in_place)


class _SiluGradientFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, z: Tensor, in_place: bool) -> Tensor:
        ctx.save_for_backward(z.clone())  # The model may overwrite z.
        if in_place:
            ctx.mark_dirty(z)
        return z.clamp_min_(0) if in_place else z.clamp_min(0)  # SoftRelu would intercept relu.

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return torch.ops.aten.silu_backward(grad, *ctx.saved_tensors), None
