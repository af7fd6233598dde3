"""A detector's input: images, and the classifier's activations for them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from attacks.core.images import straight_through
from bench.common.arrays import Array
from bench.common.errors import ConfigError


class Activations(NamedTuple):
    logits: Tensor  # (N, classes)
    layers: list[Tensor]  # (N, features) each, shallow to deep. The last is the embedding.

    @staticmethod
    def concatenate(batches: Sequence["Activations"]) -> "Activations":
        """Concatenate `batches` along the image dimension."""
        logits = torch.cat([batch.logits for batch in batches])
        layers = zip(*(batch.layers for batch in batches), strict=True)
        return Activations(logits, list(map(torch.cat, layers)))

    def select(self, rows: Any) -> "Activations":
        """Return the activations at `rows`: indices, a slice or a mask."""
        return Activations(self.logits[rows], [layer[rows] for layer in self.layers])


@dataclass
class Observation:
    """Images whose activations are computed on first access. A pixel verifier fits without them."""

    images: Tensor  # uint8 (N, 3, H, W). In `stand_in`, the same values as floats with a gradient.
    classify: Callable[[Tensor], Activations]  # Accepts any images of that dtype.

    @cached_property
    def activations(self) -> Activations:
        return self.classify(self.images)

    def select(self, rows: Any) -> "Observation":
        """Return the images at `rows`, reusing the activations computed for all images."""
        subset = Observation(self.images[rows], self.classify)
        subset.activations = self.activations.select(rows)
        return subset

    def split(self, chunk_size: int) -> list["Observation"]:
        """Return consecutive chunks of at most `chunk_size` images."""
        starts = range(0, len(self.images), chunk_size)
        return [self.select(slice(start, start + chunk_size)) for start in starts]

    @property
    def probabilities(self) -> Array:
        return self.activations.logits.double().softmax(1).numpy()

    @property
    def predictions(self) -> Array:
        return self.activations.logits.argmax(1).numpy()

    @property
    def layers(self) -> list[Array]:
        if not self.activations.layers:
            raise ConfigError("The detector needs hidden layers, but the classifier exposes none.")
        return [np.asarray(layer) for layer in self.activations.layers]


def round_to_8_bits(images: Tensor) -> Tensor:
    """Round float `images` to integers in [0, 255], with a straight-through gradient."""
    return straight_through(images.round().clamp(0, 255), images)
