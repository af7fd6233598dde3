"""The pool of clean images that Admix, CFM and FTM mix in."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from attacks.core.counter_rng import RandomKeys
from attacks.core.images import compute_image_ids, get_image_size, resize, to_device_tensor
from attacks.core.inputs import convert_batch
from bench.common.arrays import Array
from bench.common.errors import DataError

MAX_CACHE_BYTES = 2**31  # 2,000 images at 299 px. A larger pool is loaded at each use.


class Partners:
    """The images' `labels`, and a function `load` from an index to a (C, H, W) image in [0, 1]."""

    def __init__(self, labels: Sequence[int], load: Callable[[int], Tensor]) -> None:
        if len(set(labels)) < 2:
            raise DataError(
                "Admix, CFM and FTM mix in other images, but the partners have at most one class "
                f"(labels: {sorted(set(labels))}). Provide images of at least two classes (in "
                "Python also as partners=Partners.of(images, labels))."
            )
        self._order = np.argsort(labels, kind="stable")
        self._sorted_labels = np.array(labels)[self._order]
        self._load = load
        # By shape, dtype and device: the images, and the mask of those that have been loaded.
        self._caches: dict[tuple[object, ...], tuple[Tensor, Array]] = {}

    @classmethod
    def of(cls, images: Any, labels: Any) -> "Partners":
        """Return a pool of the (N, C, H, W) `images` with the (N,) `labels`."""
        images, labels = convert_batch(images, labels)
        # Sorted by content, so that the input order changes no draw.
        image_ids = [item for chunk in images.split(256) for item in compute_image_ids(chunk)]
        order = sorted(range(len(image_ids)), key=image_ids.__getitem__)
        return cls(labels[order].tolist(), lambda index: images[order[index]].detach())

    def draw(self, keys: RandomKeys, excluded_labels: Array, like: Tensor) -> Tensor:
        """Return an image per entry of `keys`, uniform over those whose label is not its entry of
        `excluded_labels`. `like` (N, C, H, W) provides the size, dtype and device."""
        start = np.searchsorted(self._sorted_labels, excluded_labels)
        excluded_count = np.searchsorted(self._sorted_labels, excluded_labels, "right") - start
        positions = (keys.scalars(1)[:, 0] * (len(self._order) - excluded_count)).astype(int)
        indices = self._order[positions + excluded_count * (positions >= start)]
        if len(self._order) * like[0].nbytes > MAX_CACHE_BYTES:
            unique_indices, indices = np.unique(indices, return_inverse=True)
            images = self._load_images(unique_indices, like)
        else:
            images = self._update_cache(indices, like)
        return images.index_select(0, to_device_tensor(indices, like.device))

    def _update_cache(self, indices: Array, like: Tensor) -> Tensor:
        key, count = (like.shape[1:], like.dtype, like.device), len(self._order)
        if key not in self._caches:
            self._caches[key] = like.new_empty(count, *like.shape[1:]), np.zeros(count, bool)
        images, is_loaded = self._caches[key]
        if len(missing := np.unique(indices[~is_loaded[indices]])):
            loaded = self._load_images(missing, like)
            images.index_copy_(0, to_device_tensor(missing, like.device), loaded)
            is_loaded[missing] = True
        return images

    def _load_images(self, indices: Array, like: Tensor) -> Tensor:
        size = get_image_size(like)
        images = [resize(self._load(index)[None], size) for index in indices.tolist()]
        return to_device_tensor(torch.cat(images), like.device, like.dtype)
