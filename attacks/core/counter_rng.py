"""A counter-based generator: the draws of many rows in a fixed number of operators.

A value is a hash of its row's key and its index. The hash uses integer arithmetic only, so it is
the same on every device.
"""

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from attacks.core.images import to_device_tensor, to_uint8
from attacks.core.rng import RandomStream
from bench.common.arrays import Array

GOLDEN_RATIO_64 = np.uint64(0x9E3779B97F4A7C15)
GOLDEN_RATIO_32 = 0x9E3779B1 - 2**32  # As a signed integer.
# From int32 to the open interval (-1, 1). The largest integers round to 2^31 in fp32.
UNIT_SCALE = (1 - 2**-24) / 2**31


@dataclass(frozen=True, eq=False)
class RandomKeys:
    """One 64-bit key per row. The keys stay on the host, so deriving one launches no kernel."""

    values: Array  # (N,) uint64

    @classmethod
    def from_streams(cls, streams: Iterable[RandomStream]) -> "RandomKeys":
        """Return one key for each of `streams`."""
        return cls(np.array([stream.compute_seed() for stream in streams], np.uint64))

    @classmethod
    def from_images(cls, images: Tensor, seed: int) -> "RandomKeys":
        """Return keys from `seed` and the 8-bit pixels of each of the (N, C, H, W) `images`."""
        pixels = to_uint8(images).flatten(1)
        multipliers = _hash_indices(pixels.shape[1], np.int64, images.device)
        sums = (pixels * multipliers).sum(1).cpu().numpy()  # Modulo 2^64.
        return cls(sums.view(np.uint64)).child(str(seed))

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, rows: Array | slice) -> "RandomKeys":
        return RandomKeys(self.values[rows])

    def child(self, *key: str | int | Array) -> "RandomKeys":
        """Return independent keys under `key`. An array holds one integer per row."""
        values = self.values
        for part in key:
            number = _hash_name(part) if isinstance(part, str) else part
            values = _mix(values * GOLDEN_RATIO_64 + np.asarray(number).astype(np.uint64))
        return RandomKeys(values)

    def scalars(self, count: int) -> Array:
        """Return (N, `count`) values of U[0, 1) on the host, the same at every call."""
        counters = np.arange(1, count + 1, dtype=np.uint64) * GOLDEN_RATIO_64
        return (_mix(self.values[:, None] + counters) >> 11) * 2.0**-53

    def uniform(self, like: Tensor, low: float, high: float) -> Tensor:
        """Return U(`low`, `high`) values with the shape (N, ...), dtype and device of `like`."""
        values = self._draw_integers(like).mul_(UNIT_SCALE * (high - low) / 2)
        return (values.add_((low + high) / 2) if low + high else values).to(like.dtype)

    def normal(self, like: Tensor, std: float) -> Tensor:
        """Return N(0, `std`^2) values with the shape (N, ...), dtype and device of `like`."""
        values = self._draw_integers(like).mul_(UNIT_SCALE).erfinv_()
        return values.mul_(math.sqrt(2) * std).to(like.dtype)

    def _draw_integers(self, like: Tensor) -> Tensor:
        """Return uniform int32 values in the shape of `like`, converted to fp32."""
        words = (_mix(self.values) | 1).view(np.int32).reshape(-1, 2, 1)
        multiplier, offset = to_device_tensor(words, like.device).unbind(1)
        # The indices are hashed beforehand, so that a row needs only a few passes over memory.
        bits = _hash_indices(like.shape[1:].numel(), np.int32, like.device) * multiplier
        bits += offset
        bits ^= bits >> 16
        return bits.mul_(GOLDEN_RATIO_32).float().view(like.shape)


def _mix(values: Array) -> Array:
    """Apply the finalizer of SplitMix64 (Steele et al. 2014) to the uint64 `values`."""
    values = (values ^ (values >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> 27)) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> 31)


@functools.lru_cache(maxsize=256)
def _hash_name(name: str) -> int:
    return RandomStream((name,)).compute_seed()


@functools.lru_cache(maxsize=8)
def _hash_indices(count: int, dtype: type, device: torch.device) -> Tensor:
    hashes = _mix(np.arange(1, count + 1, dtype=np.uint64) * GOLDEN_RATIO_64)
    return torch.from_numpy(hashes.astype(dtype)).to(device)
