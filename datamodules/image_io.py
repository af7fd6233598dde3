"""Decode images to upright 8-bit RGB, and hash them."""

import hashlib
import io
from abc import ABC, abstractmethod
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from bench.common.digests import compute_file_digest
from bench.common.errors import DataError
from bench.common.pixels import convert_to_rgb

# An allowlist, because Pillow decodes some other formats with external programs.
FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "PPM")
MAX_PIXEL_COUNT = 64_000_000
FINGERPRINT_LENGTH = 16  # Hexadecimal digits.


class EmbeddedImage(ABC):
    """An encoded image inside another file. `str` gives its location."""

    @abstractmethod
    def read_bytes(self) -> bytes:
        """Return the content that the image would have as a file."""


ImageSource = Path | EmbeddedImage | Tensor  # A tensor is uint8 (3, H, W).
ResizeTarget = int | tuple[int, int] | None  # The side of a square, or (height, width).


def compute_image_digest(source: ImageSource) -> str:
    """Return the SHA-256 of `source`: a file's bytes, or a tensor's shape and values."""
    if isinstance(source, Path):
        return compute_file_digest(source)
    if isinstance(source, EmbeddedImage):
        return hashlib.sha256(source.read_bytes()).hexdigest()
    digest = hashlib.sha256(str(source.shape).encode())
    digest.update(np.ascontiguousarray(source.numpy()).data)  # Copies no contiguous tensor.
    return digest.hexdigest()


def compute_fingerprint(image: Tensor) -> str:
    """Hash the decoded `image`, so that a renamed or losslessly converted file still matches."""
    return compute_image_digest(image)[:FINGERPRINT_LENGTH]


def read_image(source: ImageSource, side: ResizeTarget = None) -> Tensor:
    """Return `source` as uint8 RGB (3, H, W), resized and center-cropped to `side` if it is set."""
    if isinstance(source, Tensor):
        if side in (None, source.shape[1:]):
            return source
        return _resize_to_tensor(to_pil_image(source), side)
    file = source if isinstance(source, Path) else io.BytesIO(source.read_bytes())
    try:
        with Image.open(file, formats=FORMATS) as image:  # Reads only the header.
            if image.width * image.height > MAX_PIXEL_COUNT:
                raise Image.DecompressionBombError
            return _resize_to_tensor(convert_to_rgb(image), side)
    except Image.DecompressionBombError as error:
        raise DataError(
            f"Cannot read the image {source}: it has more than {MAX_PIXEL_COUNT:,} pixels."
        ) from error
    except Image.UnidentifiedImageError as error:
        raise DataError(
            f"Cannot read the image {source}: it is empty, or none of {', '.join(FORMATS)}."
        ) from error
    except (OSError, ValueError, SyntaxError) as error:  # Pillow raises all three on corrupt files.
        raise DataError(f"Cannot read the image {source}: {str(error).rstrip('.')}.") from error


def to_pil_image(image: Tensor) -> Image.Image:
    """Convert a uint8 (3, H, W) `image` to a PIL image."""
    return Image.fromarray(image.permute(1, 2, 0).numpy())


def _resize_to_tensor(image: Image.Image, side: ResizeTarget) -> Tensor:
    if side and side != image.size[::-1]:
        height, width = (side, side) if isinstance(side, int) else side
        image = ImageOps.fit(image, (width, height), Image.Resampling.BICUBIC)
    return torch.from_numpy(np.array(image)).permute(2, 0, 1)
