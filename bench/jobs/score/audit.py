"""Check another tool's images against their budget, and clip those that exceed it."""

import itertools
import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import NamedTuple

import torch

from attacks.budgets import Budget
from attacks.core.images import to_float
from bench.common.errors import DataError
from bench.pipeline.audit import Distance, check_budget, compute_ssim, measure_distance
from bench.pipeline.image_cache import write_png
from bench.pipeline.progress import create_progress_bar
from bench.results.audit import AuditRow
from bench.results.records import AdversarialImageMetadata
from bench.storage.store import RunStore
from datamodules.samples import Sample

BATCH_PIXELS = 4_000_000


class AuditedImage(NamedTuple):
    """An adversarial image with its measured distance from the clean image."""

    sample: Sample
    metadata: AdversarialImageMetadata
    filename: str  # Relative to the records' `images_dir`. Empty if the file is missing.


def audit_images(
    clean_samples: list[Sample],
    adversarial_samples: dict[int, Sample],
    budget: Budget,
    run_key: str,
    device: torch.device,
) -> tuple[list[AuditRow], dict[int, AuditedImage]]:
    """Check `adversarial_samples`, keyed by their index in `clean_samples`, against `budget`.
    Return the rows of audit.csv, and the images by index, attributed to the run `run_key`.
    SSIM is computed on `device`."""
    for index, sample in adversarial_samples.items():
        if sample.size != clean_samples[index].size:
            size = "{}x{}".format(*sample.size)
            clean_size = "{}x{}".format(*clean_samples[index].size)
            raise DataError(
                f"{sample.name} is {size} and its original {clean_size}, so the budget cannot be "
                "checked. Set `data` to the clean images at the size that the attack used."
            )
    rows, images = [], {}
    with create_progress_bar("audit", len(adversarial_samples)) as bar:
        for index, distance, ssim in _measure_pairs(clean_samples, adversarial_samples, device):
            sample = adversarial_samples[index]
            is_over = distance.exceeds(budget.eps, budget.norm)
            rows.append(AuditRow(clean_samples[index].name, sample.name, *distance, is_over))
            metadata = _build_metadata(sample, distance, is_over, ssim, run_key)
            images[index] = AuditedImage(sample, metadata, sample.name)
            bar.update()
    return rows, images


def _measure_pairs(
    clean_samples: list[Sample], adversarial_samples: dict[int, Sample], device: torch.device
) -> Iterator[tuple[int, Distance, float | None]]:
    """Yield the index, distance and SSIM of each of `adversarial_samples`, in their order."""
    runs = itertools.groupby(adversarial_samples, lambda index: clean_samples[index].size)
    with ThreadPoolExecutor() as executor:
        for size, run in runs:
            for indices in itertools.batched(run, math.ceil(BATCH_PIXELS / math.prod(size))):
                stored, clean = (
                    torch.stack(list(executor.map(Sample.read, [samples[i] for i in indices])))
                    for samples in (adversarial_samples, clean_samples)
                )
                ssims = compute_ssim(stored.to(device), clean.to(device))
                yield from zip(indices, map(measure_distance, stored, clean), ssims, strict=True)


def clip_to_budget(
    clean: Sample,
    image: AuditedImage,
    budget: Budget,
    store: RunStore,
    directory: str,
    filename: str,
) -> AuditedImage:
    """Store `image`, projected to within `budget` of `clean`, as `directory`/`filename`, and
    return that copy. An image that is already within the budget keeps its pixels."""
    pixels, clean_pixels, metadata = image.sample.read(), clean.read(), image.metadata
    if metadata.over_budget:
        pixels = budget.quantise(to_float(pixels)[None], to_float(clean_pixels)[None])[0]
    name = f"{directory}/{filename}"
    sha256, stored = write_png(store, name, pixels)
    if metadata.over_budget:
        distance = check_budget(name, stored, clean_pixels, budget.eps, budget.norm)
        (ssim,) = compute_ssim(stored[None], clean_pixels[None])
        metadata = replace(metadata, linf_levels=distance.linf_levels, l2=distance.l2, ssim=ssim)
    sample = Sample(name, store.output_directory / name, sha256, clean.size, original=clean)
    return AuditedImage(sample, replace(metadata, sha256=sha256), filename)


def describe_missing_file(clean: Sample, run_key: str) -> AuditedImage:
    """Return the outcome of a failed attack, which leaves the image `clean` unchanged."""
    return AuditedImage(clean, _build_metadata(clean, Distance(0, 0.0), False, None, run_key), "")


def _build_metadata(
    sample: Sample, distance: Distance, is_over_budget: bool, ssim: float | None, run_key: str
) -> AdversarialImageMetadata:
    return AdversarialImageMetadata(
        sha256=sample.id,
        linf_levels=distance.linf_levels,
        l2=distance.l2,
        over_budget=is_over_budget,
        ssim=ssim,
        seconds=None,
        gradients=None,
        dead_gradient=False,
        precision="",
        resized_back=False,
        run=run_key,
    )
