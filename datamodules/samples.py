"""Images that have been decoded successfully, identified by their content."""

import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from bench.common.errors import DataError
from datamodules.discovery import Item
from datamodules.image_io import (
    ImageSource,
    ResizeTarget,
    compute_fingerprint,
    compute_image_digest,
    read_image,
)

MAX_IN_MEMORY_BYTES = 2**31
MAX_REPORTED_ERRORS = 10


@dataclass(frozen=True)
class Sample:
    """An image source and the size at which it is read."""

    name: str
    source: ImageSource
    id: str  # Equal for equal content and resizing.
    size: tuple[int, int]
    side: ResizeTarget = None
    fingerprint: str = ""  # Of the pixels before any resizing.
    original: "Sample | None" = None  # The clean image that an adversarial image was made from.

    def read(self) -> Tensor:
        """Return the uint8 (3, H, W) pixels."""
        source, image = self.source, read_image(self.source, self.side)
        # The results for a modified file would be stored under the id of its old content.
        if isinstance(source, Path) and not self.id.startswith(compute_image_digest(source)):
            raise DataError(f"{source} has changed during the run. Run the command again.")
        return image


def load_samples(
    items: Sequence[Item], side: ResizeTarget = None, keep_in_memory: bool = False
) -> list[Sample]:
    """Decode all `items` at `side` once, so that corrupt files are reported before the run.

    The pixels stay in memory if that is requested and they fit in `MAX_IN_MEMORY_BYTES`.
    """

    def load_sample(item: Item) -> Sample | DataError:
        try:
            decoded = read_image(item.source)
        except DataError as error:
            return error
        image, fingerprint = read_image(decoded, side), compute_fingerprint(decoded)
        sample_id = compute_image_digest(item.source) + (f"@{side}" if side else "")
        size = image.shape[1], image.shape[2]
        if keep_in_memory and image.numel() * len(items) <= MAX_IN_MEMORY_BYTES:
            return Sample(item.name, image, sample_id, size, fingerprint=fingerprint)
        return Sample(item.name, item.source, sample_id, size, side, fingerprint)

    results = [load_sample(item) for item in items[:1]]
    # For small images most of the time is spent in Python, so threads only contend for the GIL.
    is_small = any(
        isinstance(first, Sample) and math.prod(first.size) <= 64**2 for first in results
    )
    with ThreadPoolExecutor(4) as pool:
        results += (map if is_small else pool.map)(load_sample, items[1:])
    if messages := [str(result) for result in results if isinstance(result, DataError)]:
        if (omitted_count := len(messages) - MAX_REPORTED_ERRORS) > 0:
            messages[MAX_REPORTED_ERRORS:] = [f"... and {omitted_count} more."]
        raise DataError("\n".join(messages))
    return [result for result in results if isinstance(result, Sample)]
