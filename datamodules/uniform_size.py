"""Load images at a uniform size, as training and detectors require."""

from collections.abc import Sequence

from bench.common.errors import DataError
from datamodules.discovery import Item
from datamodules.image_io import ResizeTarget, read_image
from datamodules.samples import Sample, load_samples

SIZE_PROBE_COUNT = 16


def sample_image_sizes(items: Sequence[Item]) -> set[tuple[int, ...]]:
    """Return the distinct (height, width) of the first few `items`."""
    return {tuple(read_image(item.source).shape[1:]) for item in items[:SIZE_PROBE_COUNT]}


def load_samples_at_uniform_size(
    items: Sequence[Item],
    side: ResizeTarget,
    input_size: tuple[int, int] | None,
    keep_in_memory: bool = True,
) -> list[Sample]:
    """Load `items` at `side` if it is set. Otherwise load them unresized, or at the model's
    `input_size` if their sizes differ or exceed it."""
    if side:
        return load_samples(items, side, keep_in_memory=keep_in_memory)
    size, *other_sizes = sample_image_sizes(items)
    if not other_sizes and (not input_size or max(size) <= max(input_size)):
        samples = load_samples(items, keep_in_memory=keep_in_memory)
        if all(sample.size == size for sample in samples):
            return samples
    if not input_size:
        raise DataError("The images differ in size. Set image_size to resize them.")
    return load_samples(items, input_size, keep_in_memory=keep_in_memory)
