"""Views that transform each pixel value independently."""

from dataclasses import dataclass

from torch import Tensor

from attacks.core.images import scale_per_image
from attacks.views.base import BatchedView, SlotBatch
from bench.common.validation import check_number, check_pixel_amount


@dataclass(frozen=True)
class Scale(BatchedView):
    """SI (Lin et al. 2020): x / 2^i for i below `copies`."""

    type_id = "Scale"
    is_random = False

    copies: int = 5

    def transform_chunk(self, images: Tensor, slots: SlotBatch) -> Tensor:
        return scale_per_image(images, 0.5**slots.copy_indices)


@dataclass(frozen=True)
class Noise(BatchedView):
    """x + U(-radius * eps, radius * eps): the neighbors of variance tuning."""

    type_id = "Noise"

    copies: int = 20
    radius: float = 1.5

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("noise radius", self.radius)

    def transform_chunk(self, images: Tensor, slots: SlotBatch) -> Tensor:
        bound = self.radius * slots.eps
        return images + slots.keys.uniform(images, -bound, bound)


@dataclass(frozen=True)
class Drop(BatchedView):
    """FIA's masks: each value is set to zero with `probability`."""

    type_id = "Drop"

    copies: int = 30
    probability: float = 0.3

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("drop probability", self.probability, high=1)

    def transform_chunk(self, images: Tensor, slots: SlotBatch) -> Tensor:
        return images * (slots.keys.uniform(images, 0, 1) >= self.probability)


@dataclass(frozen=True)
class Fade(BatchedView):
    """NAA's integration path: (1 - k / copies) * (x + N(0, sigma^2)) for k below `copies`."""

    type_id = "Fade"

    copies: int = 30
    sigma: float = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        check_pixel_amount("fade sigma", self.sigma)

    def transform_chunk(self, images: Tensor, slots: SlotBatch) -> Tensor:
        noisy = images + slots.keys.normal(images, self.sigma)
        return scale_per_image(noisy, 1 - slots.copy_indices / self.copies)
