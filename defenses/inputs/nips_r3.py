"""The third-ranked defence of the NIPS 2017 competition (Thomas and Elibol 2017)."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import scipy  # Its submodules are slow to import, and load on first use.
import torch
from torch import Tensor

from attacks.core.images import resize
from attacks.core.rng import RandomStream
from bench.common.arrays import Array
from defenses.inputs.base import Backbone, Defence, resize_for_model
from defenses.inputs.jpeg import compress

SIDE, SMALL_SIDE, JPEG_QUALITY = 299, 224, 50
# Per model, the weight of its logits on each transformed image.
LOGIT_WEIGHTS = [
    {"warped": 0.7, "jpeg": 0.1},
    {"noisy": 0.2, "jpeg": 0.1},
    {"small": 0.1},
    {"small": 0.05},
]


@dataclass(frozen=True)
class NipsR3(Defence):
    """A weighted sum of logits over four input transformations, with four models or with one."""

    type_id = "NipsR3"

    def classify(
        self, pixels: Tensor, streams: Sequence[RandomStream], models: Sequence[Backbone]
    ) -> list[int]:
        weights: dict[tuple[int, str], float] = {}
        for index, model_weights in enumerate(LOGIT_WEIGHTS):
            for name, weight in model_weights.items():
                key = index % len(models), name
                weights[key] = weights.get(key, 0) + weight
        predictions = []
        for inputs in map(apply_input_transforms, resize(pixels, (SIDE, SIDE)), streams):
            logits = [
                weight * models[index](resize_for_model(inputs[name][None], models[index]))
                for (index, name), weight in weights.items()
            ]
            predictions.append(int(torch.cat(logits).sum(0).argmax()))
        return predictions


def apply_input_transforms(image: Tensor, stream: RandomStream) -> dict[str, Tensor]:
    """Return the four transformations of `image`, (3, 299, 299) in [0, 1], drawn from `stream`.

    The release pads with 0 after each model's normalization: mid-gray, but black for "small".
    """
    rng, jpeg = stream.scalars(), compress(image, JPEG_QUALITY)
    noisy = (image + stream.child("noise").normal(image, 2 / 255)).clamp(0, 1)
    arrays = {
        "warped": _warp_image(image.cpu().numpy(), rng),
        "noisy": _rotate_and_zoom(noisy.cpu().numpy(), rng, 0.5, (1.05, 1.10), SIDE),
        "small": _rotate_and_zoom(jpeg.cpu().numpy(), rng, 0, (0.75, 0.80), SMALL_SIDE),
    }
    tensors = {name: torch.from_numpy(array).to(image) for name, array in arrays.items()}
    return {"jpeg": jpeg} | tensors


def _warp_image(image: Array, rng: random.Random) -> Array:
    """Apply a small shear, shift, zoom and rotation, each with nearest-neighbor interpolation."""

    def add_jitter(value: float) -> float:
        return value * rng.randint(95, 105) / 100

    shear, angle = add_jitter(math.pi / 128), add_jitter(-math.pi / 128)
    cos, sin = math.cos(angle), math.sin(angle)
    # Each maps an output (row, column), measured from the center, to the input's.
    transforms = [
        ([[1, -math.sin(shear)], [0, math.cos(shear)]], [0, 0]),
        ([[1, 0], [0, 1]], [int(add_jitter(0.02 * SIDE)), int(add_jitter(0.02 * SIDE))]),
        ([[add_jitter(0.95), 0], [0, add_jitter(0.95)]], [0, 0]),
        ([[cos, -sin], [sin, cos]], [0, 0]),
    ]
    center, warp = np.full(2, (SIDE - 1) / 2), scipy.ndimage.affine_transform
    for matrix, shift in transforms:
        offset = center - np.array(matrix) @ center + shift
        image = np.stack([warp(channel, matrix, offset, order=0, cval=0.5) for channel in image])
    return image


def _rotate_and_zoom(
    image: Array, rng: random.Random, fill: float, zoom_range: tuple[float, float], side: int
) -> Array:
    """Rotate on an expanded canvas and zoom, both by cubic splines, then center-crop to `side`."""
    degrees = rng.choice((-3, -2, 2, 3))
    zoom = rng.uniform(*zoom_range), rng.uniform(*zoom_range)
    rotated = [scipy.ndimage.rotate(channel, degrees, cval=fill) for channel in image]
    image = np.stack([scipy.ndimage.zoom(channel, zoom) for channel in rotated])
    top, left = ((length - side) // 2 for length in image.shape[1:])
    return image[:, top : top + side, left : left + side]
