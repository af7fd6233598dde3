"""The first stage of S4ST: a flip or a change of color."""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np
import torch
from torch import Tensor

from attacks.core.counter_rng import RandomKeys
from attacks.core.images import to_device_tensor
from attacks.views.base import BatchedView, SlotBatch, transform_rows
from bench.common.arrays import Array
from bench.common.validation import check_number

LUMA_WEIGHTS = 0.2989, 0.587, 0.114  # torchvision's.
HUE_PHASES = 5, 3, 1  # Of red, green and blue in the conversion from HSV, in sixths of a turn.


class Augmentation(IntEnum):
    FLIP = 0
    CONTRAST = 1
    BRIGHTNESS = 2
    SATURATION = 3
    HUE = 4
    IDENTITY = 5


@dataclass(frozen=True)
class Augment(BatchedView):
    """With `probability`, one of: a horizontal or vertical flip; contrast, brightness or saturation
    scaled by U(0, 2) and clipped to [0, 1]; the hue rotated by a uniform angle."""

    type_id = "Augment"

    copies: int = 1
    probability: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("augment probability", self.probability, high=1)

    def draw_parameters(self, keys: RandomKeys) -> tuple[Array, Array]:
        """Return the `Augmentation` of each of the rows `keys`, and its amount in [0, 1)."""
        applied, choices, amounts = keys.scalars(3).T
        kinds = (choices * Augmentation.IDENTITY).astype(int)
        return np.where(applied < self.probability, kinds, Augmentation.IDENTITY), amounts

    def transform_chunk(self, images: Tensor, slots: SlotBatch) -> Tensor:
        kinds, amounts = self.draw_parameters(slots.keys)
        for transform, is_selected in (
            (_flip, kinds == Augmentation.FLIP),
            (_rotate_hue, (kinds == Augmentation.HUE) & (images.shape[1] == 3)),
        ):
            rows = np.flatnonzero(is_selected)
            images = transform_rows(images, rows, transform, amounts[rows] - 0.5)
        rows = np.flatnonzero((kinds > Augmentation.FLIP) & (kinds < Augmentation.HUE))
        return transform_rows(images, rows, _scale_colors, kinds[rows], 2 * amounts[rows])


def _flip(images: Tensor, amounts: Array) -> Tensor:
    """Flip horizontally where the (N,) `amounts` are negative, and otherwise vertically."""
    is_horizontal = to_device_tensor(amounts < 0, images.device).view(-1, 1, 1, 1)
    return torch.where(is_horizontal, images.flip(3), images.flip(2))


def _scale_colors(images: Tensor, kinds: Array, factors: Array) -> Tensor:
    """Scale the offset from black (brightness), the luma (saturation) or its mean (contrast)."""
    is_used = kinds == np.array([[Augmentation.SATURATION], [Augmentation.CONTRAST]])
    table = np.vstack([factors, is_used * (1 - factors)])[..., None, None, None]
    factor, luma_weight, mean_weight = to_device_tensor(table, images.device, images.dtype)
    luma = _compute_luma(images)
    gray = luma_weight * luma + mean_weight * luma.mean((2, 3), keepdim=True)
    return (factor * images + gray).clamp(0, 1)


def _compute_luma(images: Tensor) -> Tensor:
    if images.shape[1] != 3:
        return images.mean(1, keepdim=True)
    weights = to_device_tensor(LUMA_WEIGHTS, images.device, images.dtype)
    return (images * weights.view(3, 1, 1)).sum(1, keepdim=True)


def _rotate_hue(images: Tensor, turns: Array) -> Tensor:
    """Rotate the HSV hue of the (N, 3, H, W) `images` by the (N,) `turns`."""
    value, sector = images.max(1, keepdim=True)
    chroma = value - images.min(1, keepdim=True).values
    differences = (images.roll(-1, 1) - images.roll(1, 1)).gather(1, sector)
    # In sixths of a turn.
    hue = (differences / chroma.masked_fill(chroma == 0, 1)).add(sector, alpha=2)
    phases = to_device_tensor(6 * turns[:, None] + HUE_PHASES, images.device, images.dtype)
    angles = (hue + phases[..., None, None]).remainder(6)
    return value - chroma * (2 - (angles - 2).abs()).clamp(0, 1)
