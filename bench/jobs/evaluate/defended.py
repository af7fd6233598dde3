"""A defended model in the two forms that an evaluation needs: differentiable, and exact."""

from typing import cast

import torch
from torch import Tensor, nn

from attacks.core.images import Size, get_image_size, resize
from attacks.core.rng import RandomStream
from bench.models.classifier import Classifier
from bench.models.composite import DefendedClassifier
from bench.models.defended_predictor import DefendedPredictor
from bench.results.flags import APPROXIMATED_DEFENCE, IGNORED_DEFENCE
from defenses.inputs.base import Backbone, Defence


class DefenceSurrogate(nn.Module):
    """Maps pixels to the `approximate_logits` of the defence of `model`, with a draw per image.

    The draws come from the global generator, so attacks average over them as for any randomized
    model.
    """

    def __init__(self, model: DefendedClassifier) -> None:
        super().__init__()
        self.backbones = nn.ModuleList(map(_DifferentiableBackbone, model.members))
        self.purifier = model.purifier
        self.defence = model.defence
        is_ignored = type(self.defence).approximate_logits is Defence.approximate_logits
        self.flag = IGNORED_DEFENCE if is_ignored else APPROXIMATED_DEFENCE

    def forward(self, pixels: Tensor) -> Tensor:
        streams = [RandomStream((seed,)) for seed in torch.randint(2**62, (len(pixels),)).tolist()]
        backbones = cast(list[Backbone], list(self.backbones))
        return self.defence.approximate_logits(_to_rgb(pixels), streams, backbones)


class _DifferentiableBackbone(nn.Module):
    def __init__(self, model: Classifier) -> None:
        super().__init__()
        self.model, self.input_size = model, model.input_size
        self._accepted_sizes: dict[Size, Size] = {}

    def forward(self, pixels: Tensor) -> Tensor:
        size = get_image_size(pixels)
        if self.input_size and size != self.input_size and size not in self._accepted_sizes:
            self._accepted_sizes[size] = size if self.model.accepts_size(size) else self.input_size
        return self.model(resize(pixels, self._accepted_sizes.get(size, size)))


def predict_defended(
    predictor: DefendedPredictor, originals: Tensor, pixels: Tensor, indices: Tensor
) -> list[int]:
    """Return the real victim's classes for float `pixels`, which were made from the uint8
    `originals` at `indices`. Those key the draws, so noise alone changes no prediction."""
    return predictor.predict_classes(255 * _to_rgb(pixels), originals[indices])


def _to_rgb(pixels: Tensor) -> Tensor:
    return pixels.expand(-1, 3, -1, -1)
