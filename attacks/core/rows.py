"""The rows of one forward pass. A row is one copy of one image of the batch."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from attacks.core.counter_rng import RandomKeys
from bench.common.arrays import Array


class Rows(NamedTuple):
    """The image and the random key of each row. Rows from `row_count` on are padding."""

    image_indices: Array  # On the host: the index of each row's image in the batch.
    device_indices: Tensor | slice  # The same, as an index into a tensor.
    row_count: int
    get_keys: Callable[[], RandomKeys]  # Called only by an attack that draws.
    tracked: list[Tensor]

    @property
    def keys(self) -> RandomKeys:
        """The key of each row, from the seed, the image, the step and the copy."""
        return self.get_keys()

    def with_child_key(self, *key: str | int) -> "Rows":
        """Return these rows with independent draws, under `key`."""
        return self._replace(get_keys=lambda: self.keys.child(*key))

    def select(self, values: Tensor) -> Tensor:
        """Return the entry of the per-image `values` for each row."""
        if isinstance(self.device_indices, slice):
            return values if len(values) == self.row_count else values[self.device_indices]
        return values.index_select(0, self.device_indices)

    def accumulate(self, total: Tensor, values: Tensor) -> None:
        """Add the per-row `values` to the per-image `total` in place, without the padding."""
        if isinstance(self.device_indices, slice):
            total[self.device_indices] += values
        else:
            total.index_add_(0, self.device_indices[: self.row_count], values[: self.row_count])

    def track_gradient(self, tensor: Tensor) -> Tensor:
        """Return `tensor` as a leaf whose `grad` the backward pass of these rows sets. It stays
        None if the objective does not depend on the leaf."""
        self.tracked.append(tensor.detach().requires_grad_())
        return self.tracked[-1]
