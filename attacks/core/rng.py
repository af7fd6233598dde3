"""Keyed random numbers: a draw depends only on its key, never on earlier draws."""

import hashlib
import random
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class RandomStream:
    """The random numbers under one `key`, such as (seed, image id, step, view, copy)."""

    key: tuple[str | int, ...]

    def child(self, *key: str | int) -> "RandomStream":
        """Return the independent stream whose key is this one's followed by `key`."""
        return RandomStream((*self.key, *key))

    def scalars(self) -> random.Random:
        """Return a new scalar generator. Every call restarts the same sequence."""
        return random.Random(self.compute_seed())

    def uniform(self, like: Tensor, low: float, high: float) -> Tensor:
        """Return U(`low`, `high`) values with the shape, dtype and device of `like`."""
        generator = self._create_generator(like)
        return _allocate_like(like).uniform_(low, high, generator=generator).to(like.dtype)

    def normal(self, like: Tensor, std: float) -> Tensor:
        """Return N(0, `std`^2) values with the shape, dtype and device of `like`."""
        generator = self._create_generator(like)
        return _allocate_like(like).normal_(0, std, generator=generator).to(like.dtype)

    def compute_seed(self) -> int:
        """Return a 56-bit hash of the key."""
        text = "/".join(map(str, self.key))
        return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=7).digest())

    def _create_generator(self, like: Tensor) -> torch.Generator:
        return torch.Generator(like.device).manual_seed(self.compute_seed())


def _allocate_like(like: Tensor) -> Tensor:
    # Always contiguous fp32: another dtype or layout would give other numbers for the same key.
    return torch.empty(like.shape, dtype=torch.float32, device=like.device)
