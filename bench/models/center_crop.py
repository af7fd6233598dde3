"""The resize and center crop of `datamodules.image_io.read_image`, as a differentiable step."""

import functools

import torch
from torch import Tensor

from attacks.core.images import Size, get_image_size, straight_through, to_float, to_uint8


def compute_crop_size(image_size: Size, output_size: Size) -> tuple[float, float]:
    """Return the largest (height, width) in `image_size` with `output_size`'s aspect ratio."""
    scale = min(image_size[0] / output_size[0], image_size[1] / output_size[1])
    return scale * output_size[0], scale * output_size[1]


def resize_center_crop(pixels: Tensor, output_size: Size) -> Tensor:
    """Resample the center of (N, C, H, W) `pixels` to `output_size`, as `ImageOps.fit` does."""
    image_size = get_image_size(pixels)
    if image_size == output_size:
        return pixels
    sides = zip(image_size, compute_crop_size(image_size, output_size), output_size, strict=True)
    vertical, horizontal = (_build_bicubic_matrix(*side).to(pixels) for side in sides)
    with torch.autocast(pixels.device.type, enabled=False):
        return _round_to_8_bits(vertical @ _round_to_8_bits(pixels @ horizontal.T))


def _round_to_8_bits(pixels: Tensor) -> Tensor:
    """Round as Pillow does after each axis, with a straight-through gradient."""
    return straight_through(to_float(to_uint8(pixels)).to(pixels.dtype), pixels)


@functools.lru_cache(maxsize=8)
def _build_bicubic_matrix(input_length: int, crop_length: float, output_length: int) -> Tensor:
    """Return the (output_length, input_length) weights of Keys' antialiased kernel at a = -0.5."""
    with torch.inference_mode(False):  # The cached tensor may be saved for a backward pass later.
        scale, start = crop_length / output_length, (input_length - crop_length) / 2
        centers = start + scale * (torch.arange(output_length, dtype=torch.float64) + 0.5)
        x = ((torch.arange(input_length) + 0.5 - centers[:, None]) / max(scale, 1)).abs()
        inner, outer = (1.5 * x - 2.5) * x**2 + 1, -0.5 * (((x - 5) * x + 8) * x - 4)
        weights = torch.where(x < 1, inner, outer) * (x < 2)
        return (weights / weights.sum(1, keepdim=True)).float()
