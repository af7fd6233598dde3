"""Prediction with randomized smoothing (Cohen et al. 2019), without certification."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import scipy  # Its submodules are slow to import, and load on first use.
import torch
import torch.nn.functional as F
from torch import Tensor

from attacks.core.images import get_image_size, straight_through, to_float, to_uint8
from attacks.core.rng import RandomStream
from bench.common.errors import ConfigError
from bench.common.validation import check_integer, check_number
from defenses.constants import ABSTAIN
from defenses.inputs.base import Backbone, Defence, iter_vote_batches


@dataclass(frozen=True)
class Smoothing(Defence):
    """The most frequent class under unclipped Gaussian noise, if significant at `alpha`."""

    type_id = "Smoothing"

    sigma: float = 0.25
    copies: int = 100
    alpha: float = 0.001

    def __post_init__(self) -> None:
        check_number("rs sigma", self.sigma, high=2)
        check_integer("rs copies", self.copies, high=100_000)
        check_number("rs alpha", self.alpha, high=1)
        if not self.is_significant(self.copies, 0):
            raise ConfigError(
                f"rs would always abstain with copies={self.copies} and alpha={self.alpha}. "
                "Increase copies or alpha."
            )

    def classify(
        self, pixels: Tensor, streams: Sequence[RandomStream], models: Sequence[Backbone]
    ) -> list[int]:
        (model,) = models
        images = zip(_resize_bicubic(pixels, model), streams, strict=True)
        return [self._predict_class(image, stream, model) for image, stream in images]

    def approximate_logits(
        self, pixels: Tensor, streams: Sequence[RandomStream], models: Sequence[Backbone]
    ) -> Tensor:
        (model,) = models
        pixels = _resize_bicubic(pixels, model)
        noise = [stream.normal(pixels[0], self.sigma) for stream in streams]
        return model(pixels + torch.stack(noise))

    def is_significant(self, first: int, second: int) -> bool:
        """Apply the exact two-sided binomial test to the top two vote counts `first`, `second`."""
        return first > second and 2 * scipy.special.bdtr(second, first + second, 0.5) <= self.alpha

    def _predict_class(self, image: Tensor, stream: RandomStream, model: Backbone) -> int:
        votes = Counter({ABSTAIN: 0})
        for streams, remaining_count in iter_vote_batches(stream, self.copies):
            noisy = image + torch.stack([child.normal(image, self.sigma) for child in streams])
            votes.update(model(noisy).argmax(1).tolist())
            (top_class, first), (_, second) = votes.most_common(2)
            # Stop once the remaining votes cannot change the result.
            if self.is_significant(first, second + remaining_count):
                return top_class
        return ABSTAIN


def _resize_bicubic(pixels: Tensor, model: Backbone) -> Tensor:
    """Resize to `model.input_size` as the release does, which uses Pillow."""
    if model.input_size in (None, get_image_size(pixels)):
        return pixels
    resized = F.interpolate(pixels, model.input_size, mode="bicubic", antialias=True)
    return straight_through(to_float(to_uint8(resized)), resized)
