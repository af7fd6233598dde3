"""The second stage of S4ST: each block zoomed in or out within its own borders."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from torch import Tensor

from attacks.core.counter_rng import RandomKeys
from attacks.core.images import Size, get_image_size
from attacks.views.base import BatchedView, SlotBatch
from attacks.views.piecewise import AxisTable, expand_pieces
from attacks.views.resampling import build_resize_matrices
from bench.common.arrays import Array
from bench.common.validation import check_number

MAX_BLOCK_COUNT = 3  # Per axis. The other axis has one block fewer, and ends with an empty one.
MIN_BLOCK_SIDE = 30  # In pixels. It shrinks in proportion on a side below REFERENCE_SIDE.
REFERENCE_SIDE = 224


class RescaleParameters(NamedTuple):
    ends: Array  # (N, 2, K): of the block rows, and of the block columns.
    scales: Array  # (N, K, K), by block row and block column.
    offsets: Array  # (N, 2, K, K) in [0, 1): top and left, as fractions of their ranges.


@dataclass(frozen=True)
class Rescale(BatchedView):
    """S4ST (Liu et al. 2024): with `probability`, each of 2 x 3 or 3 x 2 blocks is scaled by
    U(1 / `rate`, `rate`), and padded with zeros or cropped to its size at a random offset."""

    type_id = "Rescale"

    copies: int = 1
    probability: float = 0.9
    rate: float = 1.9

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("rescale probability", self.probability, high=1)
        check_number("rescale rate", self.rate, low=1, high=10)

    def draw_parameters(self, size: Size, keys: RandomKeys) -> RescaleParameters:
        """Return the parameters of the rows `keys`, for images of `size`."""
        count, sides = MAX_BLOCK_COUNT, np.array(size)[:, None]
        block_counts = count - ((keys.scalars(1) < 0.5) == [True, False])[..., None]
        min_sides = MIN_BLOCK_SIDE * np.minimum(1, sides / REFERENCE_SIDE)
        # Sorted uniform cuts of the spare length are distributed as the release's rejection
        # sampling, which does not terminate on a side under 90 px.
        ranks = np.arange(1, count + 1)
        is_cut = ranks < block_counts
        cuts = np.where(is_cut, keys.child("cuts").scalars(2 * count).reshape(-1, 2, count), 1)
        ends = np.sort(cuts) * (sides - block_counts * min_sides) + ranks * min_sides
        scalars = keys.child("blocks").scalars(4 * count**2).reshape(-1, 4, count, count)
        scales = 1 / self.rate + (self.rate - 1 / self.rate) * scalars[:, 0]
        return RescaleParameters(
            np.where(is_cut, ends.astype(int), sides),
            np.where(scalars[:, 1] < self.probability, scales, 1),
            scalars[:, 2:],
        )

    def transform_chunk(self, images: Tensor, slots: SlotBatch) -> Tensor:
        height, width = size = get_image_size(images)
        ends, scales, offsets = self.draw_parameters(size, slots.keys)
        rows = _expand_windows(ends[:, 0], scales.mT, offsets[:, 0].mT, height, images)
        columns = _expand_windows(ends[:, 1], scales, offsets[:, 1], width, images)
        # A block reads only its own pixels, so the axes can be resized one after the other.
        return _resize_last_axis(_resize_last_axis(images, columns, rows).mT, rows, columns).mT


def _expand_windows(
    ends: Array, scales: Array, offsets: Array, side: int, like: Tensor
) -> AxisTable:
    """Return the table of each block's `windows` for `build_resize_matrices`. `ends` is (N, K);
    `scales` and `offsets` are (N, K, K), with this axis last."""
    ends = ends[:, None].repeat(ends.shape[1], 1)
    lengths = np.diff(ends, prepend=0)
    starts = ends - lengths
    source_lengths = np.maximum(1, np.round(lengths / np.maximum(scales, 1)))
    target_lengths = np.maximum(1, np.floor(lengths * np.minimum(scales, 1)))
    # As in the release, a crop can touch the block's end, and a shrunk block cannot.
    source_starts = starts + np.floor(offsets * (lengths - source_lengths + 1))
    target_starts = starts + np.floor(offsets * (lengths - target_lengths))
    windows = np.stack([source_starts, source_lengths, target_starts, target_lengths], 1)
    return expand_pieces(ends, windows, side, like)


def _resize_last_axis(images: Tensor, axis: AxisTable, other_axis: AxisTable) -> Tensor:
    side = images.shape[3]
    matrices = build_resize_matrices(axis.positions, axis.parameters, side, antialias=True)
    # Every line is resized with the matrix of each piece, and keeps the result of its own.
    resized = images.flatten(1, 2) @ matrices.flatten(1, 2).mT
    resized = resized.view(*images.shape[:3], -1, side)
    index = other_axis.pieces[:, None, :, None, None]
    return resized.gather(3, index.expand(*images.shape[:3], 1, side)).squeeze(3)
