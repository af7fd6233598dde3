"""The operators of OPS: random compositions of flips, shifts, rotations, dimming and padding."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from attacks.core.counter_rng import RandomKeys
from attacks.core.images import Size, get_image_size, scale_per_image, to_device_tensor
from attacks.views.base import BatchedView, SlotBatch, transform_rows
from attacks.views.resampling import apply_axis_matrices, build_placement_matrices
from bench.common.arrays import Array

MIN_DEPTH, MAX_DEPTH = 2, 4


class Operator(NamedTuple):
    """A basic operator. The defaults are the identity, and axis 0 is the vertical one."""

    flip_axis: int = -1
    roll_axis: int = -1
    degrees: int = 0
    divisor: int = 1
    rate: float = 1.0  # Enlarge to a side in [s, rate * s), pad to rate * s, and resize to s.


ANGLES = 0, 5, -5, 15, -15, 45, -45, 90, -90, 180
OPERATORS = (
    *(Operator(degrees=degrees) for degrees in ANGLES),  # The first is the identity.
    *(Operator(flip_axis=axis) for axis in (0, 1)),
    *(Operator(roll_axis=axis) for axis in (0, 1)),
    *(Operator(divisor=divisor) for divisor in range(2, 9)),
    *(Operator(rate=tenths / 10) for tenths in range(11, 30, 2)),
)
FLIP_AXES, ROLL_AXES, DEGREES, DIVISORS, RATES = np.array(OPERATORS).T
IS_SEPARABLE = (FLIP_AXES >= 0) | (ROLL_AXES >= 0) | (RATES > 1)


@dataclass(frozen=True)
class Compose(BatchedView):
    """A composition of 2 to 4 of the 31 `OPERATORS`, drawn with replacement (Guo et al. 2025)."""

    type_id = "Compose"

    copies: int = 30

    def draw_parameters(self, keys: RandomKeys) -> tuple[Array, Array]:
        """Return the (N, 4) indices into `OPERATORS` of the rows `keys`, in order of application,
        and (N, 4, 3) amounts in [0, 1): the roll or the enlargement, and the two offsets."""
        depths = MIN_DEPTH + (keys.scalars(1) * (MAX_DEPTH - MIN_DEPTH + 1)).astype(int)
        scalars = keys.child("operators").scalars(4 * MAX_DEPTH).reshape(-1, MAX_DEPTH, 4)
        indices = (scalars[..., 0] * len(OPERATORS)).astype(int)
        return indices * (np.arange(MAX_DEPTH) < depths), scalars[..., 1:]

    def transform_chunk(self, images: Tensor, slots: SlotBatch) -> Tensor:
        indices, amounts = self.draw_parameters(slots.keys)
        # The matrices of all stages are built together, which takes a quarter of the kernels.
        stages, rows = np.nonzero(IS_SEPARABLE[indices].T)
        vertical, horizontal = (
            _build_matrices(indices[rows, stages], amounts[rows, stages], axis, images)
            for axis in (0, 1)
        )
        for stage, stage_indices in enumerate(indices.T):
            part = slice(*np.searchsorted(stages, [stage, stage + 1]))
            images = transform_rows(
                images, rows[part], apply_axis_matrices, vertical[part], horizontal[part]
            )
            rotated_rows = np.flatnonzero(DEGREES[stage_indices])
            images = transform_rows(images, rotated_rows, _rotate, stage_indices[rotated_rows])
        # All operators are linear, so the divisions commute with the others.
        return scale_per_image(images, 1 / DIVISORS[indices].prod(1))


def _rotate(images: Tensor, angle_indices: Array) -> Tensor:
    table = _build_rotation_sources(get_image_size(images), images.device)
    sources = table[to_device_tensor(angle_indices, images.device)]
    padded = F.pad(images.flatten(2), (1, 0))
    return padded.gather(2, sources[:, None].expand(-1, images.shape[1], -1)).view(images.shape)


def _build_matrices(indices: Array, amounts: Array, axis: int, images: Tensor) -> Tensor:
    """Return the (N, L, L) matrices of the operators' flips, rolls and paddings along `axis`."""
    side = images.shape[2 + axis]
    padded_sides = (side * RATES[indices]).astype(int)
    lengths = side + (amounts[:, 0] * (padded_sides - side)).astype(int)
    offsets = (amounts[:, 1 + axis] * (padded_sides - lengths)).astype(int)
    rolls = (ROLL_AXES[indices] == axis) * (amounts[:, 0] * side).astype(int)
    positions = (np.arange(side) - rolls[:, None]) % side
    positions = np.where(FLIP_AXES[indices, None] == axis, side - 1 - positions, positions)
    # The resize back to `side` interpolates between two positions of the padded axis.
    fractions, lower = np.modf((positions + 0.5) * padded_sides[:, None] / side - 0.5)
    taps = np.hstack([lower, lower + 1])
    first, second = build_placement_matrices(taps, lengths, offsets, side, images).chunk(2, 1)
    return first.lerp(second, to_device_tensor(fractions[..., None], images.device, images.dtype))


@functools.lru_cache(maxsize=8)
def _build_rotation_sources(size: Size, device: torch.device) -> Tensor:
    """Return, for each of `ANGLES`, each pixel's flat source index plus 1, or 0 for the padding.

    They are computed on the CPU, because devices break the nearest neighbor's ties differently.
    """
    from torchvision.transforms.functional import rotate  # Slow to import.

    # In fp32, whose ties are the release's. It cannot represent a flat index above 2^24.
    coordinates = torch.tensor(np.indices(size), dtype=torch.float32)
    coordinates[1] += 1
    rows, columns = torch.stack([rotate(coordinates, angle) for angle in ANGLES], 1).long()
    return (rows * size[1] + columns).flatten(1).to(device)
