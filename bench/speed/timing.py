"""Time several implementations on the same images in one process."""

from collections.abc import Callable, Mapping
from functools import partial
from importlib import import_module
from statistics import median
from typing import Any

import torch
from torch import Tensor

from attacks.acceleration.int8 import has_int8
from attacks.acceleration.optimize import is_optimizable, resolve_bf16
from attacks.core.device import disable_tf32
from attacks.core.images import Size, get_image_size, resize, to_float
from bench.config.schema import SpeedConfig
from bench.pipeline.progress import create_progress_bar
from bench.pipeline.timing import measure_seconds
from datamodules.datasets import list_data
from datamodules.image_io import read_image

Implementation = Callable[[Tensor, Tensor], Any]  # Takes images and labels.
Timings = dict[str, list[float]]  # The seconds of each round, by title.

PEER_BATCH_SIZES = (1, 2, 4, 8, 16, 32, 64, 128, 256)


def read_images(config: SpeedConfig, size: Size | None, image_count: int) -> Tensor:
    """Return `image_count` float images of `config.data`, repeating them if there are too few.

    They are resized to `size`, by default the size of the first image.
    """
    listing = list_data(config.data)
    items = [listing.items[index % len(listing.items)] for index in range(image_count)]
    images = [to_float(read_image(item.source, listing.side))[None] for item in items]
    size = size or get_image_size(images[0])
    return torch.cat([resize(image, size) for image in images]).clamp(0, 1).contiguous()


def read_distinct_images(config: SpeedConfig, size: Size | None, image_count: int) -> Tensor:
    """Return `read_images` with its index in each image, since a run would cache duplicates."""
    images = read_images(config, size, image_count)
    images[:, 0, 0, :3] = torch.tensor([[*i.to_bytes(3)] for i in range(image_count)]) / 255
    return images


@torch.no_grad()
def predict_classes(model: torch.nn.Module, images: Tensor) -> Tensor:
    """Return the (N,) class indices that `model` predicts for float `images` in fp32."""
    with disable_tf32():
        return torch.cat([model(batch).argmax(1) for batch in images.split(8)])


def import_peer(package: str) -> Any:
    """Return the optional `package`, or print how to install it and return None."""
    try:
        return import_module(package)
    except ImportError:
        options = "" if package == "foolbox" else "--no-deps "
        print(f"To compare with {package}: pip install {options}{package}")
        return None


def list_batch_sizes(image_count: int) -> list[int]:
    """Return the candidate batch sizes for `image_count` images, in ascending order."""
    return sorted({min(size, image_count) for size in PEER_BATCH_SIZES})


def find_best_batch_size(implementation: Implementation, images: Tensor, labels: Tensor) -> int:
    """Return the fastest batch size of `implementation`, stopping at one that is 10% slower."""
    seconds_per_image: dict[int, float] = {}
    for size in list_batch_sizes(len(images)):
        run_batch = partial(implementation, images[:size], labels[:size])
        seconds_per_image[size] = measure_min_seconds(run_batch) / size
        if seconds_per_image[size] > 1.1 * min(seconds_per_image.values()):
            break
    return min(seconds_per_image, key=seconds_per_image.__getitem__)


def make_batched(implementation: Implementation, batch_size: int) -> Implementation:
    """Return a function that applies `implementation` to `batch_size` images at a time."""

    def run_batches(images: Tensor, labels: Tensor) -> Tensor:
        batches = zip(images.split(batch_size), labels.split(batch_size), strict=True)
        return torch.cat([implementation(*batch) for batch in batches])

    return run_batches


def measure_min_seconds(function: Callable[[], object]) -> float:
    """Return the shortest duration of three calls of `function`."""
    return min(measure_seconds(function)[0] for _ in range(3))


def time_implementations(
    implementations: dict[str, Implementation],
    images: Tensor,
    labels: Tensor,
    round_count: int,
    warm_up_count: int,
) -> tuple[Timings, dict[str, Any]]:
    """Run `time_interleaved` on `images`, after an untimed round on `warm_up_count` of them."""
    for function in implementations.values():
        function(images[:warm_up_count], labels[:warm_up_count])
    calls = {
        title: partial(function, images, labels) for title, function in implementations.items()
    }
    return time_interleaved(calls, round_count)


def time_interleaved(
    calls: Mapping[str, Callable[[], Any]], round_count: int
) -> tuple[Timings, dict[str, Any]]:
    """Return the timings of `calls` over `round_count` rounds, and the last round's outputs.

    The calls alternate, so that drift in the machine's speed affects all of them equally.
    """
    timings: Timings = {title: [] for title in calls}
    outputs = {}
    with create_progress_bar("timing", round_count * len(calls), unit="run", leave=False) as bar:
        for _ in range(round_count):
            for title, call in calls.items():
                seconds, outputs[title] = measure_seconds(call)
                timings[title].append(seconds)
                bar.update()
    return timings, outputs


def choose_precisions(model: torch.nn.Module, device: torch.device) -> dict[str, str]:
    """Return by title the precisions for `model` on `device`: int8 where it is available, fp32 as
    in the peers, and any other default. The last entry is the default."""
    precisions = {"spillover, int8": "int8"} if has_int8(device) and is_optimizable(model) else {}
    precisions["spillover, fp32"] = "fp32"
    if resolve_bf16(model, "auto", device):
        precisions["spillover, default"] = "auto"
    return precisions


def format_speedup(baseline_seconds: list[float], seconds: list[float]) -> str:
    """Format the per-round ratios of `baseline_seconds` to `seconds`."""
    pairs = zip(baseline_seconds, seconds, strict=True)
    return format_median_and_range([baseline / actual for baseline, actual in pairs], "{:.2f}x")


def format_median_and_range(values: list[float], template: str) -> str:
    """Return "median [min, max]" of `values`, each formatted with `template`."""
    middle, low, high = map(template.format, (median(values), min(values), max(values)))
    return f"{middle} [{low}, {high}]"
