"""Benign controls: ordinary image processing that a detector must not flag as an attack."""

import hashlib
import io
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image, ImageFilter
from torch import Tensor
from torch.nn import functional

from attacks.core.rng import RandomStream
from bench.common.validation import check_name, check_number
from defenses.inputs.jpeg import compress_uint8

GAMMA = 2.2
MID_GRAY = 0.18  # In linear intensity.
READ_NOISE_INTENSITY = 0.01  # Below this linear intensity, read noise exceeds shot noise.
BAYER_PATTERN = torch.tensor([[0, 1], [1, 2]])  # The channel of each photosite: RGGB.


class Control(NamedTuple):
    transform: Callable[[Tensor, float, RandomStream], Tensor]
    default_strength: float
    strength_range: tuple[float, float]


def apply_control(name: str, image: Tensor, seed: int = 0, strength: float | None = None) -> Tensor:
    """Return the uint8 (3, H, W) CPU `image` after the control `name`, in the same format.

    A grayscale image, whose channels are equal, stays grayscale.

    Args:
        seed: Keys the random draws, together with the pixels of `image`.
        strength: In the unit that `CONTROLS` states. None selects the control's default.
    """
    check_name("control", name, CONTROLS)
    control = CONTROLS[name]
    strength = control.default_strength if strength is None else strength
    check_number(f"The strength of {name}", strength, *control.strength_range)
    stream = RandomStream((seed, hashlib.sha256(image.numpy().tobytes()).hexdigest(), name))
    result = control.transform(image, strength, stream).float().round().clamp(0, 255).byte()
    return (result[1].expand_as(image) if (image == image[0]).all() else result).contiguous()


def _add_white_noise(image: Tensor, std: float, stream: RandomStream) -> Tensor:
    return image + stream.normal(image.float(), std)


def _compress_jpeg(image: Tensor, quality: float, stream: RandomStream) -> Tensor:
    return compress_uint8(image, round(quality))


def _compress_webp(image: Tensor, quality: float, stream: RandomStream) -> Tensor:
    buffer = io.BytesIO()
    _to_pil(image).save(buffer, "WEBP", quality=quality)
    return _to_tensor(Image.open(buffer))


def _resize_and_restore(image: Tensor, scale: float, stream: RandomStream) -> Tensor:
    original, bicubic = _to_pil(image), Image.Resampling.BICUBIC
    size = max(1, round(original.width * scale)), max(1, round(original.height * scale))
    return _to_tensor(original.resize(size, bicubic).resize(original.size, bicubic))


def _blur_image(image: Tensor, std: float, stream: RandomStream) -> Tensor:
    return _to_tensor(_to_pil(image).filter(ImageFilter.GaussianBlur(std)))


def _sharpen_image(image: Tensor, amount: float, stream: RandomStream) -> Tensor:
    mask = ImageFilter.UnsharpMask(radius=1, percent=round(100 * amount), threshold=0)
    return _to_tensor(_to_pil(image).filter(mask))


def _add_camera_noise(image: Tensor, std: float, stream: RandomStream) -> Tensor:
    """Add shot and read noise in linear intensity (Foi et al. 2008) to a Bayer sensor's
    photosites. Bilinear demosaicing correlates it between neighboring pixels."""
    linear = (image / 255) ** GAMMA
    gamma_slope = 255 / GAMMA * MID_GRAY ** (1 / GAMMA - 1)
    relative_variance = (linear + READ_NOISE_INTENSITY) / (MID_GRAY + READ_NOISE_INTENSITY)
    noise = stream.normal(linear, std / gamma_slope) * relative_variance.sqrt()
    rows, columns = (torch.arange(size) % 2 for size in image.shape[1:])
    mosaic = (BAYER_PATTERN[rows][:, columns] == torch.arange(3).view(3, 1, 1)).float()
    kernel = torch.tensor([[[[1.0, 2, 1], [2, 4, 2], [1, 2, 1]]]])
    total, weight = (
        functional.conv2d(values[:, None], kernel, padding=1)[:, 0]
        for values in (noise * mosaic, mosaic)
    )
    demosaiced = torch.where(mosaic > 0, noise, total / weight.clamp(min=1))
    return 255 * (linear + demosaiced).clamp(min=0) ** (1 / GAMMA)


def _to_pil(image: Tensor) -> Image.Image:
    return Image.fromarray(image.permute(1, 2, 0).numpy())


def _to_tensor(image: Image.Image) -> Tensor:
    return torch.from_numpy(np.array(image)).permute(2, 0, 1)


CONTROLS = {
    "white_noise": Control(_add_white_noise, 5, (0, 255)),  # Standard deviation, in 1/255.
    "jpeg": Control(_compress_jpeg, 75, (1, 100)),  # Quality. The default is Pillow's.
    "webp": Control(_compress_webp, 80, (1, 100)),  # Quality. The default is Pillow's.
    "resize": Control(_resize_and_restore, 0.75, (0, 4)),  # Scale of the intermediate image.
    "blur": Control(_blur_image, 1, (0, 100)),  # Standard deviation, in pixels.
    "sharpen": Control(_sharpen_image, 1, (0, 10)),  # Amount of an unsharp mask of radius 1.
    # Standard deviation of a mid-gray photosite, in 1/255.
    "camera_noise": Control(_add_camera_noise, 5, (0, 255)),
}
