"""Views that resize, translate or rotate the image."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from attacks.core.counter_rng import RandomKeys
from attacks.core.images import (
    Size,
    build_affine_grid,
    get_image_size,
    sample_grid,
    scale_per_image,
    to_device_tensor,
)
from attacks.views.base import BatchedView, SlotBatch
from bench.common.arrays import Array
from bench.common.validation import check_bool, check_number

OUTSIDE_COORDINATE = -3  # At least a pixel outside an image of any size.
NEAREST_PADDING_VALUE = 0.5  # NAA's release pads with 0 on pixels in [-1, 1].


class Placements(NamedTuple):
    """The size of each enlarged image, and its offset in the padded output."""

    is_applied: Array  # (N,)
    sizes: Array  # (N, 2): height and width.
    offsets: Array  # (N, 2): top and left.


@dataclass(frozen=True)
class Diverse(BatchedView):
    """DI (Xie et al. 2019): with `probability`, enlarge to a side in [s, rate * s) and pad with
    zeros, at a random offset, to rate * s."""

    type_id = "Diverse"

    copies: int = 1
    probability: float = 0.5
    rate: float = 1.15

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("diverse probability", self.probability, high=1)
        check_number("diverse rate", self.rate, low=1, high=4)

    def draw_placements(self, size: Size, keys: RandomKeys) -> Placements:
        """Return the placements of the rows `keys`, for images of `size`."""
        scalars, max_padding = keys.scalars(4), np.subtract(self._get_padded_size(size), size)
        # One draw for both sides keeps the aspect ratio.
        growth = (scalars[:, 1:2] * max_padding).astype(int)
        offsets = scalars[:, 2:] * (self._get_max_offset(max_padding - growth, max_padding) + 1)
        is_applied = (scalars[:, 0] < self.probability) & max_padding.any()
        return Placements(is_applied, size + growth, offsets.astype(int))

    def group_rows_by_size(self, size: Size, slots: SlotBatch) -> dict[Size, Array]:
        is_applied = self.draw_placements(size, slots.keys).is_applied
        padded_size = self._get_padded_size(size)
        return {padded_size: np.flatnonzero(is_applied), size: np.flatnonzero(~is_applied)}

    def transform_chunk(self, images: Tensor, slots: SlotBatch) -> Tensor:
        size = get_image_size(images)
        is_applied, sizes, offsets = self.draw_placements(size, slots.keys)
        if not is_applied.any():
            return images
        # Per axis, the source coordinate is linear in the position. Beyond -1 to 1 is the padding.
        limits = np.broadcast_to(1 - 1 / np.array(size), sizes.shape)
        table = np.stack([2 / sizes, (1 - 2 * offsets) / sizes - 1, -limits, limits])
        slope, intercept, low, high = to_device_tensor(
            table[..., None], images.device, images.dtype
        )
        height, width = self._get_padded_size(size)
        positions = torch.arange(max(height, width), dtype=images.dtype, device=images.device)
        sources = torch.addcmul(intercept, slope, positions)
        # Resizing repeats the border pixels, where grid_sample would blend them with zeros.
        y, x = (
            sources.clamp(low, high).masked_fill_(sources.abs() > 1, OUTSIDE_COORDINATE).unbind(1)
        )
        grid = torch.stack(torch.broadcast_tensors(x[:, None, :width], y[:, :height, None]), 1)
        return sample_grid(images, grid)

    def _get_max_offset(self, padding: Array, max_padding: Array) -> Array:
        return padding

    def _get_padded_size(self, size: Size) -> Size:
        return int(size[0] * self.rate), int(size[1] * self.rate)


@dataclass(frozen=True)
class NearestDiverse(Diverse):
    """The DI of NAA's release, for the `-pd` attacks: nearest-neighbor interpolation and mid-gray
    padding, resized back to the input size.

    It selects the same indices as TensorFlow 1.
    """

    type_id = "NearestDiverse"
    padding_value = NEAREST_PADDING_VALUE

    def group_rows_by_size(self, size: Size, slots: SlotBatch) -> dict[Size, Array]:
        return BatchedView.group_rows_by_size(self, size, slots)

    def transform_chunk(self, images: Tensor, slots: SlotBatch) -> Tensor:
        size = get_image_size(images)
        is_applied, sizes, offsets = self.draw_placements(size, slots.keys)
        images = F.pad(images, (0, 1, 0, 1), value=self.padding_value)
        for axis, (side, padded_side) in enumerate(
            zip(size, self._get_padded_size(size), strict=True)
        ):
            positions, enlarged_sides = np.arange(side), sizes[:, axis, None]
            enlarged = _find_nearest(positions, padded_side, side) - offsets[:, axis, None]
            is_inside = (enlarged >= 0) & (enlarged < enlarged_sides)
            sources = np.where(is_inside, _find_nearest(enlarged, side, enlarged_sides), side)
            sources = np.where(is_applied[:, None], sources, positions)
            index = to_device_tensor(sources, images.device)[:, None, :, None]
            # Gather the rows, then transpose for the other axis.
            images = images.gather(2, index.expand(-1, images.shape[1], -1, images.shape[3])).mT
        return images

    def _get_max_offset(self, padding: Array, max_padding: Array) -> Array:
        # The upper bound of tf.random_uniform is exclusive. With a max_padding of 1 (sides under
        # 19 px at rate 1.108) that would make every draw the identity, so it is inclusive there.
        return padding - (max_padding > 1)


def _find_nearest(positions: Array, input_side: int, output_side: int | Array) -> Array:
    """Return the source of each of `positions` in a resize whose scale is an fp32 number."""
    scale = np.float32(input_side) / np.asarray(output_side, np.float32)
    return np.minimum(np.floor(positions.astype(np.float32) * scale).astype(int), input_side - 1)


@dataclass(frozen=True)
class Jitter(BatchedView):
    """The view of `spill`: a random affine transformation and brightness factor.

    It zooms in or out by up to `zoom`, rotates by up to `degrees`, mirrors with probability `flip`,
    translates within the margin that the zoom leaves plus `shift`, and scales the brightness by a
    factor from `darkest` to `brightest`. The output has `rate` times the image's sides. The padding
    is black or, if `reflect`, the image's reflection.
    """

    type_id = "Jitter"

    copies: int = 1
    zoom: float = 1.4
    degrees: float = 10.0
    flip: float = 0.5
    shift: float = 0.025  # As a fraction of a side.
    darkest: float = 0.8
    brightest: float = 1.1
    rate: float = 0.9
    reflect: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("jitter zoom", self.zoom, low=1, high=10)
        check_number("jitter degrees", self.degrees, high=180)
        check_number("jitter flip", self.flip, high=1)
        check_number("jitter shift", self.shift, high=0.5)
        check_number("jitter brightest", self.brightest, high=10)
        check_number("jitter darkest", self.darkest, high=self.brightest)
        check_number("jitter rate", self.rate, low=0.1, high=4)
        check_bool("jitter reflect", self.reflect)

    def group_rows_by_size(self, size: Size, slots: SlotBatch) -> dict[Size, Array]:
        return super().group_rows_by_size(self._get_output_size(size), slots)

    def transform_chunk(self, images: Tensor, slots: SlotBatch) -> Tensor:
        height, width = get_image_size(images)
        scalars = slots.keys.scalars(6).T
        zoom, rotation, x_shift, y_shift = 2 * scalars[:4] - 1
        scale, angle = self.zoom**zoom, math.radians(self.degrees) * rotation
        mirror = np.where(scalars[4] < self.flip, -1, 1)
        max_offset = abs(1 - scale) + 2 * self.shift
        cos, sin = scale * np.cos(angle), scale * np.sin(angle)
        # Both sides span -1 to 1 here, so a true rotation needs their ratio.
        matrix = [
            [mirror * cos, -sin * height / width, max_offset * x_shift],
            [mirror * sin * width / height, cos, max_offset * y_shift],
        ]
        matrices = np.array(matrix).transpose(2, 0, 1)
        grid = build_affine_grid(matrices, self._get_output_size((height, width)), images)
        sampled = sample_grid(images, grid, "reflection" if self.reflect else "zeros")
        return scale_per_image(sampled, self.darkest + (self.brightest - self.darkest) * scalars[5])

    def _get_output_size(self, size: Size) -> Size:
        return math.ceil(size[0] * self.rate), math.ceil(size[1] * self.rate)
