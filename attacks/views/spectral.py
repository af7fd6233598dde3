"""Views that transform the frequency spectrum."""

from dataclasses import dataclass

from torch import Tensor

from attacks.core.images import build_dct_matrix, get_image_size, straight_through
from attacks.views.base import BatchedView, SlotBatch
from bench.common.validation import check_number, check_pixel_amount


@dataclass(frozen=True)
class Spectrum(BatchedView):
    """S2I (Long et al. 2022): IDCT(DCT(x + N(0, sigma^2)) * U(1 - rho, 1 + rho)).

    The gradient is evaluated at the transformed image: the backward pass is the identity.
    """

    type_id = "Spectrum"

    copies: int = 20
    sigma: float = 16 / 255
    rho: float = 0.5

    def __post_init__(self) -> None:
        super().__post_init__()
        check_pixel_amount("spectrum sigma", self.sigma)
        check_number("spectrum rho", self.rho)

    def transform_chunk(self, images: Tensor, slots: SlotBatch) -> Tensor:
        noise = slots.keys.child("noise").normal(images, self.sigma)
        mask = slots.keys.child("mask").uniform(images, 1 - self.rho, 1 + self.rho)
        height_dct, width_dct = (
            build_dct_matrix(side, images.dtype, images.device) for side in get_image_size(images)
        )
        spectrum = height_dct @ noise.add_(images.detach()) @ width_dct.T
        return straight_through(height_dct.T @ spectrum.mul_(mask) @ width_dct, images)
