"""Convert the images and labels of a direct attack call to tensors."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from attacks.core.images import check_batch
from bench.common.errors import DataError
from bench.common.pixels import CHANNEL_COUNTS, stack_images


def convert_classes(classes: Any, name: str) -> Tensor:
    """Return `classes`, one index or a sequence of indices, as a tensor."""
    try:  # torch rejects an array with negative strides.
        copy = classes.copy() if isinstance(classes, np.ndarray) else classes
        return torch.atleast_1d(torch.as_tensor(copy))
    except (TypeError, ValueError, RuntimeError) as error:
        raise DataError(f"{name} must be class indices, not {classes!r:.60}.") from error


def convert_batch(images: Any, labels: Any) -> tuple[Tensor, Tensor]:
    """Return `images` as floats (N, C, H, W) in [0, 1], and `labels` as (N,) indices.

    A float tensor in that layout is returned unchanged, with any number of channels.
    """
    labels = convert_classes(labels, "labels")
    is_tensor = isinstance(images, Tensor)
    is_float_batch = is_tensor and images.ndim == 4 and images.is_floating_point()
    if not is_float_batch or (images.shape[1] > 4 and images.shape[3] in CHANNEL_COUNTS):
        device = images.device if is_tensor else "cpu"
        images = torch.from_numpy(stack_images(images, len(labels))).to(device)
    check_batch(images, labels)
    return images, labels


@contextmanager
def explain_channel_mismatch(images: Tensor) -> Iterator[None]:
    """Replace the error of a model that expects another number of channels than `images` has."""
    try:
        yield
    except RuntimeError as error:
        if f"channels, but got {images.shape[1]} channels" not in str(error):
            raise
        raise DataError(
            f"images were read as (N, C, H, W) = {tuple(images.shape)}, but the model expects "
            f"another number of channels: {error}."
        ) from error
