"""Validation, conversion, resizing and content hashes of image batches."""

import functools
import hashlib
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from bench.common.arrays import Array
from bench.common.errors import DataError

Size = tuple[int, int]

RANGE_TOLERANCE = 1e-5


def get_image_size(images: Tensor) -> Size:
    """Return the height and width of the (..., H, W) `images`."""
    return images.shape[-2], images.shape[-1]


def resize(images: Tensor, size: Size) -> Tensor:
    """Resize the (N, C, H, W) `images` to `size`. A crop would discard part of the perturbation."""
    if get_image_size(images) == size:
        return images
    return F.interpolate(images, size, mode="bilinear", antialias=True)


def to_device_tensor(values: Any, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Return `values`, an array or Python numbers, as a tensor of `dtype` on `device`."""
    tensor = torch.as_tensor(values, dtype=dtype)
    if device.type != "cuda":
        return tensor.to(device)
    # A copy from pageable memory would wait for the GPU.
    return tensor.pin_memory().to(device, non_blocking=True)


def scale_per_image(images: Tensor, factors: Array) -> Tensor:
    """Multiply each of the (N, C, H, W) `images` by its entry of `factors`."""
    return images * to_device_tensor(factors, images.device, images.dtype).view(-1, 1, 1, 1)


def build_affine_grid(matrices: Array, size: Size, like: Tensor) -> Tensor:
    """Return the (N, 2, H, W) grids of `size` for (N, 2, 3) `matrices`, with the dtype and device
    of `like`. They equal `F.affine_grid`'s, without its matrix product over all pixels."""
    coefficients = to_device_tensor(matrices[..., None, None], like.device, like.dtype)
    x_axis, y_axis, shift = coefficients.unbind(2)
    rows, columns = (
        torch.linspace(1 / side - 1, 1 - 1 / side, side, dtype=like.dtype, device=like.device)
        for side in size
    )
    return torch.addcmul(shift, rows[:, None], y_axis) + columns * x_axis


def sample_grid(images: Tensor, grid: Tensor, padding_mode: str = "zeros") -> Tensor:
    """Interpolate `images` bilinearly at the (x, y) of `grid` (N, 2, H, W), which span -1 to 1."""
    points = grid.permute(0, 2, 3, 1)
    return F.grid_sample(images, points, "bilinear", padding_mode, align_corners=False)


@functools.lru_cache(maxsize=8)
def build_dct_matrix(side: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return the (side, side) orthonormal DCT-II matrix of `dtype` on `device`.

    A matrix product is faster than an FFT at sides such as 299 = 13 * 23.
    """
    index = torch.arange(side, dtype=torch.float64)
    matrix = torch.cos(math.pi / side * index[:, None] * (index + 0.5)) * math.sqrt(2 / side)
    matrix[0] /= math.sqrt(2)
    return matrix.to(device, dtype)


def to_uint8(images: Tensor) -> Tensor:
    """Round `images` in [0, 1] to the nearest uint8 values."""
    return (images * 255).round().clamp(0, 255).to(torch.uint8)


def to_float(images: Tensor) -> Tensor:
    """Convert uint8 `images` to fp32 in [0, 1]."""
    return images.float() / 255


def straight_through(result: Tensor, source: Tensor) -> Tensor:
    """Return `result`, with its gradient passed unchanged to `source` (Athalye et al. 2018)."""
    return result.detach() + (source - source.detach())


def compute_image_ids(images: Tensor) -> list[str]:
    """Return a content hash for each of the (N, C, H, W) `images`.

    It keys the image's draws, which are therefore independent of the batch.
    """
    arrays = to_uint8(images).cpu().numpy()
    return [hashlib.sha256(image.tobytes()).hexdigest() for image in arrays]


def check_batch(images: Tensor, labels: Tensor) -> None:
    """Raise `DataError` unless `images` is (N, C, H, W) in [0, 1] and `labels` is (N,) indices."""
    if images.ndim != 4:
        raise DataError(f"images must be (N, C, H, W), not {tuple(images.shape)}.")
    if labels.shape != images.shape[:1] or (labels.is_floating_point() and len(labels)):
        raise DataError(
            f"labels must be {len(images)} class indices, one per image, "
            f"not {labels.dtype} of shape {tuple(labels.shape)}."
        )
    if not len(images):
        return
    low, high = (float(bound) for bound in torch.aminmax(images.detach()))
    if images.is_floating_point() and low >= -RANGE_TOLERANCE and high <= 1 + RANGE_TOLERANCE:
        return
    if low < -RANGE_TOLERANCE:
        advice = "If they are normalized, undo that and normalize inside the model."
    elif high > 2 or not images.is_floating_point():
        advice = "Divide them by 255."
    else:
        advice = "Remove any NaN and clamp them to [0, 1]."
    raise DataError(
        f"images must be floats in [0, 1], but these span {low:.4g} to {high:.4g}. {advice}"
    )


def create_probe_image(shape: tuple[int, ...]) -> Tensor:
    """Return a fixed (1, *shape) image, so that no decision about a model depends on the data."""
    generator = torch.Generator().manual_seed(0)
    channels, height, width = shape
    low_frequency = resize(torch.rand(1, channels, 12, 12, generator=generator), (height, width))
    return 0.9 * low_frequency + 0.1 * torch.rand(1, *shape, generator=generator)
