"""Measure a stored image against its original. Shares no code with the attacks that it checks."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from bench.common.errors import ConfigError
from bench.results.audit import format_distance

SSIM_MARGIN = 5  # Half of the 11-pixel window.
SSIM_SIGMA = 1.5
SSIM_LUMINANCE_CONSTANT, SSIM_CONTRAST_CONSTANT = 0.01**2, 0.03**2
STRIP_PIXELS = 250_000  # SSIM takes about 200 bytes per pixel, so a large image is split.
ACCELERATOR_STRIP_COUNT = 16  # Per pass, to amortize the kernel launches.


class Distance(NamedTuple):
    """The size of a perturbation."""

    linf_levels: int  # L-infinity norm, in units of 1/255.
    l2: float  # L2 norm, on pixels in [0, 1].

    def exceeds(self, eps: float, norm: str) -> bool:
        """Return whether the distance in `norm` is above `eps`, which is on pixels in [0, 1]."""
        return (self.l2 * 255 if norm == "l2" else self.linf_levels) > eps * 255 + 1e-6


def measure_distance(stored: Tensor, clean: Tensor) -> Distance:
    """Return the distance between the uint8 (3, H, W) images `stored` and `clean`."""
    # In NumPy, since torch would start a thread pool in each of the writer's threads.
    difference = np.subtract(stored.numpy(), clean.numpy(), dtype=np.int32)
    squared_norm = np.square(difference).sum(dtype=np.int64)
    return Distance(int(np.abs(difference).max()), math.sqrt(squared_norm) / 255)


def check_budget(name: str, stored: Tensor, clean: Tensor, eps: float, norm: str) -> Distance:
    """Return the distance of the image `name` from `clean`, or raise if it exceeds `eps`."""
    if stored.shape != clean.shape:
        raise ConfigError(
            f"{name} has shape {tuple(stored.shape)}, but its original has {tuple(clean.shape)}."
        )
    if (distance := measure_distance(stored, clean)).exceeds(eps, norm):
        raise ConfigError(f"{name} is {format_distance(*distance, eps, norm)}.")
    return distance


def compute_ssim(stored: Tensor, clean: Tensor) -> list[float] | list[None]:
    """Return Wang et al.'s SSIM, averaged over the channels, of each pair of images in the uint8
    (N, 3, H, W) batches `stored` and `clean`. It is computed on their device.

    The values are None if the images are smaller than the Gaussian window.
    """
    if min(clean.shape[2:]) <= 2 * SSIM_MARGIN:
        return [None] * len(clean)
    height, width = (side - 2 * SSIM_MARGIN for side in clean.shape[2:])
    strip_height = max(1, STRIP_PIXELS // width)
    strips = [
        slice(top, top + strip_height + 2 * SSIM_MARGIN) for top in range(0, height, strip_height)
    ]
    chunk_pixels = STRIP_PIXELS * (1 if clean.is_cpu else ACCELERATOR_STRIP_COUNT)
    chunk_size = max(1, chunk_pixels // (min(height, strip_height) * width))
    row_sums = [
        torch.cat([_compute_ssim_map(x[:, :, rows], y[:, :, rows]).sum(3) for rows in strips], 2)
        for x, y in zip(stored.split(chunk_size), clean.split(chunk_size), strict=True)
    ]
    return (torch.cat(row_sums).cpu().double().mean((1, 2)) / width).tolist()


def _compute_ssim_map(first: Tensor, second: Tensor) -> Tensor:
    """Return the SSIM of each window that lies inside the uint8 (N, 3, H, W) images."""
    x, y = first / 255, second / 255
    moments = torch.stack([x, y, x * x + y * y, x * y])
    mean_x, mean_y, mean_squares, mean_product = _blur_axis(_blur_axis(moments, -2), -1)
    product, squares = mean_x * mean_y, mean_x * mean_x + mean_y * mean_y
    luminance = (2 * product + SSIM_LUMINANCE_CONSTANT) / (squares + SSIM_LUMINANCE_CONSTANT)
    covariance, variances = mean_product - product, mean_squares - squares
    contrast = (2 * covariance + SSIM_CONTRAST_CONSTANT) / (variances + SSIM_CONTRAST_CONSTANT)
    return luminance * contrast


def _blur_axis(values: Tensor, axis: int) -> Tensor:
    """A sum of shifted copies: the rounding of a convolution depends on the batch, and on TF32."""
    weights = np.exp(-0.5 * (np.arange(-SSIM_MARGIN, SSIM_MARGIN + 1) / SSIM_SIGMA) ** 2)
    shifted = values.unfold(axis, len(weights), 1).unbind(-1)
    total = torch.zeros_like(shifted[0], memory_format=torch.contiguous_format)
    for copy, weight in zip(shifted, (weights / weights.sum()).tolist(), strict=True):
        total.add_(copy, alpha=weight)
    return total
