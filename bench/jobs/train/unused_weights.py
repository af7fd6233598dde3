"""Mask the gradient of kernel weights that overlap only padding, as on a 1x1 feature map.

That gradient is zero. In bf16, oneDNN leaves it uninitialized for a strided convolution, so
arbitrary values, including NaN, would reach the weights.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn


def zero_unused_gradients(model: nn.Module, probe: Tensor) -> None:
    """Register gradient masks on `model`, which must be in eval mode. They are valid for inputs
    of the size of `probe` (N, C, H, W)."""
    masks: dict[nn.Conv2d, Tensor] = {}

    def update_mask(conv: Any, inputs: Any, output: Tensor) -> None:
        rows, columns = (_compute_overlap_mask(conv, axis, inputs[0], output) for axis in (0, 1))
        masks[conv] = (rows[:, None] & columns) | masks.get(conv, False)

    handles = [
        conv.register_forward_hook(update_mask)
        for conv in model.modules()
        if isinstance(conv, nn.Conv2d) and _is_strided_and_zero_padded(conv)
    ]
    with torch.no_grad():
        model(probe)
    for handle in handles:
        handle.remove()
    for conv, mask in masks.items():
        if not mask.all():
            conv.weight.register_hook(partial(_mask_gradient, mask))


def _is_strided_and_zero_padded(conv: nn.Conv2d) -> bool:
    return max(conv.stride) > 1 and any(conv.padding) and conv.padding_mode == "zeros"


def _compute_overlap_mask(conv: Any, axis: int, features: Tensor, output: Tensor) -> Tensor:
    """Return, per kernel index along `axis`, whether it ever overlaps the input `features`."""
    starts = torch.arange(output.shape[2 + axis]) * conv.stride[axis] - conv.padding[axis]
    indices = starts[:, None] + torch.arange(conv.kernel_size[axis]) * conv.dilation[axis]
    return ((indices >= 0) & (indices < features.shape[2 + axis])).any(0)


def _mask_gradient(mask: Tensor, gradient: Tensor) -> Tensor:
    return gradient.where(mask.to(gradient.device), 0)
