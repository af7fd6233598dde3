"""SIA: a random operation on each block, as one gather per chunk."""

from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from attacks.core.counter_rng import RandomKeys
from attacks.core.images import Size, get_image_size
from attacks.views.base import BatchedView, SlotBatch
from attacks.views.piecewise import AxisTable, expand_over_columns, expand_over_rows, expand_pieces
from bench.common.arrays import Array
from bench.common.validation import check_integer

BLOCK_NOISE_AMPLITUDE = 16 / 255  # Independent of the budget.


class Operation(IntEnum):
    ROLL_ROWS = 0
    ROLL_COLUMNS = 1
    FLIP_ROWS = 2
    FLIP_COLUMNS = 3
    FLIP_BOTH = 4
    SCALE = 5
    ADD_NOISE = 6


class BlockParameters(NamedTuple):
    row_ends: Array  # (N, K). An axis shorter than K ends with empty blocks.
    column_ends: Array  # (N, K)
    operations: Array  # (N, K, K), by block row and block column.
    amounts: Array  # (N, K, K) in [0, 1): the scale factor, or the roll as a fraction of the side.


@dataclass(frozen=True)
class Blocks(BatchedView):
    """SIA (Wang et al. 2023): each of `blocks` x `blocks` blocks keeps its position, and is
    rolled, flipped, rotated by 180 degrees, scaled or perturbed with noise."""

    type_id = "Blocks"

    copies: int = 20
    blocks: int = 3

    def __post_init__(self) -> None:
        super().__post_init__()
        check_integer("blocks blocks", self.blocks, high=32)

    def draw_parameters(self, size: Size, keys: RandomKeys) -> BlockParameters:
        """Return the parameters of the rows `keys`, for images of `size`."""
        scalars = keys.scalars(2 * self.blocks**2).reshape(-1, 2, self.blocks, self.blocks)
        return BlockParameters(
            self._draw_ends(size[0], keys.child("rows")),
            self._draw_ends(size[1], keys.child("columns")),
            (scalars[:, 0] * len(Operation)).astype(int),
            scalars[:, 1],
        )

    def transform_chunk(self, images: Tensor, slots: SlotBatch) -> Tensor:
        height, width = get_image_size(images)
        row_ends, column_ends, operations, amounts = self.draw_parameters(
            (height, width), slots.keys
        )
        flips_both = operations == Operation.FLIP_BOTH
        rows, source_rows = _compute_source_positions(
            row_ends,
            (amounts * (operations == Operation.ROLL_ROWS)).mT,
            (flips_both | (operations == Operation.FLIP_ROWS)).mT,
            height,
            images,
        )
        columns, source_columns = _compute_source_positions(
            column_ends,
            amounts * (operations == Operation.ROLL_COLUMNS),
            flips_both | (operations == Operation.FLIP_COLUMNS),
            width,
            images,
            np.where(operations == Operation.SCALE, amounts, 1),
            operations == Operation.ADD_NOISE,
        )
        index = expand_over_rows(source_columns, rows)
        index.add_(expand_over_columns(source_rows, columns), alpha=width)
        moved = images.flatten(2).gather(2, index.flatten(2).expand(-1, images.shape[1], -1))
        gain, has_noise = expand_over_rows(columns.parameters[:, -2:], rows).split(1, 1)
        noise = slots.keys.child("noise").uniform(
            images, -BLOCK_NOISE_AMPLITUDE, BLOCK_NOISE_AMPLITUDE
        )
        moved = moved.view(images.shape)
        return torch.where(has_noise > 0, (moved + noise).clamp(0, 1), moved * gain)

    def _draw_ends(self, side: int, keys: RandomKeys) -> Array:
        """Return (N, `blocks`) sorted ends, with distinct cuts that are uniform in 1..side - 1."""
        ends = np.full((len(keys), self.blocks), side)
        for count, scalars in enumerate(keys.scalars(min(self.blocks, side) - 1).T):
            cut = 1 + (scalars * (side - 1 - count)).astype(int)
            for earlier_cut in ends.T[:count]:
                cut += cut >= earlier_cut
            ends[:, count] = cut
            ends.sort(1)
        return ends


def _compute_source_positions(
    ends: Array, rolls: Array, is_flipped: Array, side: int, images: Tensor, *extras: Array
) -> tuple[AxisTable, Tensor]:
    """Return the table of an axis of `side`, and the (N, 1, K, side) source of each position.

    `ends` is (N, K). The other arrays are (N, K, K), with this axis last. `extras` become the last
    parameters of the table.
    """
    ends = np.broadcast_to(ends[:, None], rolls.shape).copy()
    lengths = np.diff(ends, prepend=0)
    starts = ends - lengths
    # source = start + (direction * position + offset) mod length
    offsets = np.where(is_flipped, ends - 1, -starts - np.floor(rolls * lengths))
    table = np.stack([starts, 1 - 2 * is_flipped, offsets, lengths, *extras], 1)
    axis = expand_pieces(ends, table, side, images)
    start, direction, offset, length = axis.parameters[:, :4].split(1, 1)
    sources = torch.addcmul(offset, direction, axis.positions).remainder_(length).add_(start)
    return axis, sources.long()
