"""The interface of views: input transformations over whose copies the gradient is averaged.

A row is one copy of one image. A `View` draws for each row separately, and a `BatchedView` for a
whole chunk of rows. Views are never clipped to [0, 1].
"""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from attacks.core.counter_rng import RandomKeys
from attacks.core.images import Size, to_device_tensor
from attacks.core.rng import RandomStream
from attacks.views.partners import Partners
from bench.common.arrays import Array
from bench.common.validation import MAX_SAMPLE_COUNT, check_integer


class Slot(NamedTuple):
    """The context in which a view draws the parameters of one row."""

    stream: RandomStream
    copy: int  # An index below the view's `copies`.
    label: int
    eps: float
    partners: Partners | None


class SlotBatch(NamedTuple):
    """The slots of N rows, as arrays on the host."""

    keys: RandomKeys
    copy_indices: Array
    labels: Array
    eps: float
    partners: Partners | None
    create_stream: Callable[[int], RandomStream]  # From a row's index. Only a `View` calls it.

    @classmethod
    def from_slots(cls, slots: Sequence[Slot]) -> "SlotBatch":
        """Return the batch of `slots`, which share `eps` and `partners`."""
        streams, copy_indices, labels, eps, partners = zip(*slots, strict=True)
        keys, arrays = RandomKeys.from_streams(streams), (np.array(copy_indices), np.array(labels))
        return cls(keys, *arrays, eps[0], partners[0], streams.__getitem__)

    def select_rows(self, rows: Array) -> "SlotBatch":
        """Return the slots at the indices `rows`."""
        return self._replace(
            keys=self.keys[rows],
            copy_indices=self.copy_indices[rows],
            labels=self.labels[rows],
            create_stream=lambda row: self.create_stream(rows[row]),
        )

    def to_slots(self) -> list[Slot]:
        """Return a `Slot` per row."""
        pairs = zip(self.copy_indices.tolist(), self.labels.tolist(), strict=True)
        return [
            Slot(self.create_stream(row), copy, label, self.eps, self.partners)
            for row, (copy, label) in enumerate(pairs)
        ]


class View(ABC):
    """An input transformation. The gradient is averaged over `copies` draws per image."""

    copies: int = 1

    def __post_init__(self) -> None:
        check_integer(f"{type(self).__name__.lower()} copies", self.copies, MAX_SAMPLE_COUNT)

    def output_size(self, size: Size, slot: Slot) -> Size:
        """Return the transformed size of the row `slot`, whose input has `size`.

        It is known before `apply`, so that rows of equal size can share a forward pass.
        """
        return size

    @abstractmethod
    def draw(self, like: Tensor, slot: Slot) -> Any:
        """Return the parameters of the row `slot`. `like` (C, H, W) provides only the shape,
        dtype and device."""

    @abstractmethod
    def apply(self, images: Tensor, draws: Sequence[Any]) -> Tensor:
        """Transform each of the (N, C, H, W) `images` by its entry of `draws`. All rows have the
        same output size."""

    def group_rows_by_size(self, size: Size, slots: SlotBatch) -> dict[Size, Array]:
        """Return the indices in `slots` of the rows of each output size, for inputs of `size`."""
        groups = defaultdict(list)
        for row, slot in enumerate(slots.to_slots()):
            groups[self.output_size(size, slot)].append(row)
        return {output_size: np.array(rows) for output_size, rows in groups.items()}

    def transform_chunk(self, images: Tensor, slots: SlotBatch) -> Tensor:
        """Transform the (N, C, H, W) `images`, whose N `slots` have the same output size."""
        like = images.detach()[0]
        return self.apply(images, [self.draw(like, slot) for slot in slots.to_slots()])


class BatchedView(View):
    """A view whose operator count does not depend on the number of rows.

    A subclass implements `transform_chunk`, and `group_rows_by_size` if it changes the size. The
    per-row methods delegate to those, so that a `View` can wrap it.
    """

    is_random = True

    def __init_subclass__(cls) -> None:
        if ignored := vars(cls).keys() & {"draw", "apply", "output_size"}:
            raise TypeError(
                f"{cls.__name__}.{min(ignored)} would not be called: a BatchedView overrides "
                "transform_chunk and group_rows_by_size. To draw per row, subclass View."
            )

    def output_size(self, size: Size, slot: Slot) -> Size:
        groups = self.group_rows_by_size(size, SlotBatch.from_slots([slot]))
        return next(output_size for output_size, rows in groups.items() if len(rows))

    def draw(self, like: Tensor, slot: Slot) -> Slot:
        return slot

    def apply(self, images: Tensor, draws: Sequence[Slot]) -> Tensor:
        return self.transform_chunk(images, SlotBatch.from_slots(draws))

    def group_rows_by_size(self, size: Size, slots: SlotBatch) -> dict[Size, Array]:
        return {size: np.arange(len(slots.keys))}

    @abstractmethod
    def transform_chunk(self, images: Tensor, slots: SlotBatch) -> Tensor:
        """Transform the (N, C, H, W) `images` with draws from `slots.keys`."""


def transform_rows(
    images: Tensor, rows: Array, transform: Callable[..., Tensor], *arguments: Any
) -> Tensor:
    """Return `images` with those at the indices `rows` replaced by `transform(them, *arguments)`.

    `rows` is on the host, so selecting them does not synchronize the device.
    """
    if not len(rows):
        return images
    index = to_device_tensor(rows, images.device)
    return images.index_copy(0, index, transform(images.index_select(0, index), *arguments))
