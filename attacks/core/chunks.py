"""The number of rows per forward pass."""

import gc
import logging
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass

import torch

from attacks.core.images import Size

log = logging.getLogger(__name__)


REFERENCE_PIXEL_COUNT = 299**2
# The activations that an fp32 backward pass keeps, per input pixel, in networks up to the size of
# ViT-B/16 or ResNet-152. A larger network runs out of memory, and `ChunkSizeLimiter` retries.
BYTES_PER_PIXEL = 3000


def get_max_chunk_size(device: torch.device, bf16: bool, *sizes: Size | None) -> int:
    """Return the most rows per forward pass that gain speed on `device`, for the largest of
    `sizes`. It is the same on every rank, so batches can be planned from it.

    On a CPU at 299 px it is 8 with `bf16` and 4 without. With more rows, activations exceed the 32
    MB above which the C library maps new pages for each allocation, and Inception-v3 is slower.
    """
    reference_count, max_count = {"cpu": (8 if bf16 else 4, 64), "cuda": (256, 4096)}.get(
        device.type, (32, 512)
    )
    row_count = reference_count * REFERENCE_PIXEL_COUNT // _count_pixels(sizes)
    return _round_down(min(row_count, max_count))


def get_default_chunk_size(device: torch.device, bf16: bool, *sizes: Size | None) -> int:
    """Return `get_max_chunk_size`, reduced to the rows that fit in a GPU's free memory."""
    chunk_size = get_max_chunk_size(device, bf16, *sizes)
    if device.type != "cuda":
        return chunk_size
    cached_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    free_bytes = torch.cuda.mem_get_info(device)[0] + cached_bytes
    row_bytes = _count_pixels(sizes) * BYTES_PER_PIXEL // (2 if bf16 else 1)
    return min(chunk_size, _round_down(free_bytes // row_bytes))


def _count_pixels(sizes: tuple[Size | None, ...]) -> int:
    return max(math.prod(size) for size in sizes if size)


def _round_down(row_count: int) -> int:
    """Return a power of two, so that the usual batch sizes leave no small remainder."""
    return 2 ** int(math.log2(max(1, row_count)))


@dataclass
class ChunkSizeLimiter:
    """An upper bound on the chunk size, lowered after each GPU out-of-memory error."""

    max_chunk_size: int = sys.maxsize

    def run[T](self, chunk_size: int, function: Callable[[int], T]) -> T:
        """Return `function(chunk_size)`, retrying with half the size while memory runs out."""
        while True:
            chunk_size = min(chunk_size, self.max_chunk_size)
            try:
                return function(chunk_size)
            except torch.OutOfMemoryError:
                if chunk_size == 1:
                    raise
            # Outside `except`, where the traceback no longer references the failed pass's tensors.
            gc.collect()
            torch.cuda.empty_cache()
            self.max_chunk_size = chunk_size // 2
            log.warning("Out of GPU memory; retrying with chunk_size=%d.", self.max_chunk_size)
