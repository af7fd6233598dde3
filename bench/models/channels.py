"""Convert between the RGB images of a run and the input of a one-channel model."""

import torch
from torch import Tensor

from attacks.core.images import to_float, to_uint8

GREEN_WEIGHT, BLUE_WEIGHT = 0.587, 0.114  # Of ITU-R BT.601 luma, as in Pillow and torchvision.


def convert_channels(pixels: Tensor, channel_count: int) -> Tensor:
    """Return the float (..., C, H, W) `pixels`, as luma if `channel_count` is 1 and C is 3."""
    if channel_count != 1 or pixels.shape[-3] == 1:
        return pixels
    red, green, blue = pixels.split(1, -3)
    return red + GREEN_WEIGHT * (green - red) + BLUE_WEIGHT * (blue - red)  # Exact for gray.


def to_attack_pixels(images: Tensor, channel_count: int) -> Tensor:
    """Return the uint8 RGB `images` as 8-bit values in [0, 1] with `channel_count` channels."""
    pixels = to_float(images)
    return to_float(to_uint8(convert_channels(pixels, 1))) if channel_count == 1 else pixels


def restore_channels(adversarial: Tensor, images: Tensor) -> Tensor:
    """Return the uint8 result of an attack on `to_attack_pixels(images, ...)` as RGB.

    A one-channel perturbation is added to each channel, so a gray image stays gray.
    """
    if adversarial.shape == images.shape:
        return adversarial
    perturbation = adversarial.short() - to_uint8(to_attack_pixels(images, 1)).short()
    return (images + perturbation).clamp(0, 255).to(torch.uint8)
