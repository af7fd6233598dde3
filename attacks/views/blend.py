"""SID: each block blended with a thumbnail of the whole image."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from attacks.core.counter_rng import RandomKeys
from attacks.core.images import Size, get_image_size, sample_grid
from attacks.views.base import BatchedView, SlotBatch
from attacks.views.piecewise import AxisTable, expand_over_rows, expand_pieces
from attacks.views.resampling import apply_axis_matrices, build_placement_matrices
from bench.common.arrays import Array
from bench.common.validation import check_integer, check_number

LOW_FREQUENCY_FRACTION = 0.4


class BlendParameters(NamedTuple):
    ends: Array  # (N, 2, K): of the block rows, and of the block columns. Blocks may be empty.
    # (N, K, K): 0 keeps the block, 0.5 averages it with the thumbnail, and 1 replaces its high
    # frequencies by the thumbnail's.
    thumbnail_weights: Array
    mirrors_thumbnail: Array  # (N, K, K)
    mirrors_block: Array  # (N, K, K)
    sizes: Array  # (N, 2): the height and width after shrinking.
    offsets: Array  # (N, 2): top and left.
    mirrors_image: Array  # (N,)


@dataclass(frozen=True)
class Blend(BatchedView):
    """SID (Zhou et al. 2025): each of `blocks` x `blocks` blocks is kept, or blended with the
    whole image resized to it, and mirrored at random. Copy k is then shrunk by the fraction
    `shrink` * k / `copies`, padded with zeros and mirrored at random."""

    type_id = "Blend"

    copies: int = 20
    blocks: int = 2
    shrink: float = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        check_integer("blend blocks", self.blocks, high=32)
        check_number("blend shrink", self.shrink, high=1)

    def draw_parameters(self, size: Size, keys: RandomKeys, copy_indices: Array) -> BlendParameters:
        """Return the parameters of the rows `keys`, for images of `size`."""
        count, sides, scalars = self.blocks, np.array(size), keys.scalars(3)
        totals = (0.1 + 0.8 * keys.child("cuts").scalars(2 * count)).reshape(-1, 2, count).cumsum(2)
        choices = keys.child("blocks").scalars(4 * count**2).reshape(-1, 4, count, count) < 0.5
        ratios = 1 - copy_indices[:, None] * self.shrink / self.copies
        sizes = np.maximum(1, (sides * ratios).astype(int))
        return BlendParameters(
            (sides[:, None] * totals / totals[..., -1:]).round(),
            choices[:, 0] * np.where(choices[:, 1], 1, 0.5),
            choices[:, 2],
            choices[:, 3],
            sizes,
            (scalars[:, :2] * (sides - sizes)).astype(int),
            scalars[:, 2] < 0.5,
        )

    def transform_chunk(self, images: Tensor, slots: SlotBatch) -> Tensor:
        height, width = size = get_image_size(images)
        parameters = self.draw_parameters(size, slots.keys, slots.copy_indices)
        sizes, offsets = parameters.sizes.T, parameters.offsets.T
        rows, columns = np.arange(height)[None], np.arange(width)
        columns = np.where(parameters.mirrors_image[:, None], columns[::-1], columns)
        return apply_axis_matrices(
            _blend_blocks(images, parameters),
            build_placement_matrices(rows, sizes[0], offsets[0], height, images),
            build_placement_matrices(columns, sizes[1], offsets[1], width, images),
        )


def _blend_blocks(images: Tensor, parameters: BlendParameters) -> Tensor:
    # Mirroring commutes with both blends, so a block's mirror is applied to their two inputs.
    mirrors_thumbnail = parameters.mirrors_thumbnail ^ parameters.mirrors_block
    extras = parameters.thumbnail_weights, 1 - 2 * mirrors_thumbnail, parameters.mirrors_block
    rows = _expand_axis(parameters.ends[:, 0], images.shape[2], images)
    columns = _expand_axis(parameters.ends[:, 1], images.shape[3], images, *extras)
    starts, lengths, weights, directions, is_mirrored = columns.parameters.unbind(1)
    mirrored = 2 * starts + lengths - 1 - columns.positions
    sources = torch.where(is_mirrored > 0, mirrored, columns.positions)
    lines = weights, directions * _to_block_coordinates(columns), sources
    weights, x, sources = expand_over_rows(torch.stack(lines, 1), rows).split(1, 1)

    blocks = images.gather(3, sources.long().expand_as(images))
    y = _to_block_coordinates(rows)[:, :1, :, None].expand_as(x)
    differences = sample_grid(images, torch.cat([x, y], 1), "border") - blocks
    low_frequencies = apply_axis_matrices(differences, *map(_build_low_pass, (rows, columns)))
    return blocks + weights * differences - (weights == 1) * low_frequencies


def _expand_axis(ends: Array, side: int, like: Tensor, *extras: Array) -> AxisTable:
    """Return the table of the blocks' starts, lengths and (N, K, K) `extras`, for (N, K) `ends`."""
    ends = ends[:, None].repeat(ends.shape[1], 1)
    lengths = np.diff(ends, prepend=0)
    return expand_pieces(ends, np.stack([ends - lengths, lengths, *extras], 1), side, like)


def _to_block_coordinates(axis: AxisTable) -> Tensor:
    """Return the (N, K, L) positions on a scale on which each block spans -1 to 1."""
    starts, lengths = axis.parameters[:, :2].unbind(1)
    return (2 * (axis.positions - starts) + 1) / lengths - 1


def _build_low_pass(axis: AxisTable) -> Tensor:
    """Return the (N, L, L) projections onto the lowest DCT frequencies of each block."""
    starts, lengths = axis.parameters[:, :2, 0, :, None].unbind(1)
    # The DCT matrix is block diagonal: an index within a block is a frequency and a position.
    indices = axis.positions[:, None] - starts
    is_low = indices < (lengths * LOW_FREQUENCY_FRACTION).floor()
    scales = ((1 + (indices > 0)) / lengths).sqrt() * is_low
    basis = (math.pi * indices / lengths * (indices.mT + 0.5)).cos_().mul_(scales)
    basis *= starts == starts.mT
    return basis.mT @ basis
