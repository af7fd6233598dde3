"""Infer how a layer's features, as tokens or as a map in either axis order, lie on the image."""

import itertools
import math
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from attacks.core.images import Size, get_image_size
from attacks.core.layers import DominatorLayer
from bench.common.errors import ConfigError
from bench.models.classifier import Classifier

MAX_EXTRA_TOKENS = 16  # Class, distillation and register tokens.


class SpatialLayout(NamedTuple):
    """How one image's feature maps to a row-major spatial grid."""

    grid: Size
    channels_last: bool = True
    start_index: int = 0  # Of the first patch token.

    def to_feature_map(self, feature: Tensor) -> Tensor:
        """Return `feature`, which has no batch axis, as (C, H, W)."""
        positions = (feature.movedim(-1, 0) if self.channels_last else feature).flatten(1)
        return positions.narrow(1, self.start_index, math.prod(self.grid)).unflatten(1, self.grid)


@torch.enable_grad()
def infer_layout(model: Classifier, layer: DominatorLayer, size: Size) -> SpatialLayout:
    """Return the layout of the output of `layer` when `model` is given images of `size`.

    Shapes give the candidates. Input gradients reject those that misplace a position.
    """
    pixels = model.create_probe(size).requires_grad_()
    activations, feature = _trace_activations(model, layer, pixels)
    # Attention makes each position depend on all pixels, so test the first tensor of this shape,
    # unless a tensor with permuted axes would have this shape too.
    if feature.shape[1] != feature.shape[-1]:
        feature = next(tensor for tensor in activations if tensor.shape == feature.shape)
    if feature.ndim == 4:
        layouts = [
            SpatialLayout(get_image_size(feature), channels_last=False),
            SpatialLayout(get_image_size(feature[..., 0])),
        ]
        layouts.sort(key=lambda layout: layout.channels_last != layer.channels_last)
    else:
        layouts = _list_token_layouts(feature.shape[1], activations, size)
    for layout in layouts:
        if _has_aligned_corners(layout.to_feature_map(feature[0]), pixels):
            return layout
    if feature.ndim == 4:  # The model may crop its input, and a map needs no grid to be inferred.
        return layouts[0]
    raise ConfigError(
        f"Eigen-CAM cannot map the {feature.shape[1]} tokens of layer {layer.name} of {model.name} "
        f"to a {size[1]}x{size[0]} input: they are not a row-major patch grid with at most "
        f"{MAX_EXTRA_TOKENS} other tokens before or after it. Set pictures=0 to compute only CKA."
    )


def _trace_activations(
    model: Classifier, layer: DominatorLayer, pixels: Tensor
) -> tuple[list[Tensor], Tensor]:
    """Return the module inputs and outputs that depend on `pixels`, in call order, and the output
    of `layer`."""
    activations: list[Tensor] = []
    layer_outputs: list[Tensor] = []

    def record_tensors(module: nn.Module, inputs: Any, output: Any = None) -> None:
        for value in inputs if output is None else [output]:
            if isinstance(value, Tensor) and value.requires_grad:
                activations.append(value)

    def record_layer_output(module: nn.Module, inputs: Any, output: Tensor) -> None:
        layer_outputs.append(output.clone())  # The next layer may modify it in place.

    with ExitStack() as hooks:
        for module in model.network.modules():
            if not isinstance(module, torch.jit.ScriptModule):
                hooks.enter_context(module.register_forward_pre_hook(record_tensors))
                hooks.enter_context(module.register_forward_hook(record_tensors))
        layer_module = model.network.get_submodule(layer.name)
        hooks.enter_context(layer_module.register_forward_hook(record_layer_output))
        model(pixels)
    return activations, layer_outputs[0]


def _list_token_layouts(
    token_count: int, activations: list[Tensor], size: Size
) -> list[SpatialLayout]:
    """Return the candidates: the grids of the network's feature maps, then of uniform strides."""
    map_grids = {get_image_size(tensor) for tensor in activations if tensor.ndim == 4}
    stride_grids = {
        (round_side(size[0] / stride), round_side(size[1] / stride))
        for stride in range(1, max(size) + 1)
        for round_side in (math.floor, math.ceil)
    }
    return [
        SpatialLayout(grid, start_index=start_index)
        for grids in (map_grids, stride_grids)
        for extra_count in range(min(MAX_EXTRA_TOKENS + 1, token_count - 1))
        for grid in sorted(grids)
        if math.prod(grid) + extra_count == token_count
        for start_index in range(extra_count, -1, -1)
    ]


def _has_aligned_corners(feature_map: Tensor, pixels: Tensor) -> bool:
    """Return whether each corner of a (C, H, W) map depends on the pixels of its grid cell."""
    height, width = get_image_size(feature_map)
    for row, column in itertools.product({0, height - 1}, {0, width - 1}):
        # Not a plain sum, which is constant after a LayerNorm.
        score = feature_map[:, row, column].sin().sum()
        (gradient,) = torch.autograd.grad(score, pixels, retain_graph=True)
        if not F.adaptive_max_pool2d(gradient.abs(), (height, width))[0, :, row, column].any():
            return False
    return True
