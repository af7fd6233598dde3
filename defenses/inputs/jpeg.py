"""JPEG compression (Guo et al. 2018)."""

import io
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from attacks.core.images import to_float, to_uint8
from attacks.core.rng import RandomStream
from bench.common.validation import check_integer
from defenses.inputs.base import Purifier


@dataclass(frozen=True)
class Jpeg(Purifier):
    type_id = "Jpeg"
    is_random = False

    quality: int = 95

    def __post_init__(self) -> None:
        check_integer("jpeg quality", self.quality, high=100)

    def purify(self, image: Tensor, stream: RandomStream) -> Tensor:
        return compress(image, self.quality)


def compress(image: Tensor, quality: int) -> Tensor:
    """Return `image`, (3, H, W) in [0, 1], after a JPEG round trip at `quality`."""
    return to_float(compress_uint8(to_uint8(image).cpu(), quality)).to(image)


def compress_uint8(image: Tensor, quality: int) -> Tensor:
    """Return the uint8 (3, H, W) `image` after a JPEG round trip at `quality` with 4:2:0 chroma."""
    buffer = io.BytesIO()
    pil_image = Image.fromarray(image.permute(1, 2, 0).numpy())
    pil_image.save(buffer, "JPEG", quality=quality, subsampling="4:2:0")
    return torch.from_numpy(np.array(Image.open(buffer))).permute(2, 0, 1)
