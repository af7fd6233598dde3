"""Convert PIL images, NumPy arrays and tensors to channels-first arrays. Needs no torch."""

import os
from collections.abc import Iterable
from typing import Any

import numpy as np
from PIL import Image, ImageOps
from PIL.ExifTags import Base

from bench.common.arrays import Array
from bench.common.errors import DataError

CHANNEL_COUNTS = (1, 3)
RANGE_TOLERANCE = 1e-5


def convert_to_rgb(image: Image.Image) -> Image.Image:
    """Return `image` upright and in 8-bit RGB, with transparent pixels on white."""
    # Pillow scales a PGM of 9 to 16 bits to 16 in mode I, but does not scale a 12-bit TIFF.
    is_16_bit = image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM")
    bit_depth = getattr(image, "tag_v2", {}).get(Base.BitsPerSample, [16])[0]
    image = ImageOps.exif_transpose(image)
    if is_16_bit:  # convert() would clip at 255.
        scale = (2**bit_depth - 1) / 255
        image = Image.fromarray((np.asarray(image) / scale).round().astype(np.uint8))
    elif image.mode in ("I", "F"):
        raise DataError(
            f"Image mode {image.mode} (signed, 32-bit or floating-point) has no fixed range. "
            "Use unsigned integers of 8 or 16 bits."
        )
    if image.has_transparency_data:  # convert() would expose the colors of transparent pixels.
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image.convert("RGB")


def convert_image(image: Any, name: str) -> Array:
    """Return `image` as (C, H, W) with 1 or 3 channels, in uint8 or in floats in [0, 1].

    Args:
        image: A PIL image, or an array or tensor of shape (C, H, W), (H, W, C) or (H, W).
        name: Identifies `image` in error messages.
    """
    if isinstance(image, Image.Image):
        pixels = np.asarray(convert_to_rgb(image)).transpose(2, 0, 1)
        return pixels[:1] if Image.getmodebase(image.mode) == "L" else pixels
    if is_tensor := hasattr(image, "detach"):
        is_half = image.is_floating_point() and image.element_size() < 4  # NumPy lacks bfloat16.
        image = (image.float() if is_half else image).numpy(force=True)
    if not isinstance(image, np.ndarray):
        raise DataError(f"{name} must be an array or a PIL image, not {type(image).__name__}.")
    pixels = _move_channels_first(image, name, is_tensor)
    _check_range(pixels, name)
    return pixels


def convert_to_uint8_rgb(image: Any, name: str) -> Array:
    """Return a uint8 (3, H, W) copy of `image`. Arguments as for `convert_image`."""
    pixels = convert_image(image, name)
    if pixels.dtype != np.uint8:
        pixels = (pixels.astype(np.float32) * 255).round()
    return np.repeat(pixels, 3 // len(pixels), axis=0).astype(np.uint8, order="C")


def split_images(images: Any, expected_count: int | None = None) -> Iterable[Any]:
    """Return the single images of `images`, which is one image or path, a batch or an iterable.

    A 3-dimensional array is a grayscale batch if its length is `expected_count`, or else if
    neither its first nor its last axis can be channels.
    """
    shape = tuple(getattr(images, "shape", ()))
    if len(shape) == 3 and shape[0] != expected_count:
        if {shape[0], shape[2]} & set(CHANNEL_COUNTS):
            return [images]
        if min(shape[0], shape[2]) <= 4:
            raise DataError(
                f"images of shape {shape} is ambiguous: one image with an alpha channel, or "
                f"{shape[0]} grayscale images. Remove the alpha channel, or pass (N, 1, H, W)."
            )
    is_single = len(shape) == 2 or isinstance(images, str | bytes | os.PathLike)
    return [images] if is_single or not isinstance(images, Iterable) else images


def stack_images(images: Any, expected_count: int) -> Array:
    """Return `images` as floats (N, C, H, W) in [0, 1]. Arguments as for `split_images`.

    C is 1 if all images are grayscale, and otherwise 3.
    """
    arrays = [
        convert_image(image, f"Image {index}")
        for index, image in enumerate(split_images(images, expected_count))
    ]
    if not arrays:
        return np.empty((0, 3, 0, 0), np.float32)
    if len(sizes := {array.shape[1:] for array in arrays}) > 1:
        raise DataError(f"images must have one (H, W), not {sorted(sizes)[:5]}. Resize them.")
    arrays = [
        array / np.float32(255) if array.dtype == np.uint8 else array.astype(np.float32)
        for array in arrays
    ]
    return np.ascontiguousarray(np.broadcast_arrays(*arrays))


def _move_channels_first(image: Array, name: str, is_tensor: bool) -> Array:
    shape = image.shape
    if image.ndim == 2 and min(shape) > 3:
        return image[None]
    axes = [axis for axis in (0, 2) if image.ndim == 3 and shape[axis] in CHANNEL_COUNTS]
    if not axes or not image.size:
        raise DataError(
            f"{name} must have the shape (C, H, W) or (H, W, C) with 1 or 3 channels, or (H, W), "
            f"not {shape}."
        )
    if len(axes) == 2 and not is_tensor:  # Only torch has a convention.
        raise DataError(
            f"{name} of shape {shape} is ambiguous: its first or its last axis could be the "
            "channels. Pass a tensor (C, H, W) or a PIL image."
        )
    return np.moveaxis(image, axes[0], 0)


def _check_range(pixels: Array, name: str) -> None:
    if pixels.dtype == np.uint8:
        return
    requirement = f"{name} must be uint8 or floats in [0, 1], but is {pixels.dtype}"
    if pixels.dtype.kind not in "biuf":
        raise DataError(f"{requirement}.")
    low, high = float(pixels.min()), float(pixels.max())
    if pixels.dtype.kind == "f" and -RANGE_TOLERANCE <= low <= high <= 1 + RANGE_TOLERANCE:
        return
    if low < -RANGE_TOLERANCE:
        advice = "If it is normalized, undo that: normalization (mean, std) belongs to the model."
    elif high > 2 or pixels.dtype.kind != "f":
        advice = "Divide it by the value of white, such as 255."
    else:
        advice = "Remove any NaN and clamp it to [0, 1]."
    raise DataError(f"{requirement} from {low:.4g} to {high:.4g}. {advice}")
