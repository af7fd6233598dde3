"""BSR: shuffled and rotated blocks, as one sampling grid per row."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from attacks.core.counter_rng import RandomKeys
from attacks.core.images import Size, get_image_size, sample_grid, to_device_tensor
from attacks.views.base import BatchedView, SlotBatch
from attacks.views.piecewise import expand_over_columns, expand_over_rows, expand_pieces
from bench.common.arrays import Array
from bench.common.validation import check_integer, check_number


class Permutation(NamedTuple):
    """The pieces of an axis in their new order, along the last dimension. Some may be empty."""

    source_starts: Array
    lengths: Array

    @property
    def ends(self) -> Array:
        return self.lengths.cumsum(-1)

    @property
    def offsets(self) -> Array:
        """The source position minus the output position, within each piece."""
        return self.source_starts + self.lengths - self.ends


class ShuffleParameters(NamedTuple):
    is_vertical: Array  # (N,): the strips are cut along the width.
    strips: Permutation  # (N, 1, K)
    radians: Array  # (N, 1, K)
    segments: Permutation  # (N, K, K): within each strip.


@dataclass(frozen=True)
class Shuffle(BatchedView):
    """BSR (Wang et al. 2024): shuffle `blocks` strips, rotate each by up to `degrees`, then
    split each along the other axis and shuffle its segments."""

    type_id = "Shuffle"

    copies: int = 20
    blocks: int = 3
    degrees: float = 24.0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_integer("shuffle blocks", self.blocks, high=32)
        check_number("shuffle degrees", self.degrees, high=180)

    def draw_parameters(self, size: Size, keys: RandomKeys) -> ShuffleParameters:
        """Return the parameters of the rows `keys`, for images of `size`."""
        scalars = keys.scalars(1 + self.blocks)
        is_vertical = scalars[:, 0] < 0.5
        strip_sides, segment_sides = np.where(is_vertical[:, None], size[::-1], size).T
        return ShuffleParameters(
            is_vertical,
            self._draw_permutations(strip_sides, 1, keys.child("strips")),
            np.radians(self.degrees) * (2 * scalars[:, None, 1:] - 1),
            self._draw_permutations(segment_sides, self.blocks, keys.child("segments")),
        )

    def transform_chunk(self, images: Tensor, slots: SlotBatch) -> Tensor:
        size = get_image_size(images)
        parameters = self.draw_parameters(size, slots.keys)
        across, along, low, high = _compute_source_coordinates(parameters, images).split(1, 1)
        # A strip is padded with zeros, so sampling fades out within one pixel of its edge.
        clamped = across.clamp(low, high)
        weight = (across - clamped).abs_().neg_().add_(1).clamp_(min=0)
        # To the (x, y) coordinates of grid_sample, in which both sides span -1 to 1.
        pixel = 2 / np.array(size[::-1])
        is_across = parameters.is_vertical[:, None] == [True, False]
        factors = np.broadcast_arrays(is_across * pixel, ~is_across * pixel, pixel / 2 - 1)
        across_factor, along_factor, origin = to_device_tensor(
            np.stack(factors)[..., None, None], images.device, images.dtype
        )
        grid = torch.addcmul(origin, clamped, across_factor).addcmul_(along, along_factor)
        return sample_grid(images, grid) * weight

    def _draw_permutations(self, sides: Array, count: int, keys: RandomKeys) -> Permutation:
        scalars = keys.scalars(2 * count * self.blocks).reshape(-1, 2, count, self.blocks)
        sides = sides[:, None, None]
        is_used = np.arange(self.blocks) < np.maximum(1, sides // 2)
        totals = ((1 + scalars[:, 0]) * is_used).cumsum(-1)
        ends = (sides * totals / totals[..., -1:]).round()
        lengths, order = np.diff(ends, prepend=0), scalars[:, 1].argsort(-1)
        return Permutation(*(np.take_along_axis(x, order, -1) for x in (ends - lengths, lengths)))


def _compute_source_coordinates(parameters: ShuffleParameters, images: Tensor) -> Tensor:
    """Return (N, 4, H, W): each pixel's source position across the strips and along them, and the
    first and last position of its strip. Each is a sum of one piecewise linear term per axis."""
    is_vertical, strips, radians, segments = parameters
    cos, sin = np.cos(radians), np.sin(radians)
    first, last = strips.source_starts, strips.source_starts + strips.lengths - 1
    strip_center = (first + last) / 2
    segment_center = (segments.ends[..., -1:] - 1) / 2
    across = strips.offsets - strip_center  # At position 0, relative to the center of rotation.
    along = segments.offsets - segment_center
    # Four slopes, then four intercepts.
    strip_terms = cos, -sin, 0, 0, strip_center + cos * across, -sin * across, first, last
    cos, sin = cos.mT, sin.mT
    segment_terms = sin, cos, 0, 0, sin * along, segment_center + cos * along, 0, 0
    strip_table, segment_table = (
        np.stack([np.broadcast_to(term, along.shape) for term in (ends, *terms)], 1)
        for ends, terms in ((strips.ends, strip_terms), (segments.ends, segment_terms))
    )
    axes, lines = [], []
    for side, is_strip_axis in zip(images.shape[2:], (~is_vertical, is_vertical), strict=True):
        table = np.where(is_strip_axis[:, None, None, None], strip_table, segment_table)
        axes.append(axis := expand_pieces(table[:, 0], table[:, 1:], side, images))
        slopes, intercepts = axis.parameters.chunk(2, 1)
        lines.append(torch.addcmul(intercepts, slopes, axis.positions))
    return expand_over_columns(lines[0], axes[1]).add_(expand_over_rows(lines[1], axes[0]))
