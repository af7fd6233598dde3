"""Spatial smoothing of the gradient."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from attacks.rules.base import Rule, Step
from bench.common.validation import check_kernel_size, check_number


@dataclass(frozen=True)
class Smooth(Rule):
    """TI (Dong et al. 2019): convolve each channel with a zero-padded Gaussian."""

    type_id = "Smooth"

    inner: Rule
    size: int = 7
    sigma: float = 1.0

    def __post_init__(self) -> None:
        check_kernel_size("smooth size", self.size)
        check_number("smooth sigma", self.sigma, low=0.01)

    def update(self, x: Tensor, state: Any, step: Step) -> tuple[Tensor, Any]:
        gradient, state = self.inner.update(x, state, step)
        kernel = _build_gaussian_kernel(self.size, self.sigma, x.dtype, x.device)
        return convolve_channels(gradient, kernel), state


@functools.lru_cache(maxsize=8)
def _build_gaussian_kernel(
    size: int, sigma: float, dtype: torch.dtype, device: torch.device
) -> Tensor:
    offsets = torch.arange(size, dtype=dtype, device=device) - size // 2
    kernel_1d = torch.softmax(-0.5 * (offsets / sigma) ** 2, dim=0)
    return torch.outer(kernel_1d, kernel_1d)


def convolve_channels(images: Tensor, kernel: Tensor) -> Tensor:
    """Convolve each channel of the (N, C, H, W) `images` with the square, zero-padded `kernel`."""
    # As the channels of one image: with three channels, most lanes of the CPU kernel would idle.
    planes = images.reshape(1, -1, *images.shape[2:])
    weight = kernel.expand(planes.shape[1], 1, *kernel.shape)
    return F.conv2d(planes, weight, padding=len(kernel) // 2, groups=len(weight)).view_as(images)
