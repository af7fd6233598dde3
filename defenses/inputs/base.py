"""The interface of input defences."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor, nn

from attacks.core.images import Size, get_image_size, resize, straight_through
from attacks.core.rng import RandomStream
from bench.common.errors import ConfigError

VOTES_PER_BATCH = 5  # Voting can stop early after each batch.


class Backbone(Protocol):
    """A classifier of [0, 1] pixels. It normalizes them itself, after the defence."""

    @property
    def input_size(self) -> Size | None: ...

    def __call__(self, pixels: Tensor) -> Tensor:
        """Return the logits of `pixels`, without resizing if the network accepts their size."""


@dataclass(frozen=True)
class Defence(ABC):
    is_random: ClassVar[bool] = True  # If false, its predictions are reused for every seed.

    @abstractmethod
    def classify(
        self, pixels: Tensor, streams: Sequence[RandomStream], models: Sequence[Backbone]
    ) -> list[int]:
        """Return a class index or ABSTAIN per image, which depends only on it and its stream.

        Args:
            pixels: (N, 3, H, W) in [0, 1].
            streams: One random stream per image.
            models: One backbone, unless the defence requires several.
        """

    def approximate_logits(
        self, pixels: Tensor, streams: Sequence[RandomStream], models: Sequence[Backbone]
    ) -> Tensor:
        """Return differentiable (N, classes) logits for one draw of the defence, which `evaluate`
        attacks. The parameters are those of `classify`. By default the defence is left out."""
        return torch.stack([model(resize_for_model(pixels, model)) for model in models]).mean(0)

    @property
    def settings(self) -> dict[str, Any]:
        return {entry.name: getattr(self, entry.name) for entry in fields(self) if entry.compare}


@dataclass(frozen=True)
class Purifier(Defence):
    """A defence that transforms each image once, before classification."""

    # If false, the backward pass treats `purify` as the identity (BPDA, Athalye et al. 2018).
    is_differentiable: ClassVar[bool] = False

    @abstractmethod
    def purify(self, image: Tensor, stream: RandomStream) -> Tensor:
        """Return the classifier's input for `image`, (3, H, W) in [0, 1], drawing from `stream`."""

    def classify(
        self, pixels: Tensor, streams: Sequence[RandomStream], models: Sequence[Backbone]
    ) -> list[int]:
        purified = map(self.purify, pixels, streams)
        return self._compute_logits(purified, *models).argmax(1).tolist()

    def approximate_logits(
        self, pixels: Tensor, streams: Sequence[RandomStream], models: Sequence[Backbone]
    ) -> Tensor:
        purify = self.purify if self.is_differentiable else self._purify_straight_through
        return self._compute_logits(map(purify, pixels, streams), *models)

    def _purify_straight_through(self, image: Tensor, stream: RandomStream) -> Tensor:
        purified = self.purify(image.detach(), stream)
        return straight_through(purified, resize(image[None], get_image_size(purified))[0])

    def _compute_logits(self, purified: Iterable[Tensor], model: Backbone) -> Tensor:
        batches = [resize_for_model(image[None], model) for image in purified]
        if len({batch.shape for batch in batches}) == 1:
            batches = [torch.cat(batches)]
        return torch.cat(list(map(model, batches)))


@dataclass(frozen=True)
class NeuralPurifier(Purifier):
    """A purifier with a trained `network`, which the caller loads and sets."""

    network: nn.Module | None = field(default=None, compare=False, repr=False, kw_only=True)

    @abstractmethod
    def build_architecture(self) -> nn.Module:
        """Return an untrained network whose parameter names match the released weights."""

    def apply_network(self, image: Tensor) -> Tensor:
        """Return the output of `network` for one (3, H, W) `image`."""
        if self.network is None:
            raise ConfigError(f"{type(self).__name__} needs a `network` with trained weights.")
        return self.network(image[None].contiguous(memory_format=torch.channels_last))[0]


def resize_for_model(pixels: Tensor, model: Backbone) -> Tensor:
    """Resize (N, 3, H, W) `pixels` to `model.input_size`, if it is set."""
    return resize(pixels, model.input_size or get_image_size(pixels))


def iter_vote_batches(
    stream: RandomStream, vote_count: int
) -> Iterator[tuple[list[RandomStream], int]]:
    """Yield each batch's child streams of `stream`, and how many of `vote_count` votes remain."""
    for start in range(0, vote_count, VOTES_PER_BATCH):
        end = min(start + VOTES_PER_BATCH, vote_count)
        yield [stream.child(vote) for vote in range(start, end)], vote_count - end
