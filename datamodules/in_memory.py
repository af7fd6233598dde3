"""List the images of arrays or of a `Dataset`."""

import itertools
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import IterableDataset

from bench.common.errors import DataError
from bench.common.pixels import convert_to_uint8_rgb
from datamodules.discovery import Item, Listing, Splits

MAX_BYTES = 8 * 2**30
MAX_IMAGE_COUNT = 3_000_000  # Of a file that embeds its images.


def list_in_memory(data: Any, limit: int | None = None) -> Listing | Splits:
    """Copy the first `limit` images of `data` as 8-bit RGB, named by their index.

    Args:
        data: Images; a tuple (images, labels) or (images, labels, targets); a `Dataset` of images
            or of such tuples; or a mapping of `train` and `test` to any of these. An image is a
            PIL image, or an array (C, H, W) or (H, W, C) of uint8 or of floats in [0, 1].
    """
    if isinstance(data, Mapping):
        if data.keys() != {"train", "test"}:
            raise DataError(f"A mapping as data needs the keys train and test, not {list(data)}.")
        return Splits(list_rows(data["train"]), list_rows(data["test"], limit))
    return list_rows(data, limit)


def list_rows(data: Any, limit: int | None = None) -> Listing:
    """Copy the first `limit` images of `data`, which is one split of `list_in_memory`."""
    is_loader_batch = isinstance(data, list) and data and getattr(data[0], "ndim", 0) == 4
    if isinstance(data, tuple) or is_loader_batch:
        if len(lengths := {len(column) for column in data}) != 1:
            raise DataError(f"Images and labels must have the same length, not {sorted(lengths)}.")
        rows: Any = zip(*data, strict=True)
    elif isinstance(data, IterableDataset):
        rows = iter(data)
    elif hasattr(data, "__getitem__") and hasattr(data, "__len__"):
        rows = map(data.__getitem__, range(len(data)))
    else:
        raise DataError(f"data must be a path, arrays or a Dataset, not {type(data).__name__}.")
    items, byte_count = [], 0
    for index, row in enumerate(itertools.islice(rows, limit)):
        image, *classes = row if isinstance(row, tuple | list) and row else [row]
        pixels = torch.from_numpy(convert_to_uint8_rgb(image, f"Image {index}"))
        if (byte_count := byte_count + pixels.numel()) > MAX_BYTES:
            raise DataError(f"data exceeds {MAX_BYTES // 2**30} GB in memory. Pass a directory.")
        label, target, *_ = [_convert_class(value, index) for value in classes[:2]] + [None, None]
        items.append(Item(f"{index:05}.png", pixels, label, target))
    if not items:
        raise DataError("data contains no images.")
    # torchvision data sets have `classes`.
    names = list(getattr(data, "classes", ())) if items[0].label is not None else []
    return Listing(items, select_class_names(names))


def select_class_names(names: list[Any]) -> list[str]:
    """Return `names`, or [] if they are numbers, which add nothing to the labels."""
    has_names = all(isinstance(name, str) for name in names) and not "".join(names).isdecimal()
    return names if has_names else []


def _convert_class(value: Any, index: int) -> int:
    with suppress(ValueError):  # NumPy rejects a ragged sequence.
        array = np.asarray(value.cpu() if isinstance(value, Tensor) else value)
        if array.size == 1 and array.dtype.kind in "biu":
            return int(array.item())
    raise DataError(f"The label of image {index} must be one integer, not {value!r}.")
