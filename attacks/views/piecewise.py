"""Per-pixel values from per-block parameters, for rows that are all cut differently.

Each axis is cut into at most K pieces. The work that is specific to a block is done on a table of
K lines per axis, and only the final gather touches every pixel.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from attacks.core.images import to_device_tensor
from bench.common.arrays import Array


class AxisTable(NamedTuple):
    """The parameters at each of the L positions of an axis, per piece of the other axis."""

    positions: Tensor  # (L,)
    pieces: Tensor  # (N, L): the piece that holds each position, in the first line.
    parameters: Tensor  # (N, P, K, L)


def expand_pieces(ends: Array, parameters: Array, side: int, like: Tensor) -> AxisTable:
    """Return the table of an axis of length `side`, with the dtype and device of `like`.

    Args:
        ends: (N, K, K): for each piece of the other axis, the exclusive end of each piece of this.
        parameters: (N, P, K, K): P values for each of those pieces.
    """
    positions = torch.arange(side, dtype=like.dtype, device=like.device)
    pieces = (positions >= to_device_tensor(ends[..., None], like.device, like.dtype)).sum(2)
    index = pieces[:, None].expand(-1, parameters.shape[1], -1, -1)
    values = to_device_tensor(parameters, like.device, like.dtype).gather(3, index)
    return AxisTable(positions, pieces[:, 0], values)


def expand_over_columns(values: Tensor, columns: AxisTable) -> Tensor:
    """Return (N, D, H, W) from (N, D, K, H) `values`, given per piece of `columns`."""
    index = columns.pieces[:, None, None].expand(-1, values.shape[1], values.shape[3], -1)
    return values.mT.gather(3, index)


def expand_over_rows(values: Tensor, rows: AxisTable) -> Tensor:
    """Return (N, D, H, W) from (N, D, K, W) `values`, given per piece of `rows`."""
    index = rows.pieces[:, None, :, None].expand(-1, values.shape[1], -1, values.shape[3])
    return values.gather(2, index)
