"""FIA and NAA with the input diversity of NAA's release."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from attacks.objectives.features import CleanFeatureProvider, FeatureObjective
from attacks.views.base import BatchedView, SlotBatch, View
from attacks.views.geometric import NearestDiverse


@dataclass(frozen=True, kw_only=True)
class DiverseImportance(FeatureObjective):
    """FIA or NAA with `diversity` applied to each copy over which the weights are averaged.

    The release has DI inside the network's graph, so it also acts on those passes.
    """

    type_id = "DiverseImportance"

    objective: FeatureObjective
    diversity: NearestDiverse

    @property
    def gradients(self) -> int:
        return self.objective.gradients

    def prepare(self, clean: CleanFeatureProvider) -> Tensor:
        def compute_importance(view: View, score: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
            return clean.compute_importance(_ComposedView(view, self.diversity, view.copies), score)

        return self.objective.prepare(clean._replace(compute_importance=compute_importance))

    def __call__(self, feature: Tensor, weights: Tensor) -> Tensor:
        return self.objective(feature, weights)


@dataclass(frozen=True)
class _ComposedView(BatchedView):
    """`first`, then one draw of `second` per copy. Both must preserve the image size."""

    type_id = "_ComposedView"

    first: View
    second: View
    copies: int

    def transform_chunk(self, images: Tensor, slots: SlotBatch) -> Tensor:
        second_slots = slots._replace(keys=slots.keys.child("second"))
        return self.second.transform_chunk(self.first.transform_chunk(images, slots), second_slots)
