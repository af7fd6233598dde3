"""Views that mix in other images."""

from dataclasses import dataclass

from torch import Tensor

from attacks.views.base import BatchedView, SlotBatch
from bench.common.validation import check_number


@dataclass(frozen=True)
class Admix(BatchedView):
    """Admix (Wang et al. 2021): x + strength * a clean image of another class."""

    type_id = "Admix"

    copies: int = 3
    strength: float = 0.2

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("admix strength", self.strength)

    def transform_chunk(self, images: Tensor, slots: SlotBatch) -> Tensor:
        assert slots.partners is not None
        partners = slots.partners.draw(slots.keys, slots.labels, images.detach())
        return images.add(partners, alpha=self.strength)
