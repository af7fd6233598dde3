"""Forward hooks on the layers whose activations detectors read."""

from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from attacks.core.layers import find_dominator_layers, find_nearest_layer, find_stage_ends

RELATIVE_DEPTHS = (0.25, 0.5, 0.75)
MAX_FEATURE_COUNT = 4096


@dataclass(frozen=True)
class ActivationHook:
    """Records the output of the module `layer`, or its input. The field names are stored."""

    layer: str
    reads_input: bool = False
    channels_last: bool = False

    def attach(self, network: nn.Module, features: list[Tensor]) -> RemovableHandle:
        """Append to `features` on each call of `network`, until the returned handle is removed."""

        def record_feature(module: nn.Module, inputs: Any, output: Tensor) -> None:
            features.append(self.extract_feature(inputs[0] if self.reads_input else output))

        return network.get_submodule(self.layer).register_forward_hook(record_feature)

    def extract_feature(self, feature: Tensor) -> Tensor:
        """Average `feature` over positions, and pool it to at most (N, MAX_FEATURE_COUNT)."""
        if feature.ndim == 4:
            feature = feature.mean((1, 2) if self.channels_last else (2, 3))
        elif feature.ndim == 3:
            feature = feature.mean(1)
        return F.adaptive_avg_pool1d(feature, min(feature.shape[1], MAX_FEATURE_COUNT))


def choose_activation_hooks(model: nn.Module, probe: Tensor) -> list[ActivationHook]:
    """Return hooks at three depths of `model`, then one on its embedding.

    Stage ends are preferred, if there are enough. `probe` is an input batch.
    """
    layers, head_name = find_dominator_layers(model, probe), find_last_linear(model, probe)
    selected = []
    if layers:
        stage_ends = find_stage_ends(layers)[:-1]
        candidates = stage_ends if len(stage_ends) >= len(RELATIVE_DEPTHS) else layers
        selected = [find_nearest_layer(candidates, depth) for depth in RELATIVE_DEPTHS]
        if not head_name:
            selected.append(layers[-1])
    hooks = [
        ActivationHook(layer.name, channels_last=layer.channels_last)
        for layer in dict.fromkeys(selected)
    ]
    if head_name:
        hooks.append(ActivationHook(head_name, reads_input=True))
    return hooks


def find_last_linear(model: nn.Module, probe: Tensor) -> str | None:
    """Return the name of the last `nn.Linear` with a 2-D output in `model(probe)`.

    Return None if there is no such layer or it is called more than once.
    """
    names: list[str] = []

    def record_call(name: str, module: nn.Module, inputs: Any, output: Tensor) -> None:
        if output.ndim == 2:
            names.append(name)

    with ExitStack() as stack, torch.no_grad():
        for name, module in model.named_modules():
            if isinstance(module, nn.Linear):
                stack.enter_context(module.register_forward_hook(partial(record_call, name)))
        model(probe)
    return names[-1] if names and names.count(names[-1]) == 1 else None
