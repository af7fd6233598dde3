"""Random resizing and padding (Xie et al. 2018)."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from attacks.core.images import get_image_size
from attacks.core.rng import RandomStream
from bench.common.validation import check_integer
from defenses.inputs.base import Backbone, Defence, iter_vote_batches, resize_for_model

BASE_SIDE, MIN_SIDE, CANVAS_SIDE = 299, 310, 331  # Other sizes keep these ratios.


@dataclass(frozen=True)
class ResizeAndPad(Defence):
    """Predict the class with the largest softmax sum over `copies` random transformations."""

    type_id = "ResizeAndPad"

    copies: int = 30

    def __post_init__(self) -> None:
        check_integer("rp copies", self.copies, high=1000)

    def classify(
        self, pixels: Tensor, streams: Sequence[RandomStream], models: Sequence[Backbone]
    ) -> list[int]:
        (model,) = models
        images = zip(resize_for_model(pixels, model), streams, strict=True)
        return [self._predict_class(image, stream, model) for image, stream in images]

    def approximate_logits(
        self, pixels: Tensor, streams: Sequence[RandomStream], models: Sequence[Backbone]
    ) -> Tensor:
        (model,) = models
        images = map(transform_image, resize_for_model(pixels, model), streams)
        return model(torch.stack(list(images)))

    def _predict_class(self, image: Tensor, stream: RandomStream, model: Backbone) -> int:
        total = torch.zeros(())
        for streams, remaining_count in iter_vote_batches(stream, self.copies):
            inputs = torch.stack([transform_image(image, child) for child in streams])
            total = total + model(inputs).softmax(1).sum(0)
            first, second = total.topk(2).values
            if first - second > remaining_count:
                break
        return int(total.argmax())


def transform_image(image: Tensor, stream: RandomStream) -> Tensor:
    """Randomly flip the (C, H, W) `image`, upscale it by nearest neighbor and pad with mid-gray."""
    rng = stream.scalars()
    if rng.random() < 0.5:
        image = image.flip(2)
    sides = rng.randrange(MIN_SIDE, CANVAS_SIDE), CANVAS_SIDE
    size, canvas = (
        [round(length * side / BASE_SIDE) for length in get_image_size(image)] for side in sides
    )
    pad_height, pad_width = canvas[0] - size[0], canvas[1] - size[1]
    top, left = rng.randint(0, pad_height), rng.randint(0, pad_width)
    upscaled = F.interpolate(image[None], size, mode="nearest")[0]
    return F.pad(upscaled, (left, pad_width - left, top, pad_height - top), value=0.5)
