"""SGM (Wu et al. 2020): decay the gradient of residual branches relative to skip connections."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from attacks.backward.base import BackwardModifier
from bench.common.errors import ConfigError
from bench.common.validation import check_number

# By the block's class, as timm and torchvision name it: a layer on every path of its branch.
RESIDUAL_LAYERS = {"BasicBlock": "conv1", "Bottleneck": "conv1"}
DENSE_LAYERS = {"DenseLayer": "conv2", "_DenseLayer": "conv2"}


@dataclass(frozen=True)
class SkipGradient(BackwardModifier):
    """For a block z + F(z) the backward pass is I + gamma dF/dz. The first block of each ResNet
    stage is exempt. In a DenseNet, F is each dense layer."""

    type_id = "SkipGradient"

    gamma: float = 0.2

    def __post_init__(self) -> None:
        check_number("skip gamma", self.gamma, high=1)

    def rewrite_model(self, model: nn.Module, probe: Tensor) -> None:
        for name in find_branches(model):
            decayed = nn.Sequential(_GradientDecay(self.gamma), model.get_submodule(name))
            model.set_submodule(name, decayed)


def find_branches(model: nn.Module) -> list[str]:
    """Return the name of one layer in each residual branch of `model`, or raise `ConfigError`."""
    names, modules = [], dict(model.named_modules())
    for name, block in modules.items():
        class_name = type(block).__name__
        layer = DENSE_LAYERS.get(class_name) or (
            not name.endswith(".0") and RESIDUAL_LAYERS.get(class_name)
        )
        if layer and f"{name}.{layer}" in modules:
            names.append(f"{name}.{layer}")
    if not names:
        raise ConfigError(
            "sgm needs the blocks of a timm or torchvision ResNet or DenseNet, but the model "
            "has none (the first block of a stage is exempt)."
        )
    return names


class _GradientDecay(nn.Module):
    def __init__(self, gamma: float) -> None:
        super().__init__()
        self.gamma = gamma

    def forward(self, x: Tensor) -> Tensor:
        return torch.lerp(x.detach(), x, self.gamma)
