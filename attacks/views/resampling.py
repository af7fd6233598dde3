"""Resizing, cropping and zero-padding with other parameters in each row, as matrix products.

A matrix per row and axis covers any mix of sizes and offsets with a fixed number of operators.
"""

import numpy as np
import torch
from torch import Tensor

from attacks.core.images import to_device_tensor
from bench.common.arrays import Array


def build_resize_matrices(
    positions: Tensor, windows: Tensor, side: int, antialias: bool = False
) -> Tensor:
    """Return the (N, ..., L, `side`) weights with which `F.interpolate`, in bilinear mode, resizes
    a source window of an axis of length `side` to a target window.

    Args:
        positions: (N, ..., L) integer output positions. Outside the target window, weights are 0.
        windows: (N, 4, ..., L): the source's start and length, and the target's start and length.
            The dimensions other than the second broadcast with those of `positions`.
    """
    source_start, source_length, target_start, target_length = windows[..., None].unbind(1)
    targets = positions[..., None] - target_start
    sources = torch.arange(side, dtype=windows.dtype, device=windows.device) - source_start
    scale = source_length / target_length
    distances = (sources - ((targets + 0.5) * scale - 0.5)).abs_()
    radius = scale.clamp(min=1) if antialias else 1
    weights = (radius - distances).clamp_(min=0)
    weights *= (sources >= 0) & (sources < source_length)
    is_padding = (targets < 0) | (targets >= target_length)
    return weights.div_(weights.sum(-1, keepdim=True).masked_fill_(is_padding, torch.inf))


def build_placement_matrices(
    positions: Array, lengths: Array, offsets: Array, side: int, like: Tensor
) -> Tensor:
    """Return the (N, L, `side`) weights at the (N, L) `positions` of an axis that is resized from
    `side` to the (N,) `lengths` and zero-padded at the (N,) `offsets`, on the device of `like`."""
    windows = np.stack(np.broadcast_arrays(0, side, offsets, lengths), 1)[..., None]
    return build_resize_matrices(
        to_device_tensor(positions, like.device, like.dtype),
        to_device_tensor(windows, like.device, like.dtype),
        side,
    )


def apply_axis_matrices(images: Tensor, vertical: Tensor, horizontal: Tensor) -> Tensor:
    """Map the (N, C, H, W) `images` by the (N, H, H) `vertical` and (N, W, W) `horizontal`."""
    return vertical[:, None] @ (images.flatten(1, 2) @ horizontal.mT).view(images.shape)
